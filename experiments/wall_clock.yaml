# dense_vs_moe's question on ten other seeds, and with longer dense runs that show what dense needs to catch up.
title: Does MoE beat dense on the clock?
base: characters
data.holdout: tail
arms:
  moe: {}
  dense: {twin: active}
baseline: dense
seeds: [4, 5, 6, 7, 8, 9, 10, 11, 12, 13]
budgets: [2]
parallel: 2
