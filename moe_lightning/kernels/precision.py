"""Which dtype a kernel computes in, and when a hand-tuned CPU kernel applies."""

import torch
from torch import Tensor


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `F.linear` would multiply `x` here. Autocast does not reach our own kernels."""
    device = x.device.type
    if (
        x.dtype != torch.float64
        and torch.amp.is_autocast_available(device)
        and torch.is_autocast_enabled(device)
    ):
        return torch.get_autocast_dtype(device)
    return x.dtype
