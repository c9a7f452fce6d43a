"""SwiGLU networks, alone or as experts, computed by `experts.h`."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_lightning.kernels.autograd import Context, first_order
from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.kernels.native import declarations
from moe_lightning.kernels.native.library import (
    applies,
    call,
    multiplies_in,
    outruns_torch,
    stays_in_float32,
    threads_for,
)
from moe_lightning.kernels.native.saving import save, saved
from moe_lightning.kernels.precision import product_dtype
from moe_lightning.kernels.sorting import Sorting, check_experts, sum_rows

# Each thread goes through whole networks. A larger matrix leaves the cache, and torch's products are faster.
MAX_MATRIX = 2**18
# Where ours stay faster, memory is the limit, because each thread may need room for a network's gradient.
MAX_MATRIX_OF_ALL_THREADS = 2**22
MIN_ROWS_PER_THREAD = 32
MIN_ROWS_PER_PART = 128
MAX_PARTS_PER_THREAD = 5

# A dense network decodes as expert 0 with a weight of 1.
ONLY_EXPERT = torch.tensor([0], device="cpu")
ONLY_WEIGHT = torch.tensor([1], dtype=torch.float32, device="cpu")


class Settings(NamedTuple):
    """What the backward pass shares with the forward pass."""

    parts: int
    threads: int
    in_bfloat16: bool  # whether the products are. Every tensor is float32
    # None for a dense network. It is not a saved tensor, because a hook that rounds those would move indices.
    sorting: Sorting | None


def takes_matrices_of(size: int) -> bool:
    if size <= MAX_MATRIX:
        return True
    return outruns_torch() and size * torch.get_num_threads() <= MAX_MATRIX_OF_ALL_THREADS


def supports(x: Tensor, networks: FeedForwardWeights) -> bool:
    if networks.activation != "swiglu" or networks.b_in is not None or networks.b_out is not None:
        return False
    if networks.hidden_dropout or networks.output_dropout:
        return False
    *stack, width, hidden = networks.w_out.shape
    if not applies(x, networks.w_in, networks.w_out) or not takes_matrices_of(width * hidden):
        return False
    if x.shape[-1:] != (width,) or networks.w_in.shape != (*stack, 2 * hidden, width):
        return False
    dtype = product_dtype(x)
    are_experts = len(stack) > 0
    return multiplies_in(dtype) or (are_experts and stays_in_float32(dtype))


def supports_dense(x: Tensor, network: FeedForwardWeights) -> bool:
    """One large network in bfloat16 has no routing to save on, and torch's products are a little faster."""
    torch_is_faster = network.w_out.numel() > MAX_MATRIX and product_dtype(x) is torch.bfloat16
    return network.w_in.ndim == 2 and not torch_is_faster and supports(x, network)


def split_rows(rows: int, matrix_size: int) -> tuple[int, int]:
    """The numbers of parts and of threads. With several parts to a thread, a slow core holds up no other."""
    threads = min(threads_for(rows * matrix_size), max(1, rows // MIN_ROWS_PER_THREAD))
    if threads == 1 or matrix_size > MAX_MATRIX:  # each further part needs memory for a large gradient
        return threads, threads
    rounds = (rows // (threads * MIN_ROWS_PER_PART)).bit_length()  # parts halve from one round to the next
    parts_per_thread = max(1, min(MAX_PARTS_PER_THREAD, rounds))
    return threads * parts_per_thread, threads


def as_struct(
    x: Tensor, w_in: Tensor, w_out: Tensor, row_weights: Tensor | None, h: Tensor | None, settings: Settings
) -> declarations.Experts:
    if settings.sorting is None:
        tokens = None
        rows = len(x)
        ends = torch.tensor([rows], dtype=torch.int32, device="cpu")
    else:
        tokens = settings.sorting.tokens
        rows = len(tokens)
        ends = settings.sorting.ends
    width, hidden = w_out.shape[-2:]
    return declarations.Experts(
        count=len(ends),
        width=width,
        hidden=hidden,
        rows=rows,
        parts=settings.parts,
        threads=settings.threads,
        in_bfloat16=int(settings.in_bfloat16),
        x=x,
        w_in=w_in,
        w_out=w_out,
        ends=ends,
        tokens=tokens,
        weights=row_weights,
        h=h,
        scratch=x.new_empty(settings.threads, call("experts_scratch", rows, x.shape[1])),
    )


class SwiGLUNetworks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        w_in: Tensor,
        w_out: Tensor,
        weights: Tensor | None,
        sorting: Sorting | None,
        needs_backward: bool,
    ) -> Tensor:
        x = x.contiguous()
        w_in = w_in.contiguous()
        w_out = w_out.contiguous()
        rows = len(x) if sorting is None else len(sorting.tokens)
        width, hidden = w_out.shape[-2:]
        parts, threads = split_rows(rows, width * hidden)
        in_bfloat16 = product_dtype(x) is torch.bfloat16 and multiplies_in(torch.bfloat16)
        settings = Settings(parts, threads, in_bfloat16, sorting)

        y = x.new_empty(rows, width)
        h = x.new_empty(rows, 2 * hidden) if needs_backward else None
        call("experts_forward", as_struct(x, w_in, w_out, None, h, settings), y)
        save(ctx, x, w_in, w_out, weights, h)
        ctx.settings = settings
        return y if sorting is None else sum_rows(y, sorting.rows, weights)

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, w_in, w_out, weights, h = saved(ctx)
        settings = ctx.settings
        sorting = settings.sorting
        row_weights = None if sorting is None else weights.take(sorting.assignments)
        d_x = x.new_empty(len(h), x.shape[1])
        d_weights = x.new_zeros(len(h))
        d_w_in = torch.empty_like(w_in)
        d_w_out = torch.empty_like(w_out)
        spare = x.new_empty(settings.parts - 1, 3, *w_out.shape[-2:])
        experts = as_struct(x, w_in, w_out, row_weights, h, settings)
        call("experts_backward", experts, grad.contiguous(), d_x, d_weights, d_w_in, d_w_out, spare)
        if sorting is None:
            return d_x, d_w_in, d_w_out, None, None, None
        d_x = sum_rows(d_x, sorting.rows, sorting.filled)
        return d_x, d_w_in, d_w_out, d_weights.take(sorting.rows), None, None


def lone_token(x: Tensor, experts: Tensor, weights: Tensor, networks: FeedForwardWeights) -> Tensor:
    """Decode one token. There is nothing to sort, and the number of calls is most of the cost."""
    top_k = experts.numel()
    width, hidden = networks.w_out.shape[-2:]
    inputs = [tensor.contiguous() for tensor in (x, networks.w_in, networks.w_out, experts, weights)]
    activations = x.new_empty(top_k, hidden)
    y = x.new_empty(x.shape)
    call("lone_token", *inputs, activations, y, top_k, width, hidden, threads_for(top_k * width * hidden))
    return y


def sort_by_expert(experts: Tensor, count: int, empty: Tensor | None = None) -> Sorting:
    if empty is not None:
        check_experts(experts, count)
        return sort_by_expert(experts.masked_fill(empty, count), count + 1).without_last_expert()
    assignments, tokens, rows = experts.new_empty(3, experts.numel()).unbind()
    ends = experts.new_empty(count, dtype=torch.int32)
    failed = call(
        "sort_by_expert", experts.contiguous(), *experts.shape, count, assignments, tokens, rows, ends
    )
    if failed:
        raise bad_routes(count)
    return Sorting(assignments, tokens, rows.view(experts.shape), ends)


def bad_routes(count: int) -> IndexError:
    return IndexError(f"each token needs its experts, from 0 to {count - 1}, and a weight for each")


def native_experts(
    x: Tensor, experts: Tensor, weights: Tensor, networks: FeedForwardWeights, empty: Tensor | None = None
) -> Tensor:
    """`run_experts` has checked that each row of `x` has a row of experts and of weights."""
    count = networks.w_in.shape[0]
    if networks.w_in.ndim != 3 or not experts.numel() or not experts.is_cpu or not weights.is_cpu:
        raise bad_routes(count)
    experts = experts.long()
    weights = weights.float()
    needs_backward = torch.is_grad_enabled()
    if x.shape[0] == 1 and not needs_backward:
        if not all(0 <= expert < count for expert in experts.tolist()[0]):
            raise bad_routes(count)
        return lone_token(x, experts, weights, networks)
    sorting = sort_by_expert(experts, count, empty)
    return SwiGLUNetworks.apply(x, networks.w_in, networks.w_out, weights, sorting, needs_backward)


def native_feed_forward(x: Tensor, network: FeedForwardWeights) -> Tensor:
    needs_backward = torch.is_grad_enabled()
    if x.numel() == x.shape[-1] and not needs_backward:
        return lone_token(x, ONLY_EXPERT, ONLY_WEIGHT, network)
    tokens = x.reshape(-1, x.shape[-1])
    y = SwiGLUNetworks.apply(tokens, network.w_in, network.w_out, None, None, needs_backward)
    return y.view(x.shape)
