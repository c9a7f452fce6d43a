"""The head with its cross-entropy, computed by `head.h`."""

import math

import torch
from torch import Tensor

from moe_lightning.kernels.native.declarations import Head
from moe_lightning.kernels.native.library import applies, call, outruns_torch, threads_for

BLOCK_TOKENS = 64
VECTOR = 16  # numbers in the widest register
MIN_LOGITS = 2**17  # with fewer, calling the kernel costs as much as it saves
MAX_WIDTH = 128  # a wider head's time goes to its products, so the kernel gains only where ours are faster
MAX_WEIGHTS = 2**20  # each block reads the whole head, and each thread sums a gradient of its own


def supports(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, dtype: torch.dtype
) -> bool:
    """Whether to use the kernel for the loss of `F.linear(hidden, weight, bias)`, multiplied in `dtype`."""
    if dtype is not torch.float32 or not applies(hidden, weight) or weight.ndim != 2:
        return False
    if bias is not None and not (applies(bias) and bias.shape == weight.shape[:1]):
        return False
    if type(targets) is not Tensor or not targets.is_cpu or targets.dtype is not torch.int64:
        return False
    if hidden.shape != (*targets.shape, weight.shape[1]):
        return False
    tokens = targets.numel()
    vocabulary, width = weight.shape
    if tokens < BLOCK_TOKENS * torch.get_num_threads() or tokens * vocabulary < MIN_LOGITS:
        return False
    return weight.numel() <= MAX_WEIGHTS and (width <= MAX_WIDTH or outruns_torch())


def native_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scales: Tensor | None
) -> list[Tensor]:
    """The loss of each row of `hidden`. With `scales`, the three gradients of `scales @ losses` follow."""
    tokens, width = hidden.shape
    vocabulary = len(weight)
    padded_width = math.ceil(width / VECTOR) * VECTOR
    parts = threads_for(tokens * weight.numel())
    gaps = hidden.new_empty(tokens)
    totals = hidden.new_empty(tokens)
    head = Head(
        tokens=tokens,
        vocabulary=vocabulary,
        width=width,
        parts=parts,
        padded_width=padded_width,
        hidden=hidden.contiguous(),
        weight=weight.contiguous(),
        bias=None if bias is None else bias.contiguous(),
        targets=targets.contiguous(),
        gaps=gaps,
        totals=totals,
        scratch=hidden.new_empty(parts, call("head_scratch", vocabulary, padded_width)),
    )
    if scales is None:
        failed = call("head_losses", head, None, None, None, None)
        grads = []
    else:
        d_hidden = hidden.new_empty(tokens, width)
        d_weights = hidden.new_zeros(parts, vocabulary, padded_width)
        d_biases = hidden.new_zeros(parts, vocabulary)
        failed = call("head_losses", head, scales.contiguous(), d_hidden, d_weights, d_biases)
        grads = [d_hidden, d_weights[..., :width].sum(0), d_biases.sum(0)]
    if failed:
        raise IndexError(f"a target is out of bounds: each must be from 0 to {vocabulary - 1}, or -100")
    return [totals.log_().add_(gaps), *grads]
