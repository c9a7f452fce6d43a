"""Muon's update, computed by `muon.h`."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_lightning.kernels.native.declarations import Update
from moe_lightning.kernels.native.library import applies, call

MAX_SIDE = 256  # of the Gram matrix. A larger one leaves the cache, and torch's threads share it well


class Parameter(NamedTuple):
    """A matrix or a stack of them, with all that its update needs."""

    weights: Tensor
    grad: Tensor
    momentum: Tensor
    rate: float


def supports(weights: Tensor, grad: Tensor, momentum: Tensor) -> bool:
    tensors = (weights, grad, momentum)
    return (
        applies(*tensors)
        and weights.ndim >= 2
        and min(weights.shape[-2:]) <= MAX_SIDE
        and all(tensor.is_contiguous() and tensor.shape == weights.shape for tensor in tensors)
    )


def native_muon(parameters: list[Parameter], beta: float, decay: float) -> None:
    """Update the weights and momenta in place."""
    updates = []
    matrices = 0
    scratch_size = 0
    for weights, grad, momentum, rate in parameters:
        rows, columns = weights.shape[-2:]
        count = weights.numel() // (rows * columns)
        updates.append(
            Update(
                weights=weights,
                momentum=momentum,
                grad=grad,
                count=count,
                rows=rows,
                columns=columns,
                rate=rate,
            )
        )
        matrices += count
        scratch_size = max(scratch_size, 2 * rows * columns + 4 * min(rows, columns) ** 2)
    threads = torch.get_num_threads()
    scratch = parameters[0].weights.new_empty(threads, scratch_size)
    array_type = Update * len(updates)
    call("muon_update", array_type(*updates), matrices, beta, decay, scratch, scratch_size, threads)
    torch.autograd.graph.increment_version([parameter.weights for parameter in parameters])
