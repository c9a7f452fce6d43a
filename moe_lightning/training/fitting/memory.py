"""Refuses a run that cannot fit, before it allocates. A run that might fit is let through."""

from typing import NamedTuple

from lightning.pytorch import Trainer

from moe_lightning.config.run_config import RunConfig
from moe_lightning.devices.memory import require_memory
from moe_lightning.devices.out_of_memory import SMALLER_STEP
from moe_lightning.training.fitting.estimates import estimate_run, least_activation_bytes
from moe_lightning.training.lightning.strategies import is_launched_externally
from moe_lightning.training.module import LanguageModelModule

SMALLER_MODEL = "Train a smaller model, or shard it over more devices with --trainer.strategy=fsdp2"
TRY_ANYWAY = "--check_memory=false tries anyway"


class LeastBytes(NamedTuple):
    """The least that each process holds."""

    at_optimizer_step: int
    after_forward_pass: int


def least_bytes(config: RunConfig, module: LanguageModelModule, trainer: Trainer) -> LeastBytes:
    config = config.with_trainer(precision=trainer.precision)  # the settings may leave it to the device
    needs = estimate_run(config, trainer.world_size)
    weights = needs.parameter_bytes
    parts = [module, *trainer.callbacks]  # type: ignore[attr-defined]
    packages = {type(part).__module__.partition(".")[0] for part in parts}
    if packages - {"moe_lightning", "lightning"}:  # the user's code may freeze any weight
        return LeastBytes(weights, weights)
    moments = 0 if config.optimizer else needs.optimizer_bytes
    after_forward_pass = weights
    if not config.model.train_only:  # a frozen layer may keep nothing for the backward pass
        after_forward_pass += least_activation_bytes(config)
    if trainer.max_steps > 1:  # the first step makes the moments
        after_forward_pass += moments
    return LeastBytes(weights + needs.gradient_bytes + moments, after_forward_pass)


def check_memory(config: RunConfig, module: LanguageModelModule, trainer: Trainer) -> None:
    if not config.check_memory:
        return
    least = least_bytes(config, module, trainer)
    device = trainer.strategy.root_device
    # Processes that a scheduler has started may each have a memory limit of their own.
    sharing = 1 if is_launched_externally(trainer.strategy) else trainer.num_devices
    require_memory("this model", least.at_optimizer_step, device, f"{SMALLER_MODEL}. {TRY_ANYWAY}", sharing)
    require_memory("a step", least.after_forward_pass, device, f"{SMALLER_STEP}. {TRY_ANYWAY}", sharing)
