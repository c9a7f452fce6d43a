# DeepSeek-V3's routing (DeepSeek-AI 2024): sigmoid scores, 8 experts from the best 4 of 8 groups, weights that
# sum to 2.5, a shared expert and a dense first layer. A selection bias does the balancing, beside a very small
# loss on each sequence. 64 experts stand for its 256, and attention is ordinary, not latent.
# Exports as GLM-4-MoE, which routes in the same way.
model:
  arch:
    d_model: 128
    n_layers: 4
    n_heads: 4
    context_length: 128
    d_ff: 432
    moe:
      num_experts: 64
      top_k: 8
      shared_experts: 1
      dense_layers: 1
      router: {score: sigmoid, renormalize: true, scale: 2.5, groups: 8, top_groups: 4}
  balancers:
    bias: {class_path: SignBias, init_args: {rate: 0.01}}  # the paper's 0.001 is too slow for 600 steps
    # The paper's 0.0001 for each MoE layer. We average over the three.
    load: {class_path: SwitchLoss, init_args: {weight: 0.0003, scope: sequence}}
  optim: {name: adamw, lr: 0.003}
data: {batch_size: 16}
trainer: {max_steps: 600, gradient_clip_val: 1.0}
