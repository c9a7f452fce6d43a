"""The norms before each branch, on queries and keys, and before the head."""

import torch
from torch import Tensor, nn

from moe_lightning.kernels.norm import rms_norm
from moe_lightning.model.architecture import Architecture


class RMSNorm(nn.Module):
    """Zhang and Sennrich 2019."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def build_norm(arch: Architecture, eps: float) -> nn.Module:
    return RMSNorm(arch.d_model, eps) if arch.norm == "rmsnorm" else nn.LayerNorm(arch.d_model, eps)
