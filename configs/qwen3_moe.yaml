# Qwen3-MoE (Yang et al. 2025): narrow experts and no shared one, softmax weights that sum to 1, a norm on
# each head's queries and keys, and balance over the global batch. 4 of 64 experts stand for its 8 of 128.
# Exports as Qwen3-MoE.
model:
  arch:
    d_model: 128
    n_layers: 4
    n_heads: 4
    n_kv_heads: 2
    context_length: 128
    d_ff: 256
    qk_norm: head
    rope_theta: 1000000.0
    norm_eps: 1.0e-6
    moe:
      num_experts: 64
      top_k: 4
      router: {score: softmax, renormalize: true}
  balancers:
    # Its router_aux_loss_coef of 0.001, times its top_k of 8.
    load: {class_path: SwitchLoss, init_args: {weight: 0.008, scope: global}}
  optim: {name: adamw, lr: 0.003}
data: {batch_size: 16}
trainer: {max_steps: 600, gradient_clip_val: 1.0}
