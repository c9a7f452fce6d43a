# FineWeb-Edu, streamed: nothing is stored and training starts at once. For one GPU. Its rates are not tuned.
model:
  arch:
    d_model: 512
    n_layers: 8
    n_heads: 8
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
  stream: true
  num_workers: 1
  val_tokens: 200000  # a stream holds out a megabyte at most
  batch_size: 32
trainer:
  max_steps: 10000
  accumulate_grad_batches: 2
  val_check_interval: 500
  precision: bf16-mixed
