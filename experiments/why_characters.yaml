# `compare --config characters --why`, at equal tokens only.
title: Why does the MoE beat dense on characters?
base: characters
arms:
  moe: {}
  dense: {twin: active}
baseline: dense
why: true
seeds: [0, 1, 2]
equal_time: false
parallel: 2
