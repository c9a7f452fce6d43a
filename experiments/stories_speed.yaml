# stories_top1 reaches 1.064 nats per character after 49 million characters. How soon can 2 cores get there?
# Its text is nearly all ASCII, so that is 1.535 bits per byte, which holds for any tokenizer.
title: The quickest way to stories_top1's loss
base: characters
model.arch: {context_length: 64, init: normal}
model.optim.lr: 0.06
data:
  holdout: tail
  source: roneneldan/TinyStories
  max_shards: 1
  max_tokens: 4000000
  separator: '\n'
  tokenizer: bpe
  bpe_vocab_size: 2048
  batch_size: 16
trainer.max_steps: 120
monitor: {pictures: false, probe_tokens: 0}
arms:
  moe: {}
  dense: {twin: active}
baseline: dense
seeds: [0, 1, 2]
