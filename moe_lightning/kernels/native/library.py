"""Loads the compiled kernels, calls them, and says when they apply."""

import ctypes
import os
import platform
import sys
from typing import Any

import torch
from torch import Tensor, nn

from moe_lightning.devices.processors import bfloat16_unit, is_amd
from moe_lightning.kernels.native.declarations import SIGNATURES, addresses
from moe_lightning.kernels.native.files import library_path

MIN_WORK_PER_THREAD = 2**15  # multiplications. Fewer would take less time than waking the thread


def load(instructions: str) -> ctypes.CDLL | None:
    """The kernels for "avx2" or "avx512", if they were built and torch has OpenMP threads to run them on."""
    path = library_path(instructions)
    if not path.exists():
        return None
    runtime = ctypes.CDLL(torch._C.__file__)
    if not hasattr(runtime, "GOMP_parallel"):
        return None
    loaded = ctypes.CDLL(str(path))
    for name, signature in SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes = list(signature.parameters.values())
        function.restype = signature.returns
    loaded.use_team(runtime.GOMP_parallel)
    return loaded


INSTRUCTIONS = torch.backends.cpu.get_cpu_capability().lower()
SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64" and INSTRUCTIONS in ("avx2", "avx512")
ENABLED = os.environ.get("MOE_LIGHTNING_NATIVE") != "0"
LIBRARY = load(INSTRUCTIONS) if SUPPORTED and ENABLED else None


def call(name: str, *arguments: object) -> Any:
    """Call one of `SIGNATURES`, with tensors in the place of pointers."""
    return getattr(LIBRARY, name)(*addresses(arguments))


def kernels_name() -> str:
    return "torch" if LIBRARY is None else INSTRUCTIONS


def describe_kernels() -> str:
    if LIBRARY is not None:
        return f"{INSTRUCTIONS} kernels"
    if SUPPORTED and ENABLED and not library_path(INSTRUCTIONS).exists():
        return (
            "torch's kernels "
            "(our faster ones are not built: install the package again, with pip's -v to see why)"
        )
    return "torch's kernels"


def serves(device: torch.device, precision: str) -> bool:
    """Whether a run in this Lightning precision has the float32 weights on a CPU that the kernels need."""
    return device.type == "cpu" and precision in ("32-true", "bf16-mixed")


def applies(*tensors: Tensor) -> bool:
    """Whether the kernels may compute on these tensors.

    They read memory directly, so they must not run where a compiler or a FLOP counter expects to see them.
    """
    if LIBRARY is None or torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter):
            return False
        if not tensor.is_cpu or tensor.dtype is not torch.float32 or not tensor.numel():
            return False
    return not torch._C._len_torch_dispatch_stack()


def outruns_torch() -> bool:
    """Whether our float32 product beats torch's on large matrices too. On AMD, MKL leaves AVX-512 unused."""
    return INSTRUCTIONS == "avx512" and is_amd()


def multiplies_in(dtype: torch.dtype) -> bool:
    """Whether the kernels compute products in `dtype` on this processor.

    For bfloat16, `rounded.h` needs AVX512-BF16. Where there is AMX too, torch uses that and is faster.
    """
    if dtype is torch.bfloat16:
        return INSTRUCTIONS == "avx512" and bfloat16_unit() == "avx512"
    return dtype is torch.float32


def stays_in_float32(dtype: torch.dtype) -> bool:
    """Whether small experts ignore autocast to `dtype`, because torch's product would be slower.

    For AMX, torch compiles a product for each number of rows that it meets, and routing keeps changing those.
    """
    return dtype is torch.bfloat16 and bfloat16_unit() == "amx"


def threads_for(multiplications: int) -> int:
    """As many of torch's threads as this much work can keep busy."""
    return max(1, min(torch.get_num_threads(), multiplications // MIN_WORK_PER_THREAD))
