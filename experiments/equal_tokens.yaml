# The part of dense_vs_moe that needs no quiet machine.
title: Does MoE beat its dense twin at equal tokens?
base: quickstart
arms:
  moe: {}
  dense: {twin: active}
baseline: dense
seeds: [0, 1, 2]
equal_time: false
parallel: 2
