# `compare --config quickstart`, without its longest runs: the baseline in dense_total's time.
title: Does MoE beat dense here?
base: quickstart
arms:
  moe: {}
  dense: {twin: active}
  dense_total: {twin: total, equal_time: false}
baseline: dense
seeds: [0, 1, 2, 3]
parallel: 2
