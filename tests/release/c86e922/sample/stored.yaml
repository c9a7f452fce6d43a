model:
  arch: {d_model: 8, n_layers: 1, n_heads: 1, context_length: 8, d_ff: 8, moe: {num_experts: 4, router: {noise: 0.1}}}
  balancers: {load: SwitchLoss, bias: SignBias}
  optim: {name: muon, lr: 0.02}
data: {source: corpus.txt, batch_size: 2, val_tokens: 64}
trainer: {max_steps: 6, val_check_interval: 3, accumulate_grad_batches: 2, accelerator: cpu}
checkpoint: {keep_best: false}
monitor: {pictures: false, sample_tokens: 2, probe_tokens: 16}
