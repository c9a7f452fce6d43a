"""What the CPU can do."""

import functools
from typing import Literal

import torch

# With our kernels, bf16-mixed is faster from this width on. With torch's, the casts cost more than the
# products save below this width, and it is clearly faster from twice this width.
BFLOAT16_WIDTH = 256


@functools.cache
def bfloat16_unit() -> Literal["amx", "avx512", "arm"] | None:
    """The best instructions that it has for products in bfloat16. Without any, torch emulates them."""
    capabilities = torch.cpu.get_capabilities()
    if capabilities.get("amx_bf16"):
        return "amx"
    if capabilities.get("avx512_bf16"):
        return "avx512"
    if capabilities.get("bf16"):
        return "arm"
    return None


@functools.cache
def is_amd() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # no other maker has these instructions


def precision_advice(precision: str, width: int, own_kernels: bool = False) -> str | None:
    """A sentence of advice, if a model of this width would train faster here in another precision.

    `own_kernels` says that our compiled kernels multiply in bfloat16 here.
    """
    unit = bfloat16_unit()
    if precision.startswith("bf16") and unit is None:
        return (
            "this processor only emulates bfloat16, so --trainer.precision=32-true is several times as fast"
        )
    if precision == "bf16-mixed" and width < BFLOAT16_WIDTH and not own_kernels:
        return "at this width --trainer.precision=32-true is likely to be as fast or faster. bench times both"
    faster_from = BFLOAT16_WIDTH if own_kernels else 2 * BFLOAT16_WIDTH
    if precision == "32-true" and unit is not None and width >= faster_from:
        return (
            "on this processor --trainer.precision=bf16-mixed is likely to be much faster. bench times both"
        )
    return None
