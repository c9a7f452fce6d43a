"""The figures of summary.json."""

import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from lightning.pytorch import Trainer

from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.packing import RecordCounts
from moe_lightning.kernels.backends import choose_backend
from moe_lightning.kernels.native.library import kernels_name, serves
from moe_lightning.kernels.usage import bypassed_fast_paths, expert_backend_used
from moe_lightning.model.accounting import measure, measure_model, skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.checkpoint.format import Progress
from moe_lightning.runs.record import RunRecord
from moe_lightning.shards import local
from moe_lightning.training.lightning.stopping import stop_reason
from moe_lightning.training.module import LanguageModelModule
from moe_lightning.training.monitor.speed import speed_figures
from moe_lightning.training.optim.state import parameters_of

PRODUCT_DTYPES = {
    "32-true": torch.float32,
    "64-true": torch.float64,
    "16-mixed": torch.float16,
    "bf16-mixed": torch.bfloat16,
    "bf16-true": torch.bfloat16,
}


def describe_model(model: CausalLM | Architecture, validation: Mapping[str, Any] = {}) -> dict[str, Any]:
    """With a `validation`, the sizes follow the number of experts that its tokens took."""
    visited = validation.get("experts_per_token_by_layer", validation.get("experts_per_token"))
    arch = model if isinstance(model, Architecture) else model.arch
    size = measure(model, visited) if isinstance(model, Architecture) else measure_model(model, visited)
    return {
        "total_parameters": size.total_parameters,
        "active_parameters": size.active_parameters,
        "flops_per_token": size.flops_per_token,
        "uncounted": list(size.uncounted),
        "vocab_size": arch.vocab_size,
    }


def describe_records(data: object) -> dict[str, int | None]:
    """The chats or prompted records that are too long for the context. Plain text has None."""
    counts = data.record_counts() if isinstance(data, CorpusDataModule) else RecordCounts()
    figures = {"records": counts.records, "records_cut": counts.cut, "records_left_out": counts.left_out}
    return {name: count if counts.records else None for name, count in figures.items()}


@dataclass(frozen=True)
class Conditions:
    """Where and how an attempt runs, under the names of summary.json."""

    backend: str
    device: str
    kernels: str | None
    processes: int
    precision: str
    corpus_tokens: int | None
    validated_on: str | None
    val_left_out: float | None  # the share of that text which is trained on too, and so is not scored
    records: int | None
    records_cut: int | None
    records_left_out: int | None
    unknown_characters: int  # in the validation text of a character model, which are not scored

    @classmethod
    def before_training(
        cls, module: LanguageModelModule, data: object, trainer: Trainer, precision: str
    ) -> "Conditions":
        device = trainer.strategy.root_device
        asked = module.run_state.config.backend
        layers = skeleton(module.arch).moe_layers()
        backend = "dense"
        if layers:
            backend = choose_backend(asked, device, PRODUCT_DTYPES[precision], layers[0].experts.weights())
        may_use_kernels = serves(device, precision) and asked != "reference"
        return cls(
            backend=backend,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            kernels=kernels_name() if may_use_kernels else None,
            processes=trainer.world_size,
            precision=precision,
            corpus_tokens=getattr(data, "train_tokens", None),
            validated_on=getattr(data, "validated_on", None),
            val_left_out=getattr(data, "val_left_out", None),
            **describe_records(data),
            unknown_characters=getattr(data, "unknown_characters", 0),
        )


def summarize(
    record: RunRecord, step: int, progress: Progress, conditions: Conditions, model: CausalLM | None = None
) -> dict[str, Any]:
    """The figures that a checkpoint holds too. A subclass may have made `model` other than its arch."""
    arch = record.config.arch
    return {
        "steps": step,
        "stopped": progress.stopped,
        "causality_unchecked": progress.causality_unchecked,
        "tokens": progress.tokens,
        "train_seconds": progress.train_seconds,
        "tokens_per_second": progress.tokens / progress.train_seconds if progress.tokens else 0.0,
        "val_loss_before": progress.val_loss_before,
        "val_loss": None,
        "val_bits_per_byte": None,
        **progress.validation,
        **describe_model(arch if model is None else model, progress.validation),
        **asdict(conditions),
        "data_sha256": record.training.data_sha256,
        "val_sha256": record.scoring.val_sha256,
        "history": progress.history,
    }


def summarize_training(module: LanguageModelModule, conditions: Conditions) -> dict[str, Any]:
    """All figures, once training has ended. The back end and the fast paths are those that really ran."""
    trainer = module.trainer
    run = module.run_state
    record = run.record or run.planned  # Lightning skips training altogether if it has no time for it
    assert record is not None
    conditions = replace(conditions, backend=expert_backend_used(module.model) or "dense")
    progress = run.progress(data_cursor={}, stopped=stop_reason(trainer))
    figures = summarize(record, trainer.global_step, progress, conditions, module.model)
    return {
        **figures,
        **speed_figures(trainer, module.model, run.clock, conditions.backend, figures["flops_per_token"]),
        "bypassed_fast_paths": bypassed_fast_paths(module.model, *trainer.optimizers),
        **_memory(trainer.optimizers[0], trainer.strategy.root_device),
    }


def _memory(optimizer: torch.optim.Optimizer, device: torch.device) -> dict[str, int | None]:
    """What this process holds."""
    states = [value for state in optimizer.state.values() for value in state.values()]
    return {
        "parameter_bytes": sum(local(parameter).nbytes for parameter in parameters_of(optimizer)),
        "optimizer_bytes": sum(local(value).nbytes for value in states if torch.is_tensor(value)),
        "peak_memory_bytes": _peak_memory_bytes(device),
    }


def _peak_memory_bytes(device: torch.device) -> int | None:
    """The GPU's allocated memory, or on a CPU the resident set."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
