"""Rotary positions (Su et al. 2021). Channel i is paired with channel i + d_rotary / 2."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    cos: Tensor  # [..., time, 1, d_rotary / 2]
    sin: Tensor


def rotation_at(positions: Tensor, d_rotary: int, theta: float, dtype: torch.dtype) -> Rotation:
    """The angles are at least float32, because bfloat16 cannot tell position 256 from 257."""
    exact = torch.promote_types(dtype, torch.float32)
    exponents = torch.arange(0, d_rotary, 2, device=positions.device, dtype=exact) / d_rotary
    frequencies = 1.0 / theta**exponents
    angles = positions[..., None, None] * frequencies
    return Rotation(angles.cos(), angles.sin())


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Each pair (a, b) of `x` [batch, time, heads, d_head] becomes (a cos - b sin, b cos + a sin)."""
    cos, sin = rotation
    half = cos.shape[-1]
    a, b, rest = x.split_with_sizes([half, half, x.shape[-1] - 2 * half], dim=-1)
    turned_a = torch.addcmul(a * cos, b, sin, value=-1)
    turned_b = torch.addcmul(b * cos, a, sin)
    return torch.cat([turned_a, turned_b, rest], dim=-1).to(x.dtype)
