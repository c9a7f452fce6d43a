"""Finds the device to time on, and describes it and the libraries."""

from importlib import metadata

import torch

from moe_lightning.bench.cases import Case
from moe_lightning.bench.results import Setup
from moe_lightning.devices.cards import resolve_device
from moe_lightning.devices.rates import matmul_rate
from moe_lightning.errors import UserError
from moe_lightning.kernels.native.library import describe_kernels, serves
from moe_lightning.launch.provenance import cpu_name


def choose_device(accelerator: str) -> torch.device:
    """The device for a value of `trainer.accelerator`."""
    accelerator = resolve_device(accelerator)
    if accelerator == "cpu":
        return torch.device("cpu")
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or accelerator not in ("gpu", present.type):
        raise UserError(f"there is no device for trainer.accelerator={accelerator} here. Use auto or cpu")
    return present


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return cpu_name()
    return f"{cpu_name()} {device.type}"


def transformers_version() -> str | None:
    try:
        return metadata.version("transformers")
    except metadata.PackageNotFoundError:
        return None


def measure_setup(case: Case, keeps_freed_memory: bool) -> Setup:
    """Describe the machine, and measure its matrix products in each of the case's precisions."""
    rates = {
        each.precision: matmul_rate(each.device, each.product_dtype) for each in case.in_each_precision()
    }
    return Setup(
        device=device_name(case.device),
        threads=torch.get_num_threads(),
        torch=str(torch.__version__),
        transformers=transformers_version(),
        precision=case.precision,
        optimizer=case.optim.name,
        compile=case.compile,
        cpu_kernels=describe_kernels() if serves(case.device, case.precision) else None,
        keeps_freed_memory=keeps_freed_memory,
        matmul_flops_per_second=rates[case.precision],
        matmul_rates=rates,
    )
