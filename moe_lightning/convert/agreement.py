"""Whether a converted model computes what its source does."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_lightning.errors import UserError
from moe_lightning.model.transformer import CausalLM

MAX_TOKENS = 2048  # some differences, such as a sliding window, show only far into a sequence
MAX_POSITIONS = 256  # with a large vocabulary, the logits at all positions would take gigabytes
TOLERANCE = 1e-3  # of the logits' standard deviation
# Rounding can tip a close choice of expert, which changes that token's logits and nudges later ones. So a few
# positions may differ, and only a difference that shows in every attempt counts.
SHARE_THAT_MAY_DIFFER = 0.02
ATTEMPTS = 3


class Conversion(NamedTuple):
    """The model that `import` or `upcycle` wrote."""

    model: CausalLM
    logit_difference: float  # the largest, from its source's
    tokenizer: dict[str, Any] | None  # as it is stored


def _logits(model: nn.Module, ids: Tensor, positions: Tensor) -> Tensor:
    if isinstance(model, CausalLM):
        return model.project(model(ids, logits=False).hidden[0, positions])
    return model(ids, logits_to_keep=positions, use_cache=False).logits[0]


@torch.no_grad()
def _differences(model: CausalLM, other: nn.Module, seed: int) -> tuple[Tensor, Tensor]:
    """On random tokens: the largest difference at each position, and the logits' standard deviation."""
    time = min(MAX_TOKENS, model.arch.context_length)
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(len(model.head_weight), (1, time), generator=generator)
    positions = torch.linspace(0, time - 1, min(time, MAX_POSITIONS)).round().long()
    ours = _logits(model, ids, positions)
    theirs = _logits(other, ids, positions)
    return (ours - theirs).abs().amax(-1), ours.std(correction=0)


def logit_difference(model: CausalLM, other: nn.Module) -> float:
    """The largest difference between two models' logits on one sequence of random tokens."""
    differences, _ = _differences(model, other, seed=0)
    return float(differences.max())


def require_same_logits(ours: CausalLM, theirs: nn.Module) -> float:
    """The `logit_difference`, or a UserError if rounding does not explain it."""
    for seed in range(ATTEMPTS):
        differences, spread = _differences(ours, theirs, seed)
        agrees = differences <= TOLERANCE * spread
        if agrees.float().mean() >= 1 - SHARE_THAT_MAY_DIFFER:
            return float(differences.max())
    raise UserError(
        f"our logits and those of transformers' {type(theirs).__name__} differ by up to "
        f"{float(differences.max()):.1e}, so nothing was written.\n"
        "If the model's code was changed, make the same change in moe_lightning/convert"
    )
