"""Puts each expert's rows side by side."""

from typing import NamedTuple

import torch
from torch import Tensor


class Sorting(NamedTuple):
    """Assignments in order of expert. Assignment t * top_k + k is token t's k-th choice."""

    order: Tensor  # [rows], the assignment that each row holds
    inverse: Tensor  # [tokens, top_k], the row that holds each assignment
    ends: Tensor  # [experts], int32, where each expert's rows end


def sort_by_expert(experts: Tensor, num_experts: int) -> Sorting:
    """Reads nothing back from a GPU."""
    keys = experts.flatten().to(torch.int16 if num_experts < 2**15 else torch.int32)
    if keys.is_cpu and not torch.compiler.is_compiling():
        # numpy sorts short integers by radix, several times as fast as torch does.
        order = torch.from_numpy(keys.numpy().argsort(kind="stable"))
    else:
        order = keys.argsort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    names = torch.arange(num_experts, device=order.device, dtype=keys.dtype)
    ends = torch.searchsorted(keys.index_select(0, order), names, right=True, out_int32=True)
    return Sorting(order, inverse.view_as(experts), ends)
