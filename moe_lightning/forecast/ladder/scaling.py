"""The one rule that turns an arm into the same recipe at another width and another number of tokens.

Depth, context and the number of experts stay. The exponents are nanochat's. nanochat also scales the rates by
√batch, which here left those of short runs too low. benchmarks/rates.py measures how close the rates are.
"""

from collections.abc import Sequence
from dataclasses import replace

from moe_lightning.config.optim import OWN_RATES
from moe_lightning.config.run_config import RunConfig
from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture
from moe_lightning.study.design.arms import Arm, ArmSize

BATCH_EXPONENT = 0.383  # the batch size follows this power of the tokens
ADAMW_EXPONENT = -0.5  # AdamW's rates follow this power of the width, and Muon's rate stays
WIDEST_HEAD = 128  # past this, or the config's own, a model gets more heads and not wider ones
# A model's width is one of these for each of its heads. They rise by about a quarter, and suit matrix units.
HEAD_WIDTHS = (2, 4, 6, 8, 12, *(base * 2**power for power in range(10) for base in (16, 20, 24, 28)))


def arch_at(arch: Architecture, width: int) -> Architecture:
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


def scaled(arm: Arm, width: int, tokens: float) -> Arm:
    """The arm at this width, with a whole learning-rate schedule of about this many tokens."""
    arch = arch_at(arm.arch, width)
    batch_size = max(1, round(arm.batch_size * (tokens / arm.tokens) ** BATCH_EXPONENT))
    tokens_per_step = arm.tokens_per_step // arm.batch_size * batch_size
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
