# ReLU routing (ReMoE, Wang et al. 2025) on `characters`: a token takes the experts whose logits are positive,
# and an L1 term whose weight adapts holds their mean number at the target.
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
      top_k: 8
      target_experts: 2
      router: {class_path: ReLURouter}
  balancers:
    l1: {class_path: AdaptiveL1}
    lift: {class_path: AdaptiveLift}  # not in the paper: it keeps the mean from falling short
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
