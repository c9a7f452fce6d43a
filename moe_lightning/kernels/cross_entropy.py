"""The head and the loss as one operation, so that a large vocabulary's logits never exist all at once."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_lightning.kernels.autograd import Context, first_order
from moe_lightning.kernels.native import head as native_head
from moe_lightning.kernels.native import linear as native
from moe_lightning.kernels.opaque import opaque
from moe_lightning.kernels.precision import at_least_float32, product_dtype

IGNORED = -100
CPU_CHUNK_LOGITS = 2**23
GPU_CHUNK_LOGITS = 2**26
MIN_CHUNK_TOKENS = 128  # each chunk reads the whole head, which is too costly for fewer tokens


def chunk_tokens(weight: Tensor) -> int:
    chunk_logits = CPU_CHUNK_LOGITS if weight.is_cpu else GPU_CHUNK_LOGITS
    return max(MIN_CHUNK_TOKENS, chunk_logits // len(weight))


def empty_results(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scales: Tensor | None,
    dtype: torch.dtype,
) -> list[Tensor]:
    shapes = [targets.shape]
    if scales is not None:
        shapes += [hidden.shape, weight.shape, weight.shape[:1]]
    return [hidden.new_zeros(shape, dtype=at_least_float32(dtype)) for shape in shapes]


def torch_matmul(a: Tensor, b: Tensor, dtype: torch.dtype, add_to: Tensor | None = None) -> Tensor:
    a = a.to(dtype)
    b = b.to(dtype)
    if add_to is None:
        return a @ b
    if add_to.dtype == dtype:
        return add_to.addmm_(a, b)
    return add_to.add_(a @ b)


@opaque(empty_results)
def chunked_losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scales: Tensor | None,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Each token's loss, with products in `dtype`.

    With `scales`, the gradients of `scales @ losses` with respect to `hidden`, `weight` and `bias` follow.
    """
    if native_head.supports(hidden, weight, bias, targets, dtype):
        return native_head.native_losses(hidden, weight, bias, targets, scales)
    losses, *grads = empty_results(hidden, weight, bias, targets, scales, dtype)
    size = chunk_tokens(weight)
    if native.supports(hidden[:size], weight, dtype):
        # The kernel rounds as it reads, and sums in float32, so the head needs no copy.
        matmul = native.matmul
        stored = torch.float32
    else:
        matmul = torch_matmul
        stored = dtype
    weight = weight.to(stored)
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        x = hidden[chunk]
        chunk_targets = targets[chunk]
        logits = matmul(x, weight.T, dtype).to(losses.dtype)
        if bias is not None:
            logits.add_(bias)
        log_probs = torch.log_softmax(logits, -1, out=logits)
        losses[chunk] = F.nll_loss(log_probs, chunk_targets, reduction="none")
        if scales is None:
            continue
        d_hidden, d_weight, d_bias = grads
        # The logits' gradient is softmax - one_hot. The scales multiply the narrow side of each product.
        scale = scales[chunk].masked_fill(chunk_targets == IGNORED, 0.0)[:, None]
        target_columns = chunk_targets.clamp(min=0)[:, None]
        d_logits = log_probs.exp_().scatter_add_(1, target_columns, -torch.ones_like(scale))
        if bias is not None:
            d_bias += (d_logits * scale).sum(0)
        d_logits = d_logits.to(stored)
        d_hidden[chunk] = matmul(d_logits, weight, dtype) * scale
        matmul(d_logits.T, x * scale, dtype, d_weight)
        del logits, log_probs, d_logits  # so that the next chunk can reuse their memory
    return [losses, *grads]


class SummedLoss(torch.autograd.Function):
    """The sum of the losses. All tokens weigh the same, so the forward pass computes the gradients too."""

    @staticmethod
    def forward(
        ctx: Context, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, dtype: torch.dtype
    ) -> Tensor:
        ones = torch.ones_like(targets, dtype=at_least_float32(dtype))
        losses, d_hidden, d_weight, d_bias = chunked_losses(hidden, weight, bias, targets, ones, dtype)
        ctx.save_for_backward(d_hidden, d_weight, None if bias is None else d_bias)
        return losses.sum()

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight, d_bias = ctx.saved_tensors
        if d_bias is not None:
            d_bias = d_bias * grad
        return d_hidden * grad, d_weight * grad, d_bias, None, None


class TokenLosses(torch.autograd.Function):
    """Each token's loss. Only the backward pass knows their weights, so it computes the logits again."""

    @staticmethod
    def forward(
        ctx: Context, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.settings = dtype
        return chunked_losses(hidden, weight, bias, targets, None, dtype)[0]

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        _, d_hidden, d_weight, d_bias = chunked_losses(hidden, weight, bias, targets, grad, ctx.settings)
        return d_hidden, d_weight, None if bias is None else d_bias, None, None


def chunked_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, reduction: Literal["mean", "none"]
) -> Tensor:
    """Cross-entropy, in at least float32, of `hidden @ weight.T + bias`. Targets of -100 are ignored."""
    flat_targets = targets.flatten()
    arguments = (hidden.flatten(0, -2), weight, bias, flat_targets, product_dtype(hidden))
    if reduction == "none":
        return TokenLosses.apply(*arguments).view_as(targets)
    total = SummedLoss.apply(*arguments) if torch.is_grad_enabled() else TokenLosses.apply(*arguments).sum()
    return total / (flat_targets != IGNORED).sum()
