title: Which balancer?
base: characters
data.holdout: tail
model.arch: {d_model: 32, d_ff: 128}
model.balancers: {}
# Two micro-batches a step: with one, the global Switch loss would be the ordinary one.
data.batch_size: 16
trainer: {max_steps: 400, accumulate_grad_batches: 2}
monitor: {pictures: false, probe_tokens: 0}
arms:
  none: {}
  switch: {model.balancers.load: {class_path: SwitchLoss, weight: 0.01}}
  global_switch: {model.balancers.load: {class_path: SwitchLoss, weight: 0.01, scope: global}}
  sign_bias: {model.balancers.bias: {class_path: SignBias, rate: 0.01}}
  quantile: {model.balancers.bias: QuantileBias}
  hash: {model.arch.moe.router.class_path: HashRouter}
baseline: none
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
equal_time: false
parallel: 2
