# Two axes through top 2 of 8, at the same active parameters: more experts of that size,
# and the same parameters cut into finer experts.
title: How many experts, and how fine?
base: characters
data.holdout: tail
model.arch: {d_model: 32, d_ff: 128}
trainer.max_steps: 400
monitor: {pictures: false, probe_tokens: 0}
arms:
  dense: {twin: active}
  2_of_4: {model.arch.moe: {num_experts: 4, top_k: 2}}
  2_of_8: {model.arch.moe: {num_experts: 8, top_k: 2}}
  2_of_16: {model.arch.moe: {num_experts: 16, top_k: 2}}
  4_of_16: {model.arch.moe: {num_experts: 16, top_k: 4}}
  8_of_32: {model.arch.moe: {num_experts: 32, top_k: 8}}
baseline: 2_of_8
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
equal_time: false
parallel: 2
