"""The few collectives that training needs beyond the gradients'. In one process each does nothing."""

from functools import cache
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from moe_lightning import signals

T = TypeVar("T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


@cache
def _host_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    """Flags and counts are on the CPU. Passing them over gloo keeps the host from waiting for a GPU."""
    return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


def sum_over_processes(tensor: Tensor) -> Tensor:
    """Replace the tensor's values by their sums over all processes, and return it."""
    if is_distributed():
        group = _host_group(dist.group.WORLD) if tensor.is_cpu else None
        dist.all_reduce(tensor, group=group)
    return tensor


def gather_from_processes(value: T) -> list[T]:
    """Every process's `value`, by rank."""
    if not is_distributed():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, group=_host_group(dist.group.WORLD))
    return values


def signal_to_any_process() -> int:
    """The number of a signal that any process has received, or 0. Every process gets the same answer."""
    if not is_distributed():
        return signals.received()
    number = torch.tensor(signals.received())
    dist.all_reduce(number, dist.ReduceOp.MAX, group=_host_group(dist.group.WORLD))
    return int(number)
