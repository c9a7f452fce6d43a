# The quickstart and its dense twin try the same rates. The quickstart has those that were best for the twin.
title: The quickstart and its twin, tuned alike
base: quickstart
model.optim: {lr: 0.03, muon_lr: 0.03}  # the first trial
monitor: {pictures: false, probe_tokens: 0}
arms:
  moe: {}
  dense: {twin: active}
baseline: dense
search:
  trials: 4
  try_config: true
  model.optim.lr: {min: 0.01, max: 0.08, log: true}
  model.optim.muon_lr: {min: 0.01, max: 0.06, log: true}
seeds: [14, 15, 16]
equal_time: false
parallel: 2
