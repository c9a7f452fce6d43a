# A small MoE on the subwords of your own Python standard library. No download; a minute or less on 2 cores.
# The verbs that train start from it when no --config is given.
seed_everything: 0
model:
  arch:
    d_model: 64
    n_layers: 2
    n_heads: 2
    context_length: 128
    d_ff: 128
    qk_norm: head
    zero_init_outputs: true
    moe:
      num_experts: 8
      top_k: 2
      router: {score: sigmoid}
  balancers:
    bias: {class_path: SignBias, init_args: {rate: 0.01}}
  optim:
    name: muon
    lr: 0.017
    router_lr: 0.003  # at the full rate, the router outruns its balancer and starves experts in the first steps
    betas: [0.8, 0.99]
    muon_lr: 0.029
    muon_momentum: 0.85
    weight_decay: 0.0
    schedule: wsd
    warmup_fraction: 0.02
    decay_fraction: 0.7
    final_lr_fraction: 0.02
data:
  source: python-stdlib
  tokenizer: bpe
  bpe_vocab_size: 1024
  batch_size: 16
trainer:
  max_steps: 700
  log_every_n_steps: 20
  val_check_interval: 0.2
