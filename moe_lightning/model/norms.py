"""The norms before each branch, on queries and keys, and before the head."""

import torch
from torch import Tensor, nn

from moe_lightning.kernels.fast_path import BackendModule, fast_path
from moe_lightning.kernels.paths import fast_norm
from moe_lightning.model.architecture import Architecture


class RMSNorm(BackendModule):
    """Root mean square normalisation (Zhang and Sennrich 2019)."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    @fast_path(fast_norm)
    def forward(self, x: Tensor) -> Tensor:
        exact = x.to(torch.promote_types(x.dtype, torch.float32))
        inverse_rms = (exact.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (exact * inverse_rms * self.weight).to(x.dtype)


def build_norm(arch: Architecture, eps: float) -> nn.Module:
    return RMSNorm(arch.d_model, eps) if arch.norm == "rmsnorm" else nn.LayerNorm(arch.d_model, eps)
