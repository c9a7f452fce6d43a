"""What a model predicts for a few fixed tokens. A checkpoint keeps this, and loading checks it.

Weights and settings do not say everything: a hook, a subclass or an edit to the package changes what the
model computes without changing either.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.checkpoint.additions import additions_to
from moe_lightning.seeding import seeded

ROWS = 5  # rounding can tip a near tie between two experts, so the median row decides
SHORTEST_ROW = 3
LONGEST_ROW = 64
TOKENS_TIMES_PARAMETERS = 1e10  # a large model gets shorter rows, so that the check stays quick
PREDICTIONS = 4  # the likeliest next tokens that are kept for each position
# The mean difference that rounding may explain, as a share of the logits' size.
TOLERANCE = 2e-4
TOLERANCE_OF_16_BITS = 0.05

Weights = Mapping[str, Tensor] | None  # those of the checkpoint, if the model holds others


class Outputs(NamedTuple):
    input_ids: Tensor  # [rows, time]
    predicted_ids: Tensor  # [rows, time, PREDICTIONS]
    logits: Tensor  # [rows, time, PREDICTIONS]
    is_rounded: bool  # whether its products had less than float32's precision
    parameters: int  # a shared weight counts once
    additions: int = 0  # the number of the user's classes, patched methods and hooks that acted


def record_outputs(model: CausalLM, weights: Weights = None, is_rounded: bool = False) -> Outputs | None:
    """None for a model that draws random numbers in eval mode, of which no output can be expected."""
    assert model.arch.vocab_size is not None
    parameters = _count_parameters(model)
    time = int(TOKENS_TIMES_PARAMETERS / parameters / ROWS)
    time = min(max(time, SHORTEST_ROW), LONGEST_ROW, model.arch.context_length)
    with seeded(0, "tokens"):
        input_ids = torch.randint(model.arch.vocab_size, (ROWS, time), device="cpu")
    with additions_to(model) as additions:
        logits = _logits(model, input_ids, weights, seed=0)
    best = logits.topk(min(PREDICTIONS, logits.shape[-1]))
    is_rounded = is_rounded or _rounds(logits)
    outputs = Outputs(
        input_ids, best.indices.cpu(), best.values.float().cpu(), is_rounded, parameters, len(additions)
    )
    if _logit_difference(outputs, _logits(model, input_ids, weights, seed=1), is_rounded):
        return None
    return outputs


def how_outputs_differ(
    expected: Outputs, model: CausalLM, weights: Weights = None, is_rounded: bool = False
) -> str | None:
    """None if the model computes what was recorded, as far as rounding allows."""
    parameters = _count_parameters(model)
    if parameters != expected.parameters:
        return f"it has {parameters:,} parameters in place of {expected.parameters:,}"
    with additions_to(model) as additions:
        logits = _logits(model, expected.input_ids, weights, seed=0)
    is_rounded = is_rounded or expected.is_rounded or _rounds(logits)
    difference = _logit_difference(expected, logits, is_rounded)
    if difference:
        return f"its logits are off by {difference:.2g} on average"
    if is_rounded and len(additions) < expected.additions:
        return "it lacks a hook, a patched method or a class of yours that the saved model had"
    return None


def _logit_difference(expected: Outputs, logits: Tensor, is_rounded: bool) -> float:
    """0 if rounding explains it."""
    found = logits.gather(-1, expected.predicted_ids.to(logits.device)).float().cpu()
    by_row = (found - expected.logits).abs().mean((1, 2))
    difference = float(by_row.median())
    size = max(1.0, float(expected.logits.abs().mean()))
    tolerance = TOLERANCE_OF_16_BITS if is_rounded else TOLERANCE
    return 0.0 if difference <= tolerance * size else difference


def _logits(model: CausalLM, input_ids: Tensor, weights: Weights, seed: int) -> Tensor:
    device = next(model.parameters()).device
    input_ids = input_ids.to(device)
    with torch.no_grad(), _in_eval_mode(model), seeded(seed, "outputs"):
        if weights is None:
            return model(input_ids).logits
        held = dict(model.named_parameters()) | dict(model.named_buffers())
        others = {name: weights[name].to(held[name]) for name in held if name in weights}
        return functional_call(model, others, (input_ids,)).logits


@contextmanager
def _in_eval_mode(model: CausalLM) -> Iterator[None]:
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for part, was_training in modes.items():
            part.training = was_training


def _rounds(logits: Tensor) -> bool:
    backend = torch.backends.mkldnn if logits.device.type == "cpu" else torch.backends.cuda
    return logits.dtype.itemsize < 4 or backend.matmul.fp32_precision in ("tf32", "bf16")


def _count_parameters(model: CausalLM) -> int:
    return sum(weight.numel() for weight in model.parameters())
