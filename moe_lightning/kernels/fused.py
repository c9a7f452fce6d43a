"""The `triton` path: grouped products with the gather, the biases and the activation fused into them.

It takes any width, and float16 too, and waits for the device only where slots may be empty.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from moe_lightning.kernels.autograd import Context, first_order
from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.kernels.opaque import opaque
from moe_lightning.kernels.sorting import Combine, sort_by_expert, sum_rows
from moe_lightning.kernels.triton_kernels import hidden_backward, hidden_forward, row_product, weight_gradient


def block_sizes(dtype: torch.dtype, narrow: bool = False) -> dict[str, Any]:
    """Sizes that fit the 99 kB of shared memory of an RTX card. `narrow` leaves room for a second tile."""
    if dtype == torch.float32:
        precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
        return {"BM": 64, "BN": 64, "BK": 16, "PRECISION": precision, "num_warps": 4, "num_stages": 3}
    return {
        "BM": 128,
        "BN": 64 if narrow else 128,
        "BK": 64,
        "PRECISION": None,
        "num_warps": 8,
        "num_stages": 3,
    }


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: Any, **constants: object) -> None:
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **constants)


def over_rows(
    kernel: triton.JITFunction, *arguments: Any, ends: Tensor, rows: int, k: int, n: int, **constants: object
) -> None:
    """Launch a kernel that turns [rows, k] into [rows, n]."""
    sizes = block_sizes(arguments[0].dtype, narrow=kernel is not row_product)
    # Each expert may leave one block of rows part empty.
    row_blocks = rows // sizes["BM"] + min(rows, len(ends))
    programs = row_blocks * triton.cdiv(n, sizes["BN"])
    shape = {"EXPERTS": len(ends), "PADDED_EXPERTS": triton.next_power_of_2(len(ends)), "K": k, "N": n}
    if programs:
        launch(kernel, (programs,), *arguments, ends, **constants, **shape, **sizes)


def empty_activations(
    x: Tensor, tokens: Tensor, ends: Tensor, w_in: Tensor, w_out: Tensor, *_: object
) -> list[Tensor]:
    return [x.new_empty(len(tokens), width) for width in (x.shape[1], w_in.shape[1], w_out.shape[2])]


@opaque(empty_activations)
def fused_forward(
    x: Tensor,
    tokens: Tensor,
    ends: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    dropout: Tensor | None,
    activation: str,
) -> list[Tensor]:
    """Each row's output, and its hidden values before and after the activation."""
    y, before, after = empty_activations(x, tokens, ends, w_in, w_out)
    rows, hidden = after.shape
    d_model = x.shape[1]
    inputs = (x, tokens, w_in, b_in, before, after)
    over_rows(hidden_forward, *inputs, ends=ends, rows=rows, k=d_model, n=hidden, ACTIVATION=activation)
    if dropout is not None:
        after *= dropout
    over_rows(row_product, after, w_out, b_out, y, ends=ends, rows=rows, k=hidden, n=d_model, TRANSPOSED=True)
    return [y, before, after]


def launch_weight_gradient(
    grad: Tensor, inputs: Tensor, tokens: Tensor | None, d_w: Tensor, d_bias: Tensor | None, ends: Tensor
) -> None:
    sizes = block_sizes(d_w.dtype)
    experts, m, n = d_w.shape
    tiles = triton.cdiv(m, sizes["BM"]) * triton.cdiv(n, sizes["BN"])
    launch(weight_gradient, (tiles, experts), grad, inputs, tokens, d_w, d_bias, ends, M=m, N=n, **sizes)


def empty_gradients(
    d_y: Tensor, x: Tensor, tokens: Tensor, ends: Tensor, w_in: Tensor, w_out: Tensor, *_: object
) -> list[Tensor]:
    shapes = (d_y.shape, w_in.shape, w_out.shape, w_in.shape[:2], w_out.shape[:2])
    return [x.new_empty(shape) for shape in shapes]


@opaque(empty_gradients)
def fused_backward(
    d_y: Tensor,
    x: Tensor,
    tokens: Tensor,
    ends: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    dropout: Tensor | None,
    before: Tensor,
    after: Tensor,
    activation: str,
) -> list[Tensor]:
    """The gradients of each row's input, of w_in and w_out, and of those biases that exist."""
    d_rows, d_w_in, d_w_out, d_b_in, d_b_out = empty_gradients(d_y, x, tokens, ends, w_in, w_out)
    rows, hidden = after.shape
    d_model = x.shape[1]
    d_before = torch.empty_like(before)
    inputs: tuple[Tensor | None, ...] = (d_y, w_out, before, d_before)
    over_rows(hidden_backward, *inputs, ends=ends, rows=rows, k=d_model, n=hidden, ACTIVATION=activation)
    if dropout is not None:
        d_before.unflatten(1, (-1, hidden)).mul_(dropout[:, None])
    inputs = (d_before, w_in, None, d_rows)
    over_rows(row_product, *inputs, ends=ends, rows=rows, k=before.shape[1], n=d_model, TRANSPOSED=False)
    launch_weight_gradient(d_before, x, tokens, d_w_in, None if b_in is None else d_b_in, ends)
    launch_weight_gradient(d_y, after, None, d_w_out, None if b_out is None else d_b_out, ends)
    return [d_rows, d_w_in, d_w_out, d_b_in, d_b_out]


class FusedNetworks(torch.autograd.Function):
    """[tokens, d_model] -> [rows, d_model]. `tensors` are the tensor arguments of `fused_forward`."""

    @staticmethod
    def forward(ctx: Context, activation: str, rows: Tensor, filled: Tensor | None, *tensors: Any) -> Tensor:
        y, before, after = fused_forward(*tensors, activation)  # type: ignore[call-arg]
        ctx.save_for_backward(rows, filled, *tensors, before, after)
        ctx.settings = activation
        return y

    @staticmethod
    @first_order
    def backward(ctx: Context, d_y: Tensor) -> tuple[Tensor | None, ...]:
        rows, filled, *kept = ctx.saved_tensors
        d_rows, *d_networks = fused_backward(d_y.contiguous(), *kept, ctx.settings)  # type: ignore[call-arg]
        d_x = sum_rows(d_rows, rows, filled)
        grads = (None, None, None, d_x, None, None, *d_networks, None)
        return tuple(
            grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad, strict=True)
        )


def fused_experts(
    x: Tensor, experts: Tensor, weights: Tensor, networks: FeedForwardWeights, empty: Tensor | None = None
) -> Tensor:
    assignments, tokens, rows, ends, filled, _ = sort_by_expert(experts, len(networks.w_in), empty)
    networks = networks.map_tensors(lambda tensor: tensor.contiguous())
    parameters = (networks.w_in, networks.w_out, networks.b_in, networks.b_out)
    dropout = None
    if networks.hidden_dropout:
        dropout = F.dropout(x.new_ones(len(tokens), networks.w_out.shape[2]), networks.hidden_dropout)
    y = FusedNetworks.apply(
        networks.activation, rows, filled, x.contiguous(), tokens, ends, *parameters, dropout
    )
    y = F.dropout(y, networks.output_dropout)
    return Combine.apply(y, weights, assignments, tokens, rows)
