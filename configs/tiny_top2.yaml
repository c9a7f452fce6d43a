# The smallest MoE that learns something: two sentences, by heart, in a few seconds.
model:
  arch:
    d_model: 32
    n_layers: 2
    n_heads: 4
    context_length: 64
    d_ff: 96
    positions: learned
    norm: layernorm
    init: torch
    moe: {num_experts: 4, top_k: 2, d_expert: 48}
  balancers:
    load: {class_path: SwitchLoss, init_args: {weight: 0.01}}
  optim: {lr: 0.003, betas: [0.9, 0.999], weight_decay: 0.01, decay_all: true, schedule: constant, warmup_steps: 0}
data:
  source: tiny_top2.txt
  separator: ' '  # so no end-of-text token
  batch_size: 16
  holdout: tail
trainer:
  max_steps: 301
