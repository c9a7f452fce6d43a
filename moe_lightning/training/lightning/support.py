"""What of Lightning the module cannot train under, with any Trainer, and what to use in its place."""

from lightning.pytorch import Callback, Trainer, callbacks, strategies

from moe_lightning.devices.cards import check_precision, gpu_fault
from moe_lightning.errors import UserError
from moe_lightning.training.lightning.cluster import check_world_size
from moe_lightning.training.lightning.strategies import Sharded

Refusals = dict[type[Callback], str]

REFUSED_CALLBACKS: Refusals = {
    callbacks.LearningRateFinder: "(and so Tuner.lr_find) tries one rate, and a run has several. "
    "Use moe-lightning compare --learning_rates=[...]",
    callbacks.BatchSizeFinder: "(and so Tuner.scale_batch_size) would change what a step is. "
    "Size the batch with moe-lightning describe",
    callbacks.StochasticWeightAveraging: "replaces the schedule, by epochs. Use EMAWeightAveraging",
    callbacks.ModelPruning: "renames weights, so that no checkpoint would load. Prune the loaded model",
}
REFUSED_UNDER_SHARDING: Refusals = {
    callbacks.ModelCheckpoint: "cannot write a sharded model. Use checkpoint.keep_every_n_steps",
    callbacks.WeightAveraging: "cannot copy a sharded model. Use the ddp strategy",
}
# They would leave the model whole and its gradients apart, or hide the gradient's norm from the module.
REFUSED_STRATEGIES = (strategies.ModelParallelStrategy, strategies.FSDPStrategy, strategies.DeepSpeedStrategy)


def refuse_callbacks(trainer: Trainer, refusals: Refusals) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for refused, reason in refusals.items():
            if isinstance(callback, refused):
                raise UserError(f"{type(callback).__name__} {reason}")


def check_support(trainer: Trainer) -> None:
    device = trainer.strategy.root_device
    fault = gpu_fault()  # asked on the CPU too, since that hides a broken GPU from torch
    if fault and device.type == "cuda":
        raise UserError(fault)
    check_world_size(trainer)
    check_precision(str(trainer.precision), device, not isinstance(trainer.strategy, Sharded))
    refuse_callbacks(trainer, REFUSED_CALLBACKS)
    if isinstance(trainer.strategy, Sharded):
        refuse_callbacks(trainer, REFUSED_UNDER_SHARDING)
    elif isinstance(trainer.strategy, REFUSED_STRATEGIES):
        raise UserError(
            f"{type(trainer.strategy).__name__} cannot shard this model. "
            "Use ddp, or moe-lightning fit with --trainer.strategy=fsdp2 or expert_parallel"
        )
