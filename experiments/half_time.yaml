# For `forecast`: can an MoE reach the best dense model's loss in half the time?
# docs/results/forecasts.md has the command.
title: Dense or MoE, on the clock
base: characters
data.holdout: tail
arms:
  dense: {twin: active}
  2_of_32: {model.arch.moe.num_experts: 32}
  fine_shared: {model.arch.moe: {num_experts: 32, top_k: 3, shared_experts: 1}}
  hash_32: {model.arch.moe: {num_experts: 32, router.class_path: HashRouter}, model.balancers: {}}
baseline: dense
