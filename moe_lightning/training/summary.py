"""The figures of summary.json."""

import sys
from typing import Any

import torch
from lightning.pytorch import Trainer

from moe_lightning.kernels.backends import choose_backend
from moe_lightning.kernels.native.library import kernels_name
from moe_lightning.model.accounting import measure, skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.shards import local
from moe_lightning.training.clock import Clock
from moe_lightning.training.trainer import PRECISIONS

OVERFIT = 0.01  # of the loss: a smaller rise is within the noise of training at a high rate


def overfits(last_loss: float, best_loss: float) -> bool:
    return last_loss > best_loss * (1 + OVERFIT)


def describe_model(arch: Architecture) -> dict[str, Any]:
    size = measure(arch)
    return {
        "total_parameters": size.total_parameters,
        "active_parameters": size.active_parameters,
        "flops_per_token": size.flops_per_token,
        "vocab_size": arch.vocab_size,
    }


def expert_path(arch: Architecture, backend: str, device: torch.device, precision: str) -> str:
    layers = skeleton(arch).moe_layers()
    return (
        choose_backend(backend, device, PRECISIONS[precision], layers[0].experts.weights())
        if layers
        else "dense"
    )


def describe_run(module: Any, data: Any, trainer: Trainer, precision: str) -> dict[str, Any]:
    """What is known before the first step."""
    device = trainer.strategy.root_device
    return {
        **describe_model(module.arch),
        "backend": expert_path(module.arch, module.backend, device, precision),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "kernels": kernels_name() if (device.type, precision) == ("cpu", "32-true") else None,
        "processes": trainer.world_size,
        "precision": precision,
        "data_sha256": data.data_sha256,
        "corpus_tokens": data.train_tokens,
    }


def measure_memory(optimizer: torch.optim.Optimizer) -> dict[str, int | None]:
    """Of this process. The peak is the GPU's allocated memory, or on a CPU the resident set."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    moments = [value for state in optimizer.state.values() for value in state.values()]
    peak = None
    if torch.cuda.is_initialized():
        peak = torch.cuda.max_memory_allocated()
    elif sys.platform != "win32":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "parameter_bytes": sum(local(parameter).nbytes for parameter in parameters),
        "optimizer_bytes": sum(local(moment).nbytes for moment in moments),
        "peak_memory_bytes": peak,
    }


def summarize(
    facts: dict[str, Any],
    step: int,
    clock: Clock,
    validation: dict[str, Any],
    history: list[dict[str, Any]],
    optimizer: torch.optim.Optimizer | None = None,
) -> dict[str, Any]:
    tokens = step * clock.tokens_per_step
    return {
        "steps": step,
        "tokens": tokens,
        "train_seconds": clock.seconds,
        "tokens_per_second": tokens / clock.seconds,
        "val_loss": None,
        "val_bits_per_byte": None,
        **validation,
        **facts,
        **({} if optimizer is None else measure_memory(optimizer)),
        "history": history,
    }
