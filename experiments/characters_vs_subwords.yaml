# Characters against subwords, dense and MoE, in bits per byte. Each tokenizer has the recipe that was tuned
# for it: the subwords have quickstart's, and the characters that of the config `characters`.
title: Characters or subwords?
base: quickstart
trainer: {max_steps: 250, val_check_interval: 0.5}  # the baseline's steps. The others read as many bytes
data.val_bytes: 400000
monitor: {pictures: false, probe_tokens: 0}
checkpoint.keep_best: false
arms:
  subwords_moe: {}
  subwords_dense: {twin: active}
  characters_moe:
    equal_time: false
    data: {tokenizer: char, batch_size: 32}
    model.arch: {d_ff: 256, init: torch}
    model.optim: {lr: 0.03, muon_lr: 0.04, router_lr: null, betas: [0.9, 0.95]}
  characters_dense:
    twin: active
    data: {tokenizer: char, batch_size: 32}
    model.arch: {d_ff: 256, init: torch}
    model.optim: {lr: 0.03, muon_lr: 0.04, router_lr: null, betas: [0.9, 0.95]}
baseline: characters_dense
seeds: [0, 1, 2]
parallel: 2
