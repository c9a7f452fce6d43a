"""The one rule that turns an arm into the same recipe at another width and another number of tokens.

Depth, context and the number of experts stay. The exponents are nanochat's. It also scales the rates by
√batch, which here left those of short runs too low: benchmarks/rates.py measures how close they are.
"""

import copy
import dataclasses
from collections.abc import Sequence

from moe_lightning.config.optim import OWN_RATES
from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture
from moe_lightning.study.arms import Arm
from moe_lightning.training.summary import describe_model

BATCH_BY_TOKENS = 0.383
ADAMW_BY_WIDTH = -0.5  # Muon's rate does not follow the width
WIDEST_HEAD = 128  # past this, or the config's own, there are more heads and not wider ones
# Steps of a quarter or so, in numbers that matrix units like. A width is one of these for each head.
STEPS = (2, 4, 6, 8, 12, *(step << shift for shift in range(10) for step in (16, 20, 24, 28)))


def arch_at(arch: Architecture, width: int) -> Architecture:
    heads = 1
    while arch.d_head * width / arch.d_model / heads > max(WIDEST_HEAD, arch.d_head):
        heads *= 2

    def wider(size: int) -> int:
        return max(1, round(size * width / arch.d_model))

    scaled = dataclasses.replace(
        arch,
        d_model=width,
        d_ff=wider(arch.d_ff),
        n_heads=arch.n_heads * heads,
        n_kv_heads=arch.n_kv_heads and arch.n_kv_heads * heads,
        head_dim=arch.head_dim and wider(arch.head_dim) // heads,
        moe=arch.moe
        and dataclasses.replace(arch.moe, d_expert=arch.moe.d_expert and wider(arch.moe.d_expert)),
    )
    scaled.check_attention()
    return scaled


def usable_widths(archs: Sequence[Architecture]) -> list[int]:
    """Those that all of these models can take."""

    def is_usable(width: int) -> bool:
        try:
            return all(arch_at(arch, width) for arch in archs)
        except UserError:
            return False

    return list(
        filter(is_usable, sorted({round(archs[0].d_model * step / archs[0].d_head) for step in STEPS}))
    )


def scaled(arm: Arm, width: int, tokens: float) -> Arm:
    """With a whole schedule of about this many tokens."""
    values = copy.deepcopy(arm.values)
    optim, trainer, data = values["model"]["optim"], values["trainer"], values["data"]
    batch = max(1, round(data["batch_size"] * (tokens / arm.tokens) ** BATCH_BY_TOKENS))
    tokens_per_step = arm.tokens_per_step // data["batch_size"] * batch
    by_width = (width / arm.arch.d_model) ** ADAMW_BY_WIDTH
    for key in ("lr", *OWN_RATES):
        if optim[key] is not None:
            optim[key] = float(f"{optim[key] * by_width:.3g}")
    # What was a number of steps becomes the same share of the run.
    if optim["warmup_steps"] is not None:
        optim |= {"warmup_steps": None, "warmup_fraction": min(1.0, optim["warmup_steps"] / arm.steps)}
    if isinstance(trainer["val_check_interval"], int):
        trainer["val_check_interval"] = min(1.0, trainer["val_check_interval"] / arm.steps)
    trainer |= {"max_steps": max(1, round(tokens / tokens_per_step)), "min_steps": None}
    arch = arch_at(arm.arch, width)
    values["model"]["arch"], data["batch_size"] = arch.to_dict(), batch
    return dataclasses.replace(
        arm, values=values, size=describe_model(arch), tokens_per_step=tokens_per_step, trials=()
    )
