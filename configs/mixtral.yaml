# Mixtral 8x7B (Jiang et al. 2024): 2 of 8 wide experts in every layer, softmax weights that sum to 1, and
# four query heads to each key. Exports as Mixtral.
model:
  arch:
    d_model: 128
    n_layers: 4
    n_heads: 4
    n_kv_heads: 1
    context_length: 128
    d_ff: 512
    rope_theta: 1000000.0
    moe:
      num_experts: 8
      top_k: 2
      router: {score: softmax, renormalize: true}
  balancers:
    # Its router_aux_loss_coef of 0.02, times top_k.
    load: {class_path: SwitchLoss, init_args: {weight: 0.04}}
  optim: {name: adamw, lr: 0.003}
data: {batch_size: 16}
trainer: {max_steps: 600, gradient_clip_val: 1.0}
