"""Experts as two grouped products over rows sorted by expert: the `sorted` and `grouped_mm` paths."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_lightning.kernels.autograd import Context, first_order
from moe_lightning.kernels.feedforward import FeedForwardWeights, activate, grouped_feed_forward
from moe_lightning.kernels.opaque import opaque
from moe_lightning.kernels.sorting import Combine, Dispatch, check_experts, sort_by_expert


def supports_grouped_mm(w_out: Tensor, dtype: torch.dtype) -> bool:
    """torch's grouped product has no float64, and wants rows of a multiple of 16 bytes."""
    return dtype != torch.float64 and all(size * dtype.itemsize % 16 == 0 for size in w_out.shape[1:])


def empty_product(a: Tensor, b: Tensor, ends: Tensor, use_grouped_mm: bool) -> Tensor:
    stack = (len(ends),) if b.ndim == 2 else ()
    return a.new_empty(*stack, a.shape[0], b.shape[-1])


@opaque(empty_product)
def grouped_product(a: Tensor, b: Tensor, ends: Tensor, use_grouped_mm: bool) -> Tensor:
    """[rows, m] x [experts, m, n] -> [rows, n], or [m, rows] x [rows, n] -> [experts, m, n]."""
    if use_grouped_mm and a.numel():
        return F.grouped_mm(a, b, offs=ends)
    out = empty_product(a, b, ends, use_grouped_mm)
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if b.ndim == 2:
            torch.mm(a[:, start:end], b[start:end], out=out[expert])
        elif start < end:
            torch.mm(a[start:end], b[expert], out=out[start:end])
    return out


class GroupedLinear(torch.autograd.Function):
    """A grouped product with its own gradient. Autograd would make a whole stack's for each expert."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, matrices: Tensor, ends: Tensor, use_grouped_mm: bool) -> Tensor:
        ctx.save_for_backward(x, matrices, ends)
        ctx.settings = use_grouped_mm
        return grouped_product(x, matrices.mT, ends, use_grouped_mm)

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, matrices, ends = ctx.saved_tensors
        grad = grad.contiguous()
        d_matrices = grouped_product(grad.T, x, ends, ctx.settings) if ctx.needs_input_grad[1] else None
        return grouped_product(grad, matrices, ends, ctx.settings), d_matrices, None, None


def grouped_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    networks: FeedForwardWeights,
    empty: Tensor | None,
    use_grouped_mm: bool,
) -> Tensor:
    """The products are torch's `grouped_mm`, or else one `mm` for each expert."""
    sorting = sort_by_expert(experts, len(networks.w_in), empty)
    # A loop over the experts needs their ends in Python. Read back here, they serve the backward pass too.
    ends = sorting.ends if use_grouped_mm else sorting.ends_on_cpu()

    def linear(inputs: Tensor, matrices: Tensor, biases: Tensor | None) -> Tensor:
        y = GroupedLinear.apply(inputs, matrices.contiguous(), ends, use_grouped_mm)
        if biases is None:
            return y
        row_experts = experts.flatten()[sorting.assignments]
        return y + F.embedding(row_experts, biases)

    rows = Dispatch.apply(x, sorting.tokens, sorting.rows, sorting.filled)
    computed = grouped_feed_forward(rows, networks, linear)
    return Combine.apply(computed, weights, sorting.assignments, sorting.tokens, sorting.rows)


def lone_token_experts(x: Tensor, experts: Tensor, weights: Tensor, networks: FeedForwardWeights) -> Tensor:
    """Decode one token. There is nothing to sort, and the experts that were not chosen cost nothing."""
    check_experts(experts, len(networks.w_in))
    chosen = experts.tolist()[0]
    gates = weights.tolist()[0]
    token = x[0]
    h = torch.stack([networks.w_in[expert].mv(token) for expert in chosen])
    if networks.b_in is not None:
        h += networks.b_in[chosen]
    y = torch.zeros_like(token)
    h = activate(h, networks.activation)
    for expert, gate, hidden in zip(chosen, gates, h.unbind(), strict=True):
        y.addmv_(networks.w_out[expert], hidden, alpha=gate)
        if networks.b_out is not None:
            y.add_(networks.b_out[expert], alpha=gate)
    return y[None]


def sorted_experts(
    x: Tensor, experts: Tensor, weights: Tensor, networks: FeedForwardWeights, empty: Tensor | None = None
) -> Tensor:
    """The path that works for any device, dtype and width."""
    is_training = torch.is_grad_enabled() or networks.hidden_dropout or networks.output_dropout
    if not is_training and not torch.compiler.is_compiling() and x.shape[0] == 1:
        return lone_token_experts(x, experts, weights, networks)
    return grouped_experts(x, experts, weights, networks, empty, use_grouped_mm=False)


def grouped_mm_experts(
    x: Tensor, experts: Tensor, weights: Tensor, networks: FeedForwardWeights, empty: Tensor | None = None
) -> Tensor:
    return grouped_experts(x, experts, weights, networks, empty, use_grouped_mm=True)
