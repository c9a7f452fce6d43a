title: Does bf16-mixed end where float32 does?
base: characters
data.holdout: tail
arms:
  float32: {trainer.precision: 32-true}
  mixed: {trainer.precision: bf16-mixed}
baseline: float32
seeds: [0, 1, 2, 3, 4, 5]
equal_time: false
parallel: 2
