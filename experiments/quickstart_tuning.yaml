# Are the quickstart's rates fair to the dense twin? Both try them, and the same others around them.
title: The quickstart and its twin, tuned alike
base: quickstart
data.holdout: tail
monitor: {pictures: false, probe_tokens: 0}
arms:
  moe: {}
  dense: {twin: active}
baseline: dense
search:
  trials: 8
  try_config: true
  model.optim.lr: {min: 0.0075, max: 0.12, log: true}
  model.optim.muon_lr: {min: 0.015, max: 0.1, log: true}
  model.optim.muon_momentum: {min: 0.7, max: 0.97}
seeds: [14, 15, 16]
equal_time: false
parallel: 2
