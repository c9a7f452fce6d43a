"""Which device to use, and what a card can do."""

import os
import re
import shutil
import subprocess
import warnings
from collections.abc import Sequence

import torch

from moe_lightning.devices.out_of_memory import BUSY_CARD, is_busy
from moe_lightning.devices.processors import bfloat16_unit
from moe_lightning.errors import UserError, warn

VOLTA = 7  # the first NVIDIA cards with tensor cores, which multiply in float16
AMPERE = 8  # the first NVIDIA cards with bfloat16, and the first whose tensor cores Triton uses
# A scheduler or a user who sets one of these has given this process a card.
CARD_VARIABLES = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES")
ON_THE_CPU = "To use the CPU, set --trainer.accelerator=cpu, or for a verb that loads a run --device=cpu"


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


def fastest_precision(cards: Sequence[int], can_scale_loss: bool = True) -> str:
    """Of the precisions that keep weights and optimiser in float32, the fastest that all these cards have."""
    oldest = min((torch.cuda.get_device_capability(card)[0] for card in cards), default=0)
    if oldest >= AMPERE:
        return "bf16-mixed"
    if oldest >= VOLTA and can_scale_loss:
        return "16-mixed"
    return "32-true"


def check_precision(precision: str, device: torch.device, can_scale_loss: bool = True) -> None:
    if precision.startswith("bf16") and is_before_ampere(device):
        instead = "16-mixed" if can_scale_loss else "32-true"
        raise UserError(f"this GPU has no bfloat16 for trainer.precision={precision}. Use {instead}")
    if precision == "64-true" and device.type == "mps":
        raise UserError("Apple's GPU has no float64 for trainer.precision=64-true. Use the CPU")


def build_command(cuda: str) -> str:
    version = torch.__version__.partition("+")[0]
    return f"pip install torch=={version}+{cuda} --index-url https://download.pytorch.org/whl/{cuda}"


def older_build_command() -> str:
    """Installs a torch that runs on any CUDA 12 driver, and on cards from the GTX 900 to the H100."""
    return build_command("cu126")


def ask_driver(field: str) -> list[str]:
    """What nvidia-smi says of each card that this process may use. It needs no CUDA in torch."""
    program = shutil.which("nvidia-smi")
    if program is None or _hides_cards():
        return []
    command = [program, f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return answer.stdout.strip().splitlines()


def _hides_cards() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # the last is SLURM's


def is_exclusive() -> bool:
    """Whether a card here admits only one process at a time."""
    return any("exclusive" in mode.lower() for mode in ask_driver("compute_mode"))


def unseen_card() -> str | None:
    """If there is a card and torch has no CUDA, as PyPI's for Windows has none, the cause and the cure."""
    if torch.backends.cuda.is_built():
        return None
    names = ask_driver("name")
    if not names:
        return None
    return (
        f"torch {torch.__version__} is built without CUDA, so it cannot use the {names[0]}. "
        f"Run: {build_command('cu130')}"
    )


def card_variable() -> str | None:
    """The setting of the environment by which this process was given a card, if it was."""
    if _hides_cards():
        return None
    for name in CARD_VARIABLES:
        if os.environ.get(name):
            return f"{name}={os.environ[name]}"
    return None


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
        if is_busy(error):
            return BUSY_CARD
        cause = re.split(r"\.\s|\n", str(error))[0].rstrip(".")
        is_old = "too old" in cause or "insufficient" in cause
        cure = (
            f"Update the driver, or run: {older_build_command()}"
            if is_old
            else "Check the driver with nvidia-smi"
        )
        return f"torch {torch.__version__} cannot start the GPU: {cause}. {cure}"
    return missing_kernels()


def resolve_device(name: str, wants_several: bool = False) -> str:
    """`auto` is a CUDA card that works, or else the CPU. `backends.advice` says why not Apple's GPU.

    A process that was given a card never falls back to the CPU, since nobody may be there to read a warning.
    Nor does one that `wants_several` devices on a machine whose cards do not work.
    """
    kind = name.partition(":")[0]
    if kind not in ("auto", "gpu", "cuda"):
        return name
    fault = gpu_fault()
    if fault is None and torch.cuda.is_available():
        return "cuda" if kind == "auto" else name
    fault = fault or unseen_card()
    if kind == "gpu" and fault is None and torch.backends.mps.is_available():
        return name
    cause = fault or "torch finds no CUDA card. Check the driver with nvidia-smi"
    if kind != "auto" or (fault and wants_several):
        raise UserError(f"{cause}. {ON_THE_CPU}")
    variable = card_variable()
    if variable is not None:
        raise UserError(f"this job was given a GPU ({variable}), but {cause}. {ON_THE_CPU}")
    if fault:
        warn(f"the CPU is used, since {fault}")
    return "cpu"


def usable_device(name: str) -> torch.device:
    name = resolve_device(name)
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        if is_busy(error):
            raise UserError(BUSY_CARD) from error
        raise UserError(f"torch cannot use the device {name!r} here. Try cpu") from error
