# Sized for one machine with eight 80 GB GPUs by describe's estimate; it has not been run on one, and its
# rates are not tuned.
model:
  arch:
    vocab_size: 50304  # GPT-2's 50,257, padded to a multiple of 128
    d_model: 1536
    n_layers: 16
    n_heads: 12
    context_length: 2048
    d_ff: 4096
    qk_norm: head
    tie_embeddings: true
    zero_init_outputs: true
    moe:
      num_experts: 32
      top_k: 4
      router: {score: sigmoid}
  balancers:
    bias: {class_path: SignBias, init_args: {rate: 0.001}}
  optim: {name: muon, lr: 0.003, muon_lr: 0.01, schedule: wsd, warmup_fraction: 0.02, decay_fraction: 0.4}
data:
  source: HuggingFaceFW/fineweb-edu
  subset: sample-10BT
  text_field: text
  tokenizer: openai-community/gpt2
  val_fraction: 0.001
  val_tokens: 4194304
  batch_size: 8
checkpoint: {every_n_train_steps: 500}
trainer:
  accelerator: cuda
  strategy: expert_parallel
  devices: 8
  max_steps: 18000
  accumulate_grad_batches: 4
  val_check_interval: 500
  precision: bf16-mixed
  gradient_clip_val: 1.0
