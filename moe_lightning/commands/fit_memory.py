"""Refuses a run that cannot fit, before it allocates. A run that might fit is let through."""

from typing import Any

from lightning.pytorch import Trainer

from moe_lightning.devices.memory import require_memory
from moe_lightning.devices.out_of_memory import SMALLER_STEP
from moe_lightning.training.estimates import estimate_run, least_activation_bytes
from moe_lightning.training.lightning.strategies import is_launched_externally
from moe_lightning.training.module import LanguageModelModule


def least_bytes(config: dict[str, Any], module: LanguageModelModule, trainer: Trainer) -> tuple[int, int]:
    """The least that each process holds at the optimiser's step, and at the end of a forward pass."""
    needs = estimate_run(config, module, trainer.world_size)
    weights, moments = needs["parameter_bytes"], 0 if config["optimizer"] else needs["optimizer_bytes"]
    homes = {type(each).__module__.partition(".")[0] for each in [module, *trainer.callbacks]}  # type: ignore[attr-defined]
    if homes - {"moe_lightning", "lightning"}:  # the user's code may freeze any weight
        return weights, weights
    # A frozen layer may keep nothing for the backward pass.
    activations = 0 if module.train_only else least_activation_bytes(config, module)
    has_second_step = trainer.max_steps > 1
    return weights + needs["gradient_bytes"] + moments, weights + activations + moments * has_second_step


def check_memory(config: dict[str, Any], module: LanguageModelModule, trainer: Trainer) -> None:
    if not config["check_memory"]:
        return
    state, forward = least_bytes(config, module, trainer)
    device = trainer.strategy.root_device
    sharing = 1 if is_launched_externally(trainer.strategy) else trainer.num_devices  # each may have a cgroup
    smaller_model = "Train a smaller model, or shard it over more devices with --trainer.strategy=fsdp2"
    for what, size, cure in (("this model", state, smaller_model), ("a step", forward, SMALLER_STEP)):
        require_memory(what, size, device, f"{cure}. --check_memory=false tries anyway", sharing)
