"""The one rule that turns an arm into the same recipe at another width and another number of tokens.

Context and the number of experts stay. The exponents of batch and rates are nanochat's. nanochat also scales
the rates by √batch, which here left those of short runs too low. benchmarks/forecast_bank.py checks the rule.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from moe_lightning.config.optim import OWN_RATES
from moe_lightning.config.run_config import RunConfig
from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture
from moe_lightning.study.design.arms import Arm, ArmSize

BATCH_EXPONENT = 0.383  # the batch size follows this power of the tokens
# A short run gets smaller batches still, so that it keeps this many steps. With fewer, its loss tells of how
# far the optimiser and the router got, and falls with compute much faster than a long run's does.
STEADY_STEPS = 500
DEPTH_EXPONENT = 0.5  # the number of layers follows this power of the width
FEWEST_LAYERS = 2  # a model of one layer cannot look up what followed a token before, so it has another law
ADAMW_EXPONENT = -0.5  # AdamW's rates follow this power of the width, and Muon's rate stays
WIDEST_HEAD = 128  # past this, or the config's own, a model gets more heads and not wider ones
# A model's width is one of these for each of its heads. They rise by about a quarter, and suit matrix units.
HEAD_WIDTHS = (2, 4, 6, 8, 10, 12, 14, *(base * 2**power for power in range(10) for base in (16, 20, 24, 28)))


def depth_at(arch: Architecture, width: int) -> int:
    """A model keeps its first MoE layer, and every layer that has settings of its own."""
    fewest = min(FEWEST_LAYERS, arch.n_layers)
    if arch.moe is not None:
        fewest = max(fewest, arch.moe_layers[0] + 1, *(layer + 1 for layer in arch.moe.by_layer))
    return max(fewest, round(arch.n_layers * (width / arch.d_model) ** DEPTH_EXPONENT))


def arch_at(arch: Architecture, width: int, fewest_layers: int = 1) -> Architecture:
    def scale(size: int) -> int:
        return max(1, round(size * width / arch.d_model))

    head_factor = 1
    while arch.d_head * width / arch.d_model / head_factor > max(WIDEST_HEAD, arch.d_head):
        head_factor *= 2
    moe = arch.moe
    if moe is not None and moe.d_expert is not None:
        moe = replace(moe, d_expert=scale(moe.d_expert))
    if moe is not None:
        by_layer = dict(moe.by_layer)
        for layer, settings in moe.by_layer.items():
            if settings.get("d_expert") is not None:
                by_layer[layer] = settings | {"d_expert": scale(settings["d_expert"])}
        moe = replace(moe, by_layer=by_layer)
    resized = replace(
        arch,
        d_model=width,
        n_layers=max(fewest_layers, depth_at(arch, width)),
        d_ff=scale(arch.d_ff),
        n_heads=arch.n_heads * head_factor,
        n_kv_heads=None if arch.n_kv_heads is None else arch.n_kv_heads * head_factor,
        head_dim=None if arch.head_dim is None else scale(arch.head_dim) // head_factor,
        moe=moe,
    )
    resized.check_attention()
    return resized


def usable_widths(archs: Sequence[Architecture]) -> list[int]:
    """The widths that all of these models can take."""
    first = archs[0]
    widths = {round(first.d_model * head_width / first.d_head) for head_width in HEAD_WIDTHS}
    return [width for width in sorted(widths) if all(can_take(arch, width) for arch in archs)]


def can_take(arch: Architecture, width: int) -> bool:
    try:
        arch_at(arch, width)
    except UserError:
        return False
    return True


def nearest(widths: Sequence[int], wanted: float) -> int:
    return min(widths, key=lambda width: abs(math.log(width / wanted)))


class BatchRule:
    """The batch of an arm's runs of any length."""

    def __init__(self, arm: Arm) -> None:
        self.batch_size = arm.batch_size
        self.tokens = arm.tokens
        self.tokens_per_window = (
            arm.tokens_per_step // self.batch_size
        )  # over all processes and micro-batches
        self.steady_steps = min(STEADY_STEPS, arm.steps)

    def tokens_per_step(self, tokens: Any) -> Any:
        """For runs of so many tokens, elementwise. A batch has at least one window."""
        by_exponent = self.batch_size * (tokens / self.tokens) ** BATCH_EXPONENT
        batch_size = np.minimum(by_exponent, tokens / self.steady_steps / self.tokens_per_window)
        return self.tokens_per_window * np.maximum(1, np.round(batch_size))

    def is_steady(self, tokens: float) -> bool:
        """Whether a run of that length gets at least half of the steps that it should."""
        return tokens / self.tokens_per_window >= self.steady_steps / 2


def scaled(arm: Arm, width: int, tokens: float, fewest_layers: int = 1) -> Arm:
    """The arm at this width, with a whole learning-rate schedule of about this many tokens."""
    arch = arch_at(arm.arch, width, fewest_layers)
    tokens_per_step = int(BatchRule(arm).tokens_per_step(tokens))
    batch_size = tokens_per_step * arm.batch_size // arm.tokens_per_step
    config = with_steps_as_shares(arm.config)
    config = with_adamw_rates_times(config, (width / arm.arch.d_model) ** ADAMW_EXPONENT)
    config = config.with_arch(arch).with_data(batch_size=batch_size)
    config = config.with_steps(max(1, round(tokens / tokens_per_step)))
    return replace(arm, config=config, size=ArmSize.of(arch), tokens_per_step=tokens_per_step, trials=())


def with_adamw_rates_times(config: RunConfig, factor: float) -> RunConfig:
    rates = {key: getattr(config.model.optim, key) for key in ("lr", *OWN_RATES)}
    rounded = {key: float(f"{rate * factor:.3g}") for key, rate in rates.items() if rate is not None}
    return config.with_optim(**rounded)


def with_steps_as_shares(config: RunConfig) -> RunConfig:
    """Turn each number of steps into its share of the run, which then holds at any length."""
    steps = config.trainer.max_steps
    warmup_steps = config.model.optim.warmup_steps
    if warmup_steps is not None:
        config = config.with_optim(warmup_steps=None, warmup_fraction=min(1.0, warmup_steps / steps))
    interval = config.trainer.val_check_interval
    if isinstance(interval, int):
        config = config.with_trainer(val_check_interval=min(1.0, interval / steps))
    return config
