# WikiText-103 with GPT-2's tokenizer. For one GPU. Its rates are not tuned.
model:
  arch:
    d_model: 384
    n_layers: 8
    n_heads: 6
    context_length: 512
    d_ff: 1536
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
  source: Salesforce/wikitext
  subset: wikitext-103-raw-v1
  val_split: validation
  tokenizer: openai-community/gpt2
  separator: ''  # a record is a line of an article, and has its own line end
  val_tokens: null
  batch_size: 32
trainer:
  max_steps: 7000
  val_check_interval: 500
  precision: bf16-mixed
