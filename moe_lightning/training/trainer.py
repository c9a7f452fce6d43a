"""From the `trainer` settings to the arguments of a Trainer that counts in optimiser steps."""

from typing import Any

import torch
from lightning.pytorch.plugins import MixedPrecision

from moe_lightning.errors import UserError
from moe_lightning.model.architecture import require
from moe_lightning.training.overhead import NoProfiler
from moe_lightning.training.strategies import SHARDED, DataParallel, Sharded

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
EPOCH_SETTINGS = (
    "max_epochs",
    "min_epochs",
    "check_val_every_n_epoch",
    "limit_train_batches",
    "overfit_batches",
    "reload_dataloaders_every_n_epochs",
    "fast_dev_run",
    "barebones",
)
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
        f"trainer.precision=16-mixed cannot work with {trainer['strategy']}'s shards. Use bf16-mixed",
    )
    return name


def check_trainer(trainer: dict[str, Any]) -> None:
    for name in EPOCH_SETTINGS:
        if trainer.get(name) and trainer[name] != -1:
            raise UserError(
                f"trainer.{name} does not apply: a run is counted in steps. Set trainer.max_steps"
            )
    for name in ("max_steps", "accumulate_grad_batches", "num_nodes"):
        require(trainer[name] >= 1, f"trainer.{name} must be at least 1, not {trainer[name]}")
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


def trainer_overrides(trainer: dict[str, Any]) -> dict[str, Any]:
    """What the Trainer gets in place of the settings' own values."""
    strategy, devices = trainer["strategy"], trainer["devices"]
    overrides: dict[str, Any] = {
        "val_check_interval": validation_interval(trainer) * trainer["accumulate_grad_batches"],
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "logger": False,
    }
    if trainer["profiler"] is None:
        overrides["profiler"] = NoProfiler()
    if strategy == "auto" and devices == "auto" and trainer["num_nodes"] == 1:
        overrides["devices"] = 1  # more would silently multiply the batch
    elif strategy == "ddp" or (strategy == "auto" and (str(devices) != "1" or trainer["num_nodes"] > 1)):
        overrides["strategy"] = DataParallel()
    elif strategy in SHARDED:
        overrides["strategy"] = Sharded()
    on_cuda = torch.cuda.is_available() and trainer["accelerator"] != "cpu"
    if "strategy" in overrides and trainer["accelerator"] == "auto" and not on_cuda:
        overrides["accelerator"] = "cpu"  # Apple's GPU has no collectives
    precision = precision_name(trainer)
    on_cpu = (
        overrides.get("accelerator", trainer["accelerator"]) == "cpu" or not torch.accelerator.is_available()
    )
    if precision == "16-mixed" and on_cpu:  # Lightning would quietly switch to bfloat16
        require(not trainer["plugins"], "on a CPU, trainer.plugins cannot go with 16-mixed. Use bf16-mixed")
        overrides |= {
            "precision": None,
            "plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")),
        }
    if (
        precision.startswith("bf16")
        and on_cuda
        and not torch.cuda.is_bf16_supported(including_emulation=False)
    ):
        raise UserError(f"this GPU has no bfloat16 for trainer.precision={precision}. Use 16-mixed")
    return overrides
