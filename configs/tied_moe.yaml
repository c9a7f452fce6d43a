# tied_dense with 8 routed experts and a shared one. The three that a token visits share d_ff between them.
model:
  arch:
    d_model: 128
    n_layers: 4
    n_heads: 4
    context_length: 128
    d_ff: 512
    positions: learned
    norm: layernorm
    activation: gelu
    tie_embeddings: true
    init: normal
    dropout: 0.1
    moe: {num_experts: 8, top_k: 2, shared_experts: 1}
  balancers:
    load: {class_path: SwitchLoss, init_args: {weight: 0.01}}
  optim: {lr: 0.002}
data:
  batch_size: 16
  holdout: tail
trainer:
  max_steps: 1000
  gradient_clip_val: 1.0
