# OLMoE-1B-7B's shape (Muennighoff et al. 2024) on 100 B tokens of FineWeb-Edu. Sized for four machines with
# eight 80 GB GPUs each by describe's estimate; it has not been run on them. Launch it with scripts/slurm.sh.
model:
  arch:
    vocab_size: 50304
    d_model: 2048
    n_layers: 16
    n_heads: 16
    context_length: 4096
    d_ff: 8192
    qk_norm: full
    moe:
      num_experts: 64
      top_k: 8
      d_expert: 1024
      router: {renormalize: false}
  balancers:
    load: {class_path: SwitchLoss, init_args: {weight: 0.01}}
    z: {class_path: ZLoss, init_args: {weight: 0.001}}
  optim: {lr: 0.0004, warmup_steps: 2500, decay_all: true}
data:
  source: HuggingFaceFW/fineweb-edu
  subset: sample-100BT
  text_field: text
  tokenizer: openai-community/gpt2
  val_fraction: 0.0001
  val_tokens: 4194304
  batch_size: 2
checkpoint: {every_n_train_steps: 250}
expert_parallel_size: 8  # tokens travel within a machine only
trainer:
  accelerator: cuda
  strategy: expert_parallel
  num_nodes: 4
  devices: 8
  max_steps: 23000
  accumulate_grad_batches: 16
  val_check_interval: 1000
  precision: bf16-mixed
  gradient_clip_val: 1.0
