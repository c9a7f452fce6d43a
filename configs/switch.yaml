# Switch Transformer (Fedus et al. 2021): one expert for each token, weighted by its probability, in every
# other layer, with a capacity limit and ReLU feed-forwards. The rest is our decoder, not T5, and the paper's
# input jitter is left out. No transformers family that we export to has ReLU experts.
model:
  arch:
    d_model: 128
    n_layers: 4
    n_heads: 4
    context_length: 128
    d_ff: 512
    activation: relu
    moe:
      num_experts: 8
      top_k: 1
      every: 2
      capacity_factor: 1.25
      router: {score: softmax, renormalize: false}
  balancers:
    # The paper adds 0.01 for each MoE layer. We average over the two.
    load: {class_path: SwitchLoss, init_args: {weight: 0.02}}
  optim: {name: adamw, lr: 0.003}
data: {batch_size: 16}
trainer: {max_steps: 600, gradient_clip_val: 1.0}
