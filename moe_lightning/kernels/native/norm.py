"""RMSNorm on `norm.h`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_lightning.kernels.native.library import call, threads_for


def normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y, size, width = torch.empty_like(x), x.numel(), x.shape[-1]
    call("norm_forward", x, weight, y, size // width, width, eps, threads_for(size))
    return y


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return normed(x, weight, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        width, parts = x.shape[-1], threads_for(x.numel())
        d_x, d_weights = torch.empty_like(x), x.new_zeros(parts, width)
        call(
            "norm_backward",
            x,
            weight,
            grad.contiguous(),
            d_x,
            d_weights,
            x.numel() // width,
            width,
            ctx.eps,
            parts,
        )
        return d_x, d_weights.sum(0), None


def native_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (Norm.apply if torch.is_grad_enabled() else normed)(x.contiguous(), weight.contiguous(), eps)
