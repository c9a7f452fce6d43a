"""Large matrix products, computed by `linear.h`, for the processors on which torch's own are slow."""

import math

import torch
from torch import Tensor

from moe_lightning.kernels.autograd import Context, first_order
from moe_lightning.kernels.native.declarations import Matrix
from moe_lightning.kernels.native.library import applies, call, multiplies_in, outruns_torch
from moe_lightning.kernels.native.saving import CHANGED

MIN_SIDE = 128  # a smaller product is too little of a step to matter
BLOCK_ROWS = 384
BLOCK_COLUMNS = 512
MIN_BLOCK_ROWS = 64  # each block copies its columns of the right matrix, which is too costly for fewer rows


def is_large(x: Tensor) -> bool:
    """A quick test to make before `supports`, so that decoding does not pay for that one."""
    return not torch.compiler.is_compiling() and x.numel() >= MIN_SIDE**2


def supports(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether to use the kernel for `F.linear(x, weight)` and its gradients, with products in `dtype`."""
    if not (applies(x, weight) and outruns_torch() and multiplies_in(dtype)):
        return False
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        return False
    shortest, middle, _ = sorted([x.numel() // x.shape[-1], *weight.shape])
    # Even the smallest of the three results must have a block for each thread.
    smallest_block = MIN_BLOCK_ROWS * min(middle, BLOCK_COLUMNS)
    return shortest >= MIN_SIDE and shortest * middle >= torch.get_num_threads() * smallest_block


def as_struct(matrix: Tensor) -> Matrix:
    if matrix.T.is_contiguous():
        return Matrix(data=matrix.T, row_stride=1, column_stride=len(matrix))
    return Matrix(data=matrix.contiguous(), row_stride=matrix.shape[1], column_stride=1)


def count_blocks(rows: int, columns: int, threads: int) -> tuple[int, int]:
    """How many blocks a result has down and across. If it is large enough, each thread gets two or more."""
    across = math.ceil(columns / BLOCK_COLUMNS)
    down_for_cache = math.ceil(rows / BLOCK_ROWS)
    down_for_threads = min(rows // MIN_BLOCK_ROWS, math.ceil(2 * threads / across))
    return max(down_for_cache, down_for_threads), across


def matmul(a: Tensor, b: Tensor, dtype: torch.dtype, add_to: Tensor | None = None) -> Tensor:
    """`a @ b` in float32, with products in `dtype`. If `add_to` is given, the result is added to it."""
    rows, depth = a.shape
    columns = b.shape[1]
    out = a.new_empty(rows, columns) if add_to is None else add_to
    shapes_fit = b.shape[0] == depth and out.shape == (rows, columns)
    if not shapes_fit or {a.dtype, b.dtype, out.dtype} != {torch.float32}:
        raise RuntimeError(CHANGED)
    threads = torch.get_num_threads()
    down, across = count_blocks(rows, columns, threads)
    add = int(add_to is not None)
    in_bfloat16 = int(dtype is torch.bfloat16)
    call(
        "matmul",
        as_struct(a),
        as_struct(b),
        out,
        rows,
        columns,
        depth,
        add,
        in_bfloat16,
        down,
        across,
        threads,
    )
    return out


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = dtype
        return matmul(x, weight.T, dtype)

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dtype = ctx.settings
        d_x = matmul(grad, weight, dtype) if ctx.needs_input_grad[0] else None
        d_weight = matmul(grad.T, x, dtype) if ctx.needs_input_grad[1] else None
        return d_x, d_weight, None


def native_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = Linear.apply(x.reshape(-1, x.shape[-1]), weight, dtype).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias
