model:
  arch: {d_model: 4, n_layers: 1, n_heads: 1, context_length: 8, d_ff: 8, tie_embeddings: true, moe: {num_experts: 4}}
  optim: {name: adamw, lr: 0.02}
data: {source: corpus.jsonl, stream: true, tokenizer: byte, batch_size: 4, val_tokens: 64}
trainer: {max_steps: 6, val_check_interval: 3, accelerator: cpu}
checkpoint: {every_n_train_steps: 3, keep_best: false}
monitor: {pictures: false, sample_tokens: 2, probe_tokens: 0}
