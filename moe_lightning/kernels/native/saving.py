"""Saves tensors for a backward pass that reads their memory directly, and so must be sure of their layout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_lightning.kernels.autograd import Context

CHANGED = "a tensor changed its shape or dtype between the forward and the backward pass"


def save(ctx: Context, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.layouts = layouts(tensors)


def saved(ctx: Context) -> tuple[Any, ...]:
    """A hook on saved tensors, or a change to a weight's `.data`, can return tensors that were not saved."""
    tensors = ctx.saved_tensors
    if layouts(tensors) != ctx.layouts:
        raise RuntimeError(CHANGED)
    return tuple(None if tensor is None else tensor.contiguous() for tensor in tensors)


def layouts(tensors: Sequence[Tensor | None]) -> list[tuple[torch.Size, torch.dtype] | None]:
    return [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors]
