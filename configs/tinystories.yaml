# TinyStories at token level, with a vocabulary learned from it. For one GPU. Its rates are not tuned.
model:
  arch:
    d_model: 256
    n_layers: 6
    n_heads: 4
    context_length: 256
    d_ff: 1024
    qk_norm: head
    tie_embeddings: true
    zero_init_outputs: true
    moe:
      num_experts: 16
      top_k: 2
      router: {score: sigmoid}
  balancers:
    bias: {class_path: SignBias, init_args: {rate: 0.001}}
  optim: {name: muon, lr: 0.003, muon_lr: 0.01, schedule: wsd, warmup_fraction: 0.02, decay_fraction: 0.4}
data:
  source: roneneldan/TinyStories
  val_split: validation
  tokenizer: bpe
  bpe_vocab_size: 4096
  batch_size: 64
trainer:
  max_steps: 10000
  val_check_interval: 500
  precision: bf16-mixed
