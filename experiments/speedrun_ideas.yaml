# What each idea gains: a short speedrun with one thing taken out or put in. Run it from the project's folder,
# where examples/ lies.
title: What does each idea of the speedrun gain?
base: speedrun
trainer: {max_steps: 300, val_check_interval: 1.0}
monitor: {pictures: false, probe_tokens: 0, sample_tokens: 0}
checkpoint.keep_best: false
arms:
  speedrun: {}
  no_shifted_keys: {model.arch.shifted_keys: false}
  no_lookup: {model.arch.lookup: null}
  dense: {twin: active}
  hash: {model.arch.moe.router.class_path: HashRouter, model.balancers: {}}
  torch_init: {model.arch.init: torch}
  usual_betas: {model.optim.betas: [0.9, 0.95]}
  value_embeddings: {model.arch.parts.attention.class_path: examples.value_embeddings.ValueEmbeddings}
baseline: speedrun
seeds: [30, 31, 32]
equal_time: false
