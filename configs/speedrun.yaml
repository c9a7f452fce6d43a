# Our best recipe for half a minute on 2 cores. It does not export.
# experiments/README.md says what each idea gains. For another length, add --budget 5s or --budget 2min.
seed_everything: 0
model:
  arch:
    d_model: 64
    n_layers: 1
    n_heads: 2
    context_length: 512
    d_ff: 128
    qk_norm: head
    rotary_fraction: 0.5
    shifted_keys: true
    value_embeddings: true
    lookup: {rows: 131072, order: 2}
    zero_init_outputs: true
    moe:
      num_experts: 8
      top_k: 2
      router: {score: sigmoid}
  balancers:
    bias: {class_path: SignBias, init_args: {rate: 0.01}}
  optim:
    name: muon
    lr: 0.03
    betas: [0.8, 0.99]
    muon_lr: 0.03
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
  batch_size: 4
trainer:
  max_steps: 1000
  log_every_n_steps: 20
  val_check_interval: 0.25
