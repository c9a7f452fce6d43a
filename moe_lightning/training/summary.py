"""The figures of summary.json."""

import hashlib
import sys
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer

from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.kernels.backends import choose_backend
from moe_lightning.kernels.native.library import kernels_name, serves
from moe_lightning.model.accounting import measure, skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.shards import local
from moe_lightning.training.callbacks.checkpoints import stop_reason
from moe_lightning.training.checkpoint_contents import tokens_trained
from moe_lightning.training.lightning.trainer import PRECISIONS, precision_name
from moe_lightning.training.module import LanguageModelModule

OVERFIT = 0.01  # of the loss: a smaller rise is within the noise of training at a high rate


def overfits(last_loss: float, best_loss: float) -> bool:
    return last_loss > best_loss * (1 + OVERFIT)


def describe_model(arch: Architecture, experts_per_token: float | None = None) -> dict[str, Any]:
    size = measure(arch, experts_per_token)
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


def validation_digest(data: LightningDataModule) -> str | None:
    """Of the validation set's targets. Losses compare only where it is the same."""
    if not isinstance(data, CorpusDataModule):
        return None
    windows, hashed = data.validation_windows(), hashlib.sha256()
    for index in range(len(windows)):
        hashed.update(windows.marked(index)[1][1:].astype("<i8").tobytes())
    return hashed.hexdigest()


def describe_run(
    module: LanguageModelModule, data: LightningDataModule, trainer: Trainer, settings: dict[str, Any]
) -> dict[str, Any]:
    """What is known before the first step. `settings` are those under `trainer`."""
    device, precision = trainer.strategy.root_device, precision_name(settings)
    may_use_kernels = serves(device, precision) and module.backend != "reference"
    return {
        **describe_model(module.arch),
        "backend": expert_path(module.arch, module.backend, device, precision),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "kernels": kernels_name() if may_use_kernels else None,
        "processes": trainer.world_size,
        "precision": precision,
        "data_sha256": getattr(data, "data_sha256", None),
        "val_sha256": validation_digest(data),
        "corpus_tokens": getattr(data, "train_tokens", None),
    }


def measure_memory(optimizer: torch.optim.Optimizer) -> dict[str, int | None]:
    """Of this process. The peak is the GPU's allocated memory, or on a CPU the resident set."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    moments = [
        value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)
    ]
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


def summarize(facts: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
    module = trainer.lightning_module
    assert isinstance(module, LanguageModelModule)
    training = {
        "train_seconds": module.clock.seconds,
        "validation": module.validation,
        "history": module.history,
        "causality_unchecked": module.is_unchecked,
    }
    training["stopped"] = stop_reason(trainer)
    facts = facts | {"backend": module.fallback or facts["backend"]}
    summary = _summary(facts, module.arch, trainer.global_step, module.clock.tokens, training)
    return summary | measure_memory(trainer.optimizers[0])


def summarize_checkpoint(facts: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    assert checkpoint.training is not None
    return _summary(facts, checkpoint.arch, checkpoint.step, tokens_trained(checkpoint), checkpoint.training)


def _summary(
    facts: dict[str, Any], arch: Architecture, step: int, tokens: int, training: dict[str, Any]
) -> dict[str, Any]:
    mean = training["validation"].get("experts_per_token")
    if arch.moe is not None and mean not in (None, arch.moe.expected_experts):
        facts = facts | describe_model(arch, mean)
    return {
        "steps": step,
        "stopped": training.get("stopped"),
        "causality_unchecked": training.get("causality_unchecked", False),
        "tokens": tokens,
        "train_seconds": training["train_seconds"],
        "tokens_per_second": tokens / training["train_seconds"] if tokens else 0.0,
        "val_loss": None,
        "val_bits_per_byte": None,
        **training["validation"],
        **facts,
        "history": training["history"],
    }
