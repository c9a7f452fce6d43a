"""Rotary positions (Su et al. 2021). Channel i is paired with channel i + d_rotary / 2."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_lightning.kernels.native.library import applies


class Rotation(NamedTuple):
    cos: Tensor  # [..., time, 1, d_rotary / 2]
    sin: Tensor
    matrix: Tensor | None = None  # for a single position: one product then does the work of six calls


def rotation_at(positions: Tensor, d_rotary: int, theta: float, dtype: torch.dtype) -> Rotation:
    """Angles are at least float32: bfloat16 cannot tell position 256 from 257."""
    exact = torch.promote_types(dtype, torch.float32)
    frequencies = 1.0 / theta ** (
        torch.arange(0, d_rotary, 2, device=positions.device, dtype=exact) / d_rotary
    )
    angles = positions[..., None, None] * frequencies
    rotation = Rotation(angles.cos(), angles.sin())
    if positions.numel() == 1 and positions.is_cpu and not applies(angles):
        identity = torch.eye(d_rotary, dtype=exact, device=positions.device)
        return rotation._replace(
            matrix=rotate(identity.view(*angles.shape[:-2], *identity.shape), rotation).view_as(identity)
        )
    return rotation


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """`x` is [batch, time, heads, d_head]."""
    cos, sin, matrix = rotation
    if matrix is not None and (x.shape[-1], x.dtype) == (matrix.shape[0], matrix.dtype):
        return x @ matrix
    half = cos.shape[-1]
    a, b, rest = x.split_with_sizes([half, half, x.shape[-1] - 2 * half], dim=-1)
    turned = torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin)
    return torch.cat([*turned, rest], dim=-1).to(x.dtype)
