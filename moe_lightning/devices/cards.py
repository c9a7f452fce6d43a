"""Which device to use, and what a card can do."""

import os
import re
import warnings

import torch

from moe_lightning.devices.processors import bfloat16_unit
from moe_lightning.errors import UserError, warn

AMPERE = 8  # the first NVIDIA cards with bfloat16, and the first whose tensor cores Triton uses


def is_before_ampere(device: torch.device) -> bool:
    """Whether it is a card such as a T4 or a V100. Those emulate bfloat16, which is slower than float32."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < AMPERE


def computes_fast(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `device` has instructions for products in this 16-bit `dtype`."""
    if device.type != "cpu":
        return dtype != torch.bfloat16 or not is_before_ampere(device)
    if dtype == torch.bfloat16:
        return bfloat16_unit() is not None
    return bool(torch.cpu.get_capabilities().get("amx_fp16"))


def check_precision(precision: str, device: torch.device, can_scale_loss: bool = True) -> None:
    if precision.startswith("bf16") and is_before_ampere(device):
        instead = "16-mixed" if can_scale_loss else "32-true"
        raise UserError(f"this GPU has no bfloat16 for trainer.precision={precision}. Use {instead}")
    if precision == "64-true" and device.type == "mps":
        raise UserError("Apple's GPU has no float64 for trainer.precision=64-true. Use the CPU")


def older_build_command() -> str:
    """Installs a torch that runs on any CUDA 12 driver, and on cards from the GTX 900 to the H100."""
    version = torch.__version__.partition("+")[0]
    return f"pip install torch=={version}+cu126 --index-url https://download.pytorch.org/whl/cu126"


def missing_kernels() -> str | None:
    """If torch was built without kernels for the first card, the cause and the cure."""
    card = torch.cuda.get_device_capability(0)
    built_for = []
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list())):
        capability = (int(major), int(minor))
        # Binary code (sm) runs within its major version, and PTX (compute) on any later card.
        if capability <= card and (kind == "compute" or capability[0] == card[0]):
            return None
        built_for.append(capability)
    if not built_for:
        return None
    is_old = card < min(built_for)
    cure = f"Run: {older_build_command()}" if is_old else "Install a build of torch for a newer CUDA"
    return f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(0)}. {cure}"


def gpu_fault() -> str | None:
    """If there is a CUDA card that torch cannot use, the cause and the cure. After this the CPU is usable."""
    if not torch.cuda.device_count():  # this asks the driver, and starts nothing
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # torch says the same in a dozen lines
            torch.cuda.init()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        # Lightning sets this so that is_available() asks only the driver. If the driver reports a card,
        # Lightning then starts CUDA, even for a run on the CPU.
        os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
        cause = re.split(r"\.\s|\n", str(error))[0].rstrip(".")
        is_old = "too old" in cause or "insufficient" in cause
        cure = (
            f"Update the driver, or run: {older_build_command()}"
            if is_old
            else "Check the driver with nvidia-smi"
        )
        return f"torch {torch.__version__} cannot start the GPU: {cause}. {cure}"
    return missing_kernels()


def resolve_device(name: str) -> str:
    """`auto` is a CUDA card that works, or else the CPU. `backends.advice` says why not Apple's GPU."""
    if name.partition(":")[0] not in ("auto", "gpu", "cuda"):
        return name
    fault = gpu_fault()
    if name != "auto":
        if fault:
            raise UserError(fault)
        return name
    if fault:
        warn(f"the CPU is used, since {fault}")
        return "cpu"
    return "cuda" if torch.cuda.is_available() else "cpu"


def usable_device(name: str) -> torch.device:
    name = resolve_device(name)
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"torch cannot use the device {name!r} here. Try cpu") from error
