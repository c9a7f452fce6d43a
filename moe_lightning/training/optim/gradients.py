"""The gradient's norm, right for plain and sharded parameters alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_lightning.parallel.collectives import sum_over_processes
from moe_lightning.shards import is_first_copy, is_sharded, local


def values_of(gradient: Tensor) -> Tensor:
    """What this process holds of a gradient, to read or change in place. A sparse one must be coalesced."""
    return gradient.values() if gradient.is_sparse else local(gradient)


def gradient_norm(gradients: Sequence[Tensor]) -> Tensor:
    """torch's own raises on DTensors from two meshes, which expert parallelism has."""
    parts = [values_of(gradient) for gradient in gradients]
    exact = torch.promote_types(parts[0].dtype, torch.float32)
    squares = torch.stack(torch._foreach_norm(parts, dtype=exact)).square()
    if not any(is_sharded(gradient) for gradient in gradients):
        return squares.sum().sqrt()
    mine = [square for square, gradient in zip(squares, gradients, strict=True) if _is_mine(gradient)]
    my_sum = torch.stack(mine).sum() if mine else squares.new_zeros(())
    return sum_over_processes(my_sum).sqrt()


def _is_mine(gradient: Tensor) -> bool:
    """Of the processes that hold these same values, true in exactly one. All hold the whole lookup table."""
    return is_first_copy(gradient) if is_sharded(gradient) else torch.distributed.get_rank() == 0


def clip_to_norm(gradients: Sequence[Tensor], norm: Tensor, limit: float) -> None:
    factor = (limit / (norm + 1e-6)).clamp(max=1.0)
    torch._foreach_mul_([values_of(gradient) for gradient in gradients], factor)
