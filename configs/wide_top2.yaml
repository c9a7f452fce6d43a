# GPT-2 small's shape with 8 experts: 508 M parameters, 168 M active. For a GPU, and a corpus of your own.
# docs/reference/configs.md lists the four faults of its reference implementation that are corrected here.
model:
  arch:
    vocab_size: 32000
    d_model: 768
    n_layers: 12
    n_heads: 12
    context_length: 2048
    d_ff: 6144
    positions: learned
    norm: layernorm
    norm_eps: 1.0e-6
    final_norm_eps: 1.0e-5
    activation: silu  # or gelu, relu
    qkv_bias: true
    attention_output_bias: true
    tie_embeddings: true
    init: xavier
    dropout: 0.1
    dropout_sites: [attention, attention_output, ffn_hidden, ffn_output]
    moe:
      num_experts: 8
      top_k: 2
      d_expert: 3072
      router: {temperature: 1.0}
  balancers:
    usage: {class_path: UsageMSE, init_args: {weight: 0.01}}
    entropy: {class_path: RouterEntropy, init_args: {weight: -0.01}}  # negative: entropy is rewarded
  optim: {lr: 0.0003}
data:
  tokenizer: bpe
  bpe_vocab_size: 32000
  batch_size: 4
  holdout: tail
trainer:
  max_steps: 2000
  precision: bf16-mixed
  gradient_clip_val: 1.0
