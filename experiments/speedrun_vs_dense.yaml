# Do experts still pay once both sides have all of the speedrun's tricks?
title: Does the speedrun beat its dense twin?
base: speedrun
trainer.val_check_interval: 1.0
monitor: {pictures: false, probe_tokens: 0, sample_tokens: 0}
checkpoint.keep_best: false
arms:
  moe: {}
  dense: {twin: active}
baseline: dense
seeds: [40, 41, 42]
parallel: 2
