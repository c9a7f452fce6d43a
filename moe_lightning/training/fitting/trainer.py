"""From a config to a Trainer that counts in optimiser steps."""

from typing import Any

import torch
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.plugins import ClusterEnvironment, MixedPrecision, Precision
from lightning.pytorch.plugins.environments import LightningEnvironment

from moe_lightning.config.run_config import RunConfig
from moe_lightning.config.trainer import PRECISIONS, SHARDED_STRATEGIES, TrainerConfig
from moe_lightning.devices.cards import fastest_precision, resolve_device
from moe_lightning.errors import require, warn
from moe_lightning.model.architecture import Architecture
from moe_lightning.training.callbacks.checkpoints import SafeCheckpoints
from moe_lightning.training.callbacks.dashboard import Dashboard
from moe_lightning.training.callbacks.diagnosis import Diagnosis
from moe_lightning.training.callbacks.probe import Probe
from moe_lightning.training.lightning.cluster import check_launch, is_alone_in_allocation
from moe_lightning.training.lightning.strategies import DataParallel, Sharded, expert_group_size
from moe_lightning.training.lightning.support import Refusals, check_support, refuse_callbacks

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


def trainer_overrides(config: RunConfig, own_callbacks: Any, own_plugins: Any) -> dict[str, Any]:
    """What the Trainer gets in place of the settings' own values. The user's objects have been built."""
    trainer = config.trainer
    own_callbacks = _as_list(own_callbacks)
    has_bar = any(isinstance(each, callbacks.ProgressBar) for each in own_callbacks)
    overrides: dict[str, Any] = {
        "val_check_interval": trainer.validation_interval * trainer.accumulate_grad_batches,
        # Where one of these two is on Lightning adds a callback, and where it is off it refuses the user's.
        "enable_checkpointing": any(isinstance(each, callbacks.Checkpoint) for each in own_callbacks),
        "enable_progress_bar": has_bar and trainer.enable_progress_bar is not False,
        **_strategy(config),
    }
    if trainer.logger in (None, True):  # the run folder's logger is added once there is a folder
        overrides["logger"] = False
    if isinstance(trainer.accelerator, str):
        overrides["accelerator"] = resolve_device(trainer.accelerator, wants_several="strategy" in overrides)
    plugins = _as_list(own_plugins)
    if is_alone_in_allocation() and not any(isinstance(each, ClusterEnvironment) for each in plugins):
        plugins.append(LightningEnvironment())
    return overrides | _precision(trainer, overrides.get("accelerator"), plugins)


def _as_list(objects: Any) -> list[Any]:
    if objects is None:
        return []
    return list(objects) if isinstance(objects, list) else [objects]


def _precision(trainer: TrainerConfig, accelerator: str | None, plugins: list[Any]) -> dict[str, Any]:
    """Lightning takes a precision either by name or as a plugin."""
    for plugin in plugins:
        if isinstance(plugin, Precision):
            require(
                plugin.precision in PRECISIONS,
                f"{type(plugin).__name__} computes in {plugin.precision}, which cannot work here. "
                "Use --trainer.precision=bf16-mixed",
            )
            require(
                trainer.precision is None or trainer.precision_name == plugin.precision,
                f"trainer.precision is {trainer.precision_name}, and {type(plugin).__name__} in "
                f"trainer.plugins computes in {plugin.precision}. Set --trainer.precision={plugin.precision}",
            )
            return {"precision": None, "plugins": plugins}
    name = precision_on(accelerator, trainer)
    if name == "16-mixed" and accelerator == "cpu":  # Lightning would switch to bfloat16
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        return {"precision": None, "plugins": [*plugins, plugin]}
    return {"precision": name, "plugins": plugins}


def precision_on(accelerator: str | None, trainer: TrainerConfig) -> str:
    """The precision that the settings name, or else the fastest safe one on the cards that are here."""
    if trainer.precision is not None or accelerator not in ("cuda", "gpu"):
        return trainer.precision_name
    cards = list(range(torch.cuda.device_count()))
    named = _named_devices(trainer)
    if named is not None:
        cards = [card for card in cards if card in named]
    return fastest_precision(cards, can_scale_loss=trainer.strategy not in SHARDED_STRATEGIES)


def _named_devices(trainer: TrainerConfig) -> list[int] | None:
    """None where `devices` gives only their number."""
    devices = trainer.devices
    if isinstance(devices, str) and "," in devices:
        indices = devices.strip(",").split(",")
        require(
            all(index.strip().isdigit() for index in indices),
            f"trainer.devices must be a number or a list of indices, not {devices!r}",
        )
        return [int(index) for index in indices]
    return devices if isinstance(devices, list) else None


def _strategy(config: RunConfig) -> dict[str, Any]:
    trainer = config.trainer
    if trainer.strategy != "expert_parallel" and config.expert_parallel_size is not None:
        warn("expert_parallel_size has no effect without trainer.strategy=expert_parallel")
    if trainer.strategy in SHARDED_STRATEGIES:
        return {"strategy": Sharded(trainer.strategy == "expert_parallel", config.expert_parallel_size)}
    if trainer.strategy == "auto" and trainer.num_nodes == 1 and str(trainer.devices) in ("auto", "1"):
        return {"devices": 1}  # Lightning would take all, and so multiply the batch in silence
    if trainer.strategy in ("auto", "ddp"):
        return {"strategy": DataParallel()}
    return {}


def check_built(trainer: Trainer, arch: Architecture) -> None:
    check_launch(trainer)
    refuse_callbacks(trainer, REFUSED_CALLBACKS)
    check_support(trainer)
    strategy = trainer.strategy
    if isinstance(strategy, Sharded):  # this refuses a size that the experts cannot be shared out among
        expert_group_size(strategy.name, arch, trainer.world_size, strategy.expert_parallel_size)


def count_processes(trainer: TrainerConfig) -> int:
    """The processes of a run, counted without building a Trainer: its devices need not be present."""
    devices = trainer.devices
    named = _named_devices(trainer)
    if named is not None:
        per_node = len(named)
    elif devices == "auto" and trainer.strategy == "auto":
        per_node = 1
    elif devices in ("auto", -1, "-1"):
        per_node = max(1, torch.cuda.device_count())
    else:
        per_node = int(str(devices))
    return per_node * trainer.num_nodes
