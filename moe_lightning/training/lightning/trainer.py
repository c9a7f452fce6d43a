"""From the `trainer` settings to the arguments of a Trainer that counts in optimiser steps."""

import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, callbacks
from lightning.pytorch.plugins import MixedPrecision

from moe_lightning.devices.cards import resolve_device
from moe_lightning.errors import SetupWarning, require
from moe_lightning.model.architecture import Architecture
from moe_lightning.training.callbacks.checkpoints import SafeCheckpoints
from moe_lightning.training.callbacks.dashboard import Dashboard
from moe_lightning.training.callbacks.diagnosis import Diagnosis
from moe_lightning.training.callbacks.probe import Probe
from moe_lightning.training.lightning.strategies import SHARDED, DataParallel, Sharded, expert_group_size
from moe_lightning.training.lightning.support import Refusals, check_support, refuse_callbacks

TRAINER_DEFAULTS = {
    "max_steps": 1000,
    "val_check_interval": 0.25,
    "check_val_every_n_epoch": None,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "inference_mode": False,  # FSDP cannot train on weights that it gathered in inference mode
    "use_distributed_sampler": False,
    "enable_model_summary": False,
}
IN_STEPS = "a run is counted in steps. Set trainer.max_steps"
# Settings that are refused unless they are off, and what to use in their place.
REFUSED = {
    "max_epochs": IN_STEPS,
    "min_epochs": "a run is counted in steps. Set trainer.min_steps",
    "limit_train_batches": IN_STEPS,
    "check_val_every_n_epoch": "a run is counted in steps. Set trainer.val_check_interval",
    "reload_dataloaders_every_n_epochs": "a run is counted in steps, and its loader is made once",
    "barebones": "a run keeps its checkpoints. For the speed of a bare step, use moe-lightning bench",
    "model_registry": "checkpoints stay in the run folder. To publish a model, use moe-lightning export",
}
# Settings that a config may hold for other programs, with the value that draws no warning.
IDLE = {
    "limit_test_batches": ((None,), "fit does not test"),
    "limit_predict_batches": ((None,), "fit does not predict"),
    "enable_checkpointing": ((None, True), "checkpoint.* decides what is saved"),
}
REFUSED_CALLBACKS: Refusals = {
    callbacks.GradientAccumulationScheduler: "goes by epochs, and a run keeps one global batch. "
    "Set trainer.accumulate_grad_batches",
    callbacks.BackboneFinetuning: "goes by epochs, and this model has no backbone. Use --init_from",
    callbacks.OnExceptionCheckpoint: "would choose what to continue from. checkpoint.* saves on a signal",
    callbacks.BasePredictionWriter: "is idle, since fit does not predict. Use moe-lightning generate",
    SafeCheckpoints: "is part of every run. Set checkpoint.*",
    Dashboard: "is part of every run. Set monitor.*",
    Probe: "is part of every run. Set monitor.probe_tokens",
    Diagnosis: "is part of every run. Set monitor.diagnose",
}
PRECISIONS = {"32-true": torch.float32, "64-true": torch.float64, "16-mixed": torch.float16}
PRECISIONS |= {"bf16-mixed": torch.bfloat16, "bf16-true": torch.bfloat16}
PRECISION_ALIASES = {
    "None": "32-true",
    "32": "32-true",
    "64": "64-true",
    "16": "16-mixed",
    "bf16": "bf16-mixed",
}


def precision_name(trainer: dict[str, Any]) -> str:
    name = PRECISION_ALIASES.get(str(trainer["precision"]), trainer["precision"])
    require(
        name in PRECISIONS,
        f"trainer.precision={name} cannot work here. Use bf16-mixed, or one of {', '.join(PRECISIONS)}",
    )
    require(
        name != "16-mixed" or trainer["strategy"] not in SHARDED,
        f"trainer.precision=16-mixed cannot work with {trainer['strategy']}'s shards. "
        "Use bf16-mixed, or on a card without it 32-true",
    )
    return name


def check_trainer(trainer: dict[str, Any]) -> None:
    for name, reason in REFUSED.items():
        require(trainer[name] in (None, 0, -1), f"trainer.{name} does not apply: {reason}")
    for name, (silent, reason) in IDLE.items():
        if trainer[name] not in silent:
            warnings.warn(f"trainer.{name} has no effect: {reason}", SetupWarning, stacklevel=1)
    for name in ("max_steps", "accumulate_grad_batches", "num_nodes"):
        require(trainer[name] >= 1, f"trainer.{name} must be at least 1, not {trainer[name]}")
    require(
        trainer["overfit_batches"] % trainer["accumulate_grad_batches"] == 0,
        "trainer.overfit_batches must be a number of batches, and a multiple of accumulate_grad_batches",
    )
    require(
        (trainer["min_steps"] or 0) <= trainer["max_steps"], "trainer.min_steps must not exceed max_steps"
    )
    require((trainer["gradient_clip_val"] or 0) >= 0, "trainer.gradient_clip_val must be 0 or more")
    strategy = trainer["strategy"]
    require(
        not isinstance(strategy, str) or strategy in ("auto", "ddp", *SHARDED),
        f"trainer.strategy must be auto, ddp, fsdp2 or expert_parallel, not {strategy!r}",
    )
    precision_name(trainer)
    validation_interval(trainer)


def validation_interval(trainer: dict[str, Any]) -> int:
    """In optimiser steps."""
    interval = 1.0 if trainer["val_check_interval"] is None else trainer["val_check_interval"]
    if isinstance(interval, float) and 0 < interval <= 1:
        return max(1, round(interval * trainer["max_steps"]))
    require(
        isinstance(interval, int) and interval >= 1,
        f"trainer.val_check_interval must be a number of steps or a fraction of the run, not {interval!r}",
    )
    return int(interval)


def check_built(trainer: Trainer, arch: Architecture) -> None:
    refuse_callbacks(trainer, REFUSED_CALLBACKS)
    check_support(trainer)
    if isinstance(strategy := trainer.strategy, Sharded):
        expert_group_size(strategy.name, arch, trainer.world_size, strategy.expert_parallel_size)


def trainer_overrides(config: dict[str, Any], own: list[Callback] | Callback | None) -> dict[str, Any]:
    """What the Trainer gets in place of the settings' own values. `own` are the user's callbacks."""
    trainer, own = config["trainer"], own if isinstance(own, list) else [own] if own else []
    strategy, devices = trainer["strategy"], trainer["devices"]
    has_bar = any(isinstance(callback, callbacks.ProgressBar) for callback in own)
    overrides: dict[str, Any] = {
        "val_check_interval": validation_interval(trainer) * trainer["accumulate_grad_batches"],
        # Where one of these is on Lightning adds a callback, and where it is off it refuses the user's.
        "enable_checkpointing": any(isinstance(callback, callbacks.Checkpoint) for callback in own),
        "enable_progress_bar": has_bar and trainer["enable_progress_bar"] is not False,
    }
    if strategy != "expert_parallel" and config["expert_parallel_size"] is not None:
        message = "expert_parallel_size has no effect without trainer.strategy=expert_parallel"
        warnings.warn(message, SetupWarning, stacklevel=1)
    if strategy == "auto" and devices == "auto" and trainer["num_nodes"] == 1:
        overrides["devices"] = 1  # more would silently multiply the batch
    elif strategy == "ddp" or (strategy == "auto" and (str(devices) != "1" or trainer["num_nodes"] > 1)):
        overrides["strategy"] = DataParallel()
    elif strategy in SHARDED:
        overrides["strategy"] = Sharded(strategy == "expert_parallel", config["expert_parallel_size"])
    accelerator = trainer["accelerator"]
    if isinstance(accelerator, str):
        accelerator = overrides["accelerator"] = resolve_device(accelerator)
    if precision_name(trainer) == "16-mixed" and accelerator == "cpu":  # Lightning would switch to bfloat16
        require(not trainer["plugins"], "on a CPU, trainer.plugins cannot go with 16-mixed. Use bf16-mixed")
        overrides |= {
            "precision": None,
            "plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")),
        }
    return overrides
