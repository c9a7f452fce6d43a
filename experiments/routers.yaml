# Each router at about two experts for a token. The last three have the settings of their own configs.
title: Does learning the router pay?
base: characters
model.arch: {d_model: 16, d_ff: 64, n_heads: 1, context_length: 32}
data: {holdout: tail, tokenizer: bpe, bpe_vocab_size: 1024}
trainer: {max_steps: 1000, val_check_interval: 0.5}
monitor: {pictures: false, probe_tokens: 0, sample_tokens: 0}
arms:
  hash: {model.arch.moe.router.class_path: HashRouter, model.balancers: {}}
  top_k: {}
  top_p:
    model.arch.moe: {top_k: 4, target_experts: 2, router: {class_path: TopPRouter, score: softmax, init_args: {p: 0.4}}}
    model.balancers: {bias: null, load: {class_path: SwitchLoss, weight: 0.01}, entropy: {class_path: RouterEntropy, weight: 0.0001}}
    model.optim.router_lr: 0.005
  relu:
    model.arch.moe: {top_k: 8, target_experts: 2, router.class_path: ReLURouter}
    model.balancers: {bias: null, l1: AdaptiveL1, lift: AdaptiveLift}
    model.optim.router_lr: 0.005
  zero_experts:
    model.arch.moe: {top_k: 3, zero_experts: 4, router.score: softmax}
    model.balancers: {bias: null, load: {class_path: SwitchLoss, weight: 0.01}, target: TargetBias}
    model.optim.router_lr: 0.005
baseline: hash
seeds: [20, 21, 22, 23]
equal_time: false
