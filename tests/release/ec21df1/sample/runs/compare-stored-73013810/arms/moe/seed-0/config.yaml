# moe_lightning run, format version 1
# written in "/SAMPLE/runs/compare-stored-73013810/arms/moe/seed-0"
seed_everything: 0
run_dir: /SAMPLE/runs/compare-stored-73013810/arms/moe/seed-0
ckpt_path: null
init_from: null
allow: []
model:
  arch:
    vocab_size: 19
    d_model: 8
    n_layers: 1
    n_heads: 1
    context_length: 8
    d_ff: 8
    dropout: 0.0
    moe:
      num_experts: 4
      top_k: 2
      shared_experts: 0
      d_expert: null
      dense_layers: 0
      every: 1
      capacity_factor: null
      router:
        class_path: Router
        init_args: {}
        score: softmax
        renormalize: null
        scale: 1.0
        temperature: 1.0
        noise: 0.1
        groups: 1
        top_groups: 1
      zero_experts: 0
      target_experts: null
    n_kv_heads: null
    head_dim: null
    qk_norm: null
    attention_scale: head_dim
    positions: rotary
    rope_theta: 10000.0
    rotary_fraction: 1.0
    norm: rmsnorm
    norm_eps: 1.0e-05
    final_norm: true
    final_norm_eps: null
    activation: swiglu
    qkv_bias: false
    attention_output_bias: false
    ffn_bias: false
    head_bias: false
    tie_embeddings: false
    dropout_sites:
    - attention
    - attention_output
    - ffn_output
    init: normal
    init_std: 0.02
    zero_init_outputs: false
    embedding_multiplier: 1.0
    residual_multiplier: 1.0
    attention_multiplier: null
    logits_scaling: 1.0
  balancers:
    load:
      class_path: SwitchLoss
      init_args:
        weight: 0.01
        scope: micro_batch
    bias:
      class_path: SignBias
      init_args:
        rate: 0.001
  optim:
    name: muon
    lr: 0.02
    muon_lr: 0.02
    betas:
    - 0.9
    - 0.95
    eps: 1.0e-08
    muon_momentum: 0.95
    weight_decay: 0.1
    muon_weight_decay: 0.0
    decay_all: false
    schedule: cosine
    warmup_steps: null
    warmup_fraction: 0.05
    decay_fraction: 0.2
    final_lr_fraction: 0.1
    router_lr: null
    embedding_lr: null
    head_lr: null
  backend: auto
  compile: false
  activation_checkpointing: false
  train_only: null
  check_causality: true
optimizer: null
lr_scheduler: null
data:
  source: /SAMPLE/corpus.txt
  text_field: null
  template: null
  encoding: null
  delimiter: null
  quoting: true
  format: null
  subset: null
  split: null
  revision: null
  max_shards: null
  val_source: null
  val_split: null
  val_fraction: 0.1
  val_tokens: 64
  tokenizer: char
  bpe_vocab_size: 4096
  separator: null
  max_tokens: null
  stream: false
  batch_size: 2
  num_workers: 0
  split_on: null
  reading_rules: null
  shuffle_buffer: null
  document_mask: false
  val_seed: null
  prompt: null
  loss_on: all
  token_dtype: uint16
checkpoint:
  every_n_train_steps: 3
  keep_best: false
  keep_every_n_steps: null
monitor:
  sample_tokens: 2
  pictures: false
  probe_tokens: 16
  diagnose: true
expert_parallel_size: null
check_memory: true
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 6
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 3
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 2
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: false
  use_distributed_sampler: false
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
