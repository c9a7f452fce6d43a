# A GPT-2-style dense decoder with a tied head. tied_moe is its MoE twin.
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
    moe: null
  optim: {lr: 0.002}
data:
  batch_size: 16
  holdout: tail
trainer:
  max_steps: 1000
  gradient_clip_val: 1.0
