"""The activation between a feed-forward network's two products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_lightning.kernels.precision import trains_on_cpu


def activate(h: Tensor, activation: str) -> Tensor:
    if activation == "swiglu":
        gate, up = h.chunk(2, dim=-1)
        return F.silu(gate) * up
    return getattr(F, activation)(h)


class SwiGLU(torch.autograd.Function):
    """Leaves its two slopes in place of its input, so that the way back needs no second exponential."""

    @staticmethod
    def forward(ctx: Any, h: Tensor) -> Tensor:
        gate, up = h.detach().chunk(2, dim=-1)
        sigmoid = gate.sigmoid()
        out = gate.mul_(sigmoid) * up  # silu(gate) is the slope in `up`
        torch.lerp(out, up, sigmoid, out=up)  # up * silu'(gate) is the slope in `gate`
        ctx.save_for_backward(up, gate)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        d_h = grad.new_empty(*grad.shape[:-1], 2 * grad.shape[-1])
        for slope, half in zip(ctx.saved_tensors, d_h.chunk(2, dim=-1), strict=True):
            torch.mul(grad, slope, out=half)
        return d_h


def activate_in_place(h: Tensor, activation: str) -> Tensor:
    """`activate`, for an `h` that nothing else reads: it may be overwritten."""
    return SwiGLU.apply(h) if activation == "swiglu" and trains_on_cpu(h) else activate(h, activation)
