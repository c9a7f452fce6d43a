# OLMoE (Muennighoff et al. 2024): 8 of 64 narrow experts, softmax weights that are not renormalised, a norm
# over the full width of queries and keys, a z-loss, and weight decay on everything. Exports as OLMoE.
model:
  arch:
    d_model: 128
    n_layers: 4
    n_heads: 4
    context_length: 128
    d_ff: 384
    qk_norm: full
    moe:
      num_experts: 64
      top_k: 8
      router: {score: softmax, renormalize: false}
  balancers:
    # The paper's weights. Its losses were averaged over layers, as ours are.
    load: {class_path: SwitchLoss, init_args: {weight: 0.01}}
    z: {class_path: ZLoss, init_args: {weight: 0.001}}
  optim: {name: adamw, lr: 0.003, decay_all: true}
data: {batch_size: 16}
trainer: {max_steps: 600, gradient_clip_val: 1.0}
