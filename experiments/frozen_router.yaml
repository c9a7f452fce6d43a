# stories_top1 renormalises its one chosen weight to 1, which leaves its router without a gradient.
title: Does a top-1 router need to learn?
base: stories_top1
model:
  arch: {vocab_size: null, d_model: 48, n_layers: 2, n_heads: 2, context_length: 64, d_ff: 192}
  optim: {lr: 0.005}  # stories_top1's 0.0001 would learn next to nothing in so few steps
data: {holdout: tail, source: roneneldan/TinyStories, max_tokens: 8000000, batch_size: 32}
trainer: {max_steps: 500, val_check_interval: 0.25}
monitor: {pictures: false, probe_tokens: 0}
arms:
  frozen: {}
  learning: {model.arch.moe.router.renormalize: false}
  learning_balanced:
    model.arch.moe.router.renormalize: false
    model.balancers.load: {class_path: SwitchLoss, weight: 0.01}
baseline: frozen
seeds: [0, 1, 2]
equal_time: false
parallel: 2
