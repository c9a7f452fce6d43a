# What each idea gains: a short speedrun with one thing taken out, put in or changed. Run it from the project's
# folder, where examples/ and experiments/ lie.
title: What does each idea of the speedrun gain?
base: speedrun
model.arch.value_embeddings: false  # the speedrun has them because they win here
trainer: {max_steps: 300, val_check_interval: 1.0}
monitor: {pictures: false, probe_tokens: 0, sample_tokens: 0}
checkpoint.keep_best: false
arms:
  speedrun: {}
  no_shifted_keys: {model.arch.shifted_keys: false}
  no_lookup: {model.arch.lookup: null}
  torch_init: {model.arch.init: torch}
  dense: {twin: active}
  hash: {twin: hash}
  slow_router: {model.optim.router_lr: 0.003}
  two_layers: {model.arch.n_layers: 2}
  width_96: {model.arch.d_model: 96}
  vocabulary_2048: {data.bpe_vocab_size: 2048}
  batch_2: {data.batch_size: 2}
  trigrams: {model.arch.lookup.order: 3}
  value_embeddings: {model.arch.parts.attention.class_path: examples.value_embeddings.ValueEmbeddings}
  soft_cap: {model.arch.parts.head.class_path: examples.soft_cap.SoftCap}
  dense_squared_relu:
    model.balancers: {}
    model.arch: {moe: null, activation: relu, d_ff: 192}  # as many parameters as SwiGLU has at 128
    model.arch.parts.block.class_path: experiments.speedrun_parts.SquaredReLU
  dense_stem:
    model.balancers: {}
    model.arch: {moe: null, activation: silu}
    model.arch.parts.block.class_path: experiments.speedrun_parts.TableForUpProjection
baseline: speedrun
seeds: [30, 31, 32]
equal_time: false
parallel: 2
