# Sized for one 24 GB GPU by describe's estimate; it has not been run on one, and its rates are not tuned.
model:
  arch:
    vocab_size: 50304  # GPT-2's 50,257, padded to a multiple of 128
    d_model: 768
    n_layers: 12
    n_heads: 12
    context_length: 1024
    d_ff: 2048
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
  source: HuggingFaceFW/fineweb-edu
  subset: sample-10BT
  text_field: text
  tokenizer: openai-community/gpt2
  max_tokens: 2000000000
  val_fraction: 0.001
  val_tokens: 1048576
  batch_size: 16
checkpoint: {every_n_train_steps: 500}
trainer:
  accelerator: cuda
  max_steps: 15000
  accumulate_grad_batches: 8
  val_check_interval: 500
  precision: bf16-mixed
  gradient_clip_val: 1.0
