model:
  arch: {d_model: 8, n_layers: 1, n_heads: 1, context_length: 8, d_ff: 16, moe: {num_experts: 2, top_k: 1}}
  optim: {name: adamw, lr: 0.02}
data: {source: corpus.txt, batch_size: 2, val_tokens: 64}
trainer: {max_steps: 24, val_check_interval: 1.0, accelerator: cpu}
checkpoint: {every_n_train_steps: 3, keep_best: false}
monitor: {pictures: false, sample_tokens: 0, probe_tokens: 0}
