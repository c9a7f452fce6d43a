"""Takes tokens to rows that are sorted by expert, and back.

Both directions and their gradients are gathers. With no atomic sums, every run gives the same bits.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moe_lightning.kernels.autograd import Context, first_order, has_values
from moe_lightning.kernels.precision import at_least_float32


class Sorting(NamedTuple):
    """Assignment t * top_k + k is token t's k-th choice. Each has one row, unless its slot is empty."""

    assignments: Tensor  # [rows], the assignment in each row
    tokens: Tensor  # [rows], its token
    rows: Tensor  # [tokens, top_k], each assignment's row
    ends: Tensor  # [experts], int32, where each expert's rows end
    filled: Tensor | None = None  # [tokens, top_k]. Where it is false, weigh the entry of `rows` by 0
    known_ends: Tensor | None = None  # `ends` on the CPU, if they have been read back already

    def ends_on_cpu(self) -> Tensor:
        """On a GPU this waits for the device, unless the ends have been read back already."""
        return self.ends.cpu() if self.known_ends is None else self.known_ends

    def without_last_expert(self) -> "Sorting":
        """Drop the empty slots, which were sorted as one more expert. On a GPU this waits for the device."""
        known_ends = self.ends_on_cpu()[:-1]
        count = int(known_ends[-1])
        filled = self.rows < count
        rows = self.rows.masked_fill(~filled, 0)
        return Sorting(
            self.assignments[:count], self.tokens[:count], rows, self.ends[:-1], filled, known_ends
        )


def check_experts(experts: Tensor, count: int, least: int = 0) -> None:
    """Refuse an index out of range. On a GPU this does not wait, so a later operation raises the error."""
    if not experts.numel() or not has_values(experts):
        return
    lowest, highest = experts.aminmax()
    message = (
        f"the router chose an expert that does not exist. Its indices must be from {least} to {count - 1}"
    )
    if not experts.is_cpu or torch.compiler.is_compiling():
        torch._assert_async((lowest >= least) & (highest < count), message)
    elif lowest < least or highest >= count:
        raise IndexError(message)


def sort_by_expert(experts: Tensor, num_experts: int, empty: Tensor | None = None) -> Sorting:
    """Without `empty`, it reads nothing back from a GPU."""
    check_experts(experts, num_experts)
    if empty is not None:
        with_empty = experts.long().masked_fill(empty, num_experts)
        return sort_by_expert(with_empty, num_experts + 1).without_last_expert()
    if experts.is_cpu and not torch.compiler.is_compiling():
        return sort_with_numpy(experts, num_experts)
    device = experts.device
    sorted_experts, assignments = experts.flatten().int().sort(stable=True)
    rows = torch.empty_like(assignments).scatter_(
        0, assignments, torch.arange(len(assignments), device=device)
    )
    all_experts = torch.arange(num_experts, device=device, dtype=torch.int32)
    ends = torch.searchsorted(sorted_experts, all_experts, right=True, out_int32=True)
    return Sorting(assignments, assignments // experts.shape[1], rows.view(experts.shape), ends)


def sort_with_numpy(experts: Tensor, num_experts: int) -> Sorting:
    """numpy sorts short integers by radix, several times as fast as torch does."""
    chosen = experts.numpy().astype(np.min_scalar_type(num_experts)).ravel()
    assignments = chosen.argsort(kind="stable")
    rows = np.empty_like(assignments)
    rows[assignments] = np.arange(len(chosen))
    ends = np.bincount(chosen, minlength=num_experts).cumsum(dtype=np.int32)
    return Sorting(
        assignments=torch.from_numpy(assignments),
        tokens=torch.from_numpy(assignments // experts.shape[1]),
        rows=torch.from_numpy(rows.reshape(experts.shape)),
        ends=torch.from_numpy(ends),
    )


def sum_rows(y: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """out[t] = sum over k of weights[t, k] * y[rows[t, k]]"""
    if torch.compiler.is_compiling():
        terms = y[rows]
        if weights is not None:
            terms = terms * weights[..., None]
        # Where a Function returns a cast that changes nothing, torch 2.11 compiles its gradient to zero.
        return terms.sum(1).to(y.dtype, copy=True)
    # embedding_bag does the same in one pass. With detached inputs it saves nothing for a backward pass.
    if weights is not None:
        weights = weights.detach().to(y.dtype)
    return F.embedding_bag(rows, y.detach(), mode="sum", per_sample_weights=weights)


def dot_rows(y: Tensor, rows: Tensor, grad: Tensor) -> Tensor:
    """out[t, k] = the dot product of y[rows[t, k]] and grad[t]"""
    if torch.compiler.is_compiling() or not y.is_cpu or not len(y):
        return (y[rows] * grad[:, None]).sum(-1, dtype=at_least_float32(y.dtype))
    # This is the gradient of `sum_rows` with respect to its weights, which torch computes without a gather.
    top_k = rows.shape[1]
    tokens = torch.arange(len(rows))
    offsets = tokens * top_k
    assignment_tokens = torch.stack([tokens] * top_k, dim=1).flatten()
    dots = torch.ops.aten._embedding_bag_per_sample_weights_backward(
        grad, y, rows.flatten(), offsets, assignment_tokens, 0
    )
    return dots.view(rows.shape)


class Dispatch(torch.autograd.Function):
    """[tokens, d_model] -> [rows, d_model]"""

    @staticmethod
    def forward(ctx: Context, x: Tensor, tokens: Tensor, rows: Tensor, filled: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, filled)
        return x.index_select(0, tokens)

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, None, None]:
        rows, filled = ctx.saved_tensors
        return sum_rows(grad, rows, filled), None, None, None


class Combine(torch.autograd.Function):
    """[rows, d_model] -> [tokens, d_model], weighted."""

    @staticmethod
    def forward(
        ctx: Context, y: Tensor, weights: Tensor, assignments: Tensor, tokens: Tensor, rows: Tensor
    ) -> Tensor:
        ctx.save_for_backward(y, weights, assignments, tokens, rows)
        return sum_rows(y, rows, weights)

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, weights, assignments, tokens, rows = ctx.saved_tensors
        grad = grad.contiguous()
        row_weights = weights.flatten().index_select(0, assignments)
        d_y = sum_rows(grad, tokens[:, None], row_weights[:, None])
        d_weights = dot_rows(y, rows, grad).to(weights.dtype)
        return d_y, d_weights, None, None, None
