# Zero-computation experts (LongCat-Flash, Meituan 2025) on `characters`: 4 of the router's 12 outputs return
# their input, and the selection bias holds the mean number of real experts at 2 of a token's 3.
seed_everything: 0
model:
  arch:
    d_model: 64
    n_layers: 2
    n_heads: 2
    context_length: 128
    d_ff: 256
    qk_norm: head
    init: torch
    zero_init_outputs: true
    moe:
      num_experts: 8
      top_k: 3
      zero_experts: 4
  balancers:
    load: {class_path: SwitchLoss, init_args: {weight: 0.01}}
    target: {class_path: TargetBias}
  optim:
    name: muon
    lr: 0.03
    router_lr: 0.005
    muon_lr: 0.04
    muon_momentum: 0.85
    weight_decay: 0.0
    schedule: wsd
    warmup_fraction: 0.02
    decay_fraction: 0.7
    final_lr_fraction: 0.02
data:
  source: python-stdlib
  tokenizer: char
  batch_size: 32
trainer:
  max_steps: 500
  log_every_n_steps: 20
  val_check_interval: 0.2
