"""Experts over rows sorted by expert, a cache-sized tile at a time. It runs on any device and dtype.

The backward pass is written out: autograd would build a full-size gradient for every expert's slice of
the weights, and would keep no tile in cache.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_lightning.kernels.activations import activate, activate_with_slopes, through_slopes
from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.kernels.opaque import opaque
from moe_lightning.kernels.sorting import sort_by_expert

TILE_ELEMENTS = 2**17
MIN_ROWS = 512


class Tile(NamedTuple):
    """Consecutive sorted rows: of several small experts, or part of a large one."""

    rows: slice
    experts: list[int]
    sizes: list[int]

    def parts(self, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
        """Each expert, with its rows of each of `tensors`."""
        return zip(self.experts, *(t.split_with_sizes(self.sizes) for t in tensors), strict=True)

    def linear(self, x: Tensor, matrices: Any, biases: Tensor | None, out: Tensor) -> Tensor:
        for e, rows, result in self.parts(x, out):
            torch.mm(rows, matrices[e], out=result)
            if biases is not None:
                result += biases[e]
        return out


def tiles(ends: Tensor, width: int) -> Iterator[Tile]:
    limit = max(MIN_ROWS, TILE_ELEMENTS * torch.get_num_threads() // width)
    start = stop = 0
    experts, sizes = [], []
    for e, end in enumerate(ends.tolist()):
        while stop < end:
            pieces = max(1, round((end - stop) / limit))
            size = (end - stop) // pieces
            if sizes and stop + size // 2 - start > limit:
                yield Tile(slice(start, stop), experts, sizes)
                start, experts, sizes = stop, [], []
            experts.append(e)
            sizes.append(size)
            stop += size
    if sizes:
        yield Tile(slice(start, stop), experts, sizes)


def forward_shapes(x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor, *rest: Any) -> list[Tensor]:
    rows = weights.numel()
    widths = w_in.shape[1], w_out.shape[2], x.shape[1]
    return [x.new_empty(x.shape), *(x.new_empty(rows, width) for width in widths)]


@opaque(forward_shapes)
def sorted_forward(
    x: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    hidden_mask: Tensor | None,
    output_mask: Tensor | None,
    order: Tensor,
    inverse: Tensor,
    ends: Tensor,
    activation: str,
) -> list[Tensor]:
    _, slopes, hidden, y = forward_shapes(x, weights, w_in, w_out)
    tokens = order // weights.shape[1]
    ins, outs = w_in.mT.unbind(), w_out.mT.unbind()
    for tile in tiles(ends, w_in.shape[1]):
        h, a = slopes[tile.rows], hidden[tile.rows]
        tile.linear(x.index_select(0, tokens[tile.rows]), ins, b_in, out=h)
        activate_with_slopes(h, activation, out=a)
        if hidden_mask is not None:
            a *= hidden_mask[tile.rows]
        tile.linear(a, outs, b_out, out=y[tile.rows])
    if output_mask is not None:
        y *= output_mask
    return [F.embedding_bag(inverse, y, mode="sum", per_sample_weights=weights), slopes, hidden, y]


def backward_shapes(
    grad: Tensor, x: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor, *rest: Any
) -> list[Tensor]:
    shapes = x.shape, weights.shape, w_in.shape, w_out.shape, w_in.shape[:2], w_out.shape[:2]
    return [x.new_empty(shape) for shape in shapes]


@opaque(backward_shapes)
def sorted_backward(
    grad: Tensor,
    x: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    hidden_mask: Tensor | None,
    output_mask: Tensor | None,
    order: Tensor,
    inverse: Tensor,
    ends: Tensor,
    slopes: Tensor,
    hidden: Tensor,
    y: Tensor,
) -> list[Tensor]:
    _, d_weights, d_w_in, d_w_out, d_b_in, d_b_out = backward_shapes(grad, x, weights, w_in, w_out)
    d_rows, d_weights = torch.empty_like(y), d_weights.flatten()
    tokens, row_weights = order // weights.shape[1], weights.flatten().index_select(0, order)[:, None]
    ins, outs, d_ins, d_outs = (t.unbind() for t in (w_in, w_out, d_w_in, d_w_out))
    d_b_in.zero_(), d_b_out.zero_()
    seen_in, seen_out = set(), set()
    for tile in tiles(ends, w_in.shape[1]):
        rows, a = tile.rows, hidden[tile.rows]
        d_y = grad.index_select(0, tokens[rows])
        torch.sum(d_y * y[rows], dim=-1, out=d_weights[rows])
        d_y *= row_weights[rows]
        if output_mask is not None:
            d_y *= output_mask[rows]
        for e, d, i in tile.parts(d_y, a):
            d_outs[e].addmm_(d.T, i, beta=e in seen_out)
            seen_out.add(e)
            if b_out is not None:
                d_b_out[e] += d.sum(0)
        d_a = tile.linear(d_y, outs, None, out=torch.empty_like(a))
        if hidden_mask is not None:
            d_a *= hidden_mask[rows]
        d_h = through_slopes(d_a, slopes[rows])
        for e, d, i in tile.parts(d_h, x.index_select(0, tokens[rows])):
            d_ins[e].addmm_(d.T, i, beta=e in seen_in)
            seen_in.add(e)
            if b_in is not None:
                d_b_in[e] += d.sum(0)
        tile.linear(d_h, ins, None, out=d_rows[rows])
    for e in set(range(len(ins))) - seen_in:
        d_ins[e].zero_(), d_outs[e].zero_()
    d_x = F.embedding_bag(inverse, d_rows, mode="sum")
    return [d_x, d_weights[inverse], d_w_in, d_w_out, d_b_in, d_b_out]


class SortedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, *tensors: Any) -> Tensor:
        out, *kept = sorted_forward(*(t if t is None else t.detach() for t in tensors), activation)
        ctx.save_for_backward(*tensors, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None, *sorted_backward(grad.contiguous(), *ctx.saved_tensors), *[None] * 5]
        return tuple(g if needed else None for g, needed in zip(grads, ctx.needs_input_grad, strict=True))


def sorted_experts(x: Tensor, experts: Tensor, weights: Tensor, networks: FeedForwardWeights) -> Tensor:
    w_in, w_out, b_in, b_out, activation, *rates = networks
    masks = [
        F.dropout(x.new_ones(experts.numel(), width), rate) if rate else None
        for width, rate in zip(w_out.shape[:0:-1], rates, strict=True)
    ]
    sorting = sort_by_expert(experts, len(w_in))
    return SortedExperts.apply(activation, x, weights.to(x.dtype), w_in, w_out, b_in, b_out, *masks, *sorting)
