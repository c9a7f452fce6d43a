"""RMSNorm, computed by `norm.h`."""

import torch
from torch import Tensor

from moe_lightning.kernels.autograd import Context, first_order
from moe_lightning.kernels.native.library import call, threads_for
from moe_lightning.kernels.native.saving import save, saved


def norm_forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    width = x.shape[-1]
    size = x.numel()
    y = torch.empty_like(x)
    call("norm_forward", x, weight, y, size // width, width, eps, threads_for(size))
    return y


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        save(ctx, x, weight)
        ctx.settings = eps
        return norm_forward(x, weight, eps)

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = saved(ctx)
        eps = ctx.settings
        width = x.shape[-1]
        rows = x.numel() // width
        parts = threads_for(x.numel())
        d_x = torch.empty_like(x)
        d_weights = x.new_zeros(parts, width)  # each part sums its own rows
        call("norm_backward", x, weight, grad.contiguous(), d_x, d_weights, rows, width, eps, parts)
        return d_x, d_weights.sum(0), None


def native_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if torch.is_grad_enabled():
        return Norm.apply(x.contiguous(), weight.contiguous(), eps)
    return norm_forward(x.contiguous(), weight.contiguous(), eps)
