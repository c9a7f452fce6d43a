# A character-level top-1 MoE on TinyStories. Download TinyStories_all_data.tar.gz from
# huggingface.co/datasets/roneneldan/TinyStories into the working folder first.
# Its one chosen weight is renormalised to 1, so its router never learns, and fit warns of that.
model:
  arch:
    vocab_size: 97
    d_model: 384
    n_layers: 6
    n_heads: 6
    context_length: 256
    d_ff: 1536
    positions: learned
    norm: layernorm
    final_norm: false
    activation: relu
    attention_scale: d_model
    attention_output_bias: true
    ffn_bias: true
    head_bias: true
    init: torch
    dropout: 0.0
    dropout_sites: [attention, attention_output, expert_output]
    moe:
      num_experts: 4
      top_k: 1
      router: {renormalize: true}
  balancers: {}
  optim: {lr: 0.0001, betas: [0.9, 0.999], weight_decay: 0.01, decay_all: true, schedule: constant, warmup_steps: 0}
data:
  source: TinyStories_all_data.tar.gz
  max_shards: 1
  separator: '\n'
  val_fraction: 0.1
  batch_size: 64
  holdout: tail
trainer:
  max_steps: 3000
  val_check_interval: 100
