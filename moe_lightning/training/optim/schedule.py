"""How long a run is, and what moves its learning rates."""

import math

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig

from moe_lightning.config.optim import OptimConfig
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.errors import UserError, warn
from moe_lightning.training.lightning import compat


class RateSchedule:
    """Sets the rates of the groups that have a `peak_lr`, unless the module has returned an LRScheduler.

    It is made once the Trainer has its training loader.
    """

    def __init__(self, trainer: Trainer, optim: OptimConfig) -> None:
        self.trainer = trainer
        self.optim = optim
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self.is_ours = not trainer.lr_scheduler_configs and any("peak_lr" in group for group in groups)
        steps = trainer.estimated_stepping_batches
        self.steps = steps if steps > 0 else math.inf
        data = trainer.datamodule  # type: ignore[attr-defined]
        is_endless = isinstance(data, CorpusDataModule) and math.isinf(trainer.num_training_batches)
        if math.isinf(self.steps) and (self.is_ours or (is_endless and trainer.max_epochs != -1)):
            raise UserError(
                "the schedule and the run's end need its length, and the data has no epochs. "
                "Set trainer.max_steps, or max_epochs with limit_train_batches"
            )
        self._on_plateau: list[LRSchedulerConfig] = []
        if is_endless:
            compat.drop_min_epochs(trainer)
            self._step_without_epochs()

    def _step_without_epochs(self) -> None:
        """A scheduler that waits for the end of an epoch would never move."""
        for config in self.trainer.lr_scheduler_configs:
            if config.interval != "epoch":
                continue
            if config.reduce_on_plateau:
                self._on_plateau.append(config)
            else:
                config.interval = "step"
                name = type(config.scheduler).__name__
                warn(f"the data has no epochs, so {name} steps at every optimiser step")

    def prepare(self, step: int) -> None:
        """Set the rates of optimiser step `step` (from 0), or after the last ask for a validation."""
        if step == self.steps:
            compat.drop_min_epochs(self.trainer)
            self.trainer.should_stop = True  # Lightning then validates, whatever the interval
        if not self.is_ours:
            return
        factor = self.optim.lr_factor(step, int(self.steps))
        for group in self.trainer.optimizers[0].param_groups:
            if "peak_lr" in group:
                group["lr"] = factor * group["peak_lr"]

    def rates(self) -> dict[str, float]:
        """The rate of the first group of each kind, by tag."""
        rates: dict[str, float] = {}
        for group in self.trainer.optimizers[0].param_groups:
            if "lr" in group:
                name = "muon_lr" if group.get("muon") else group.get("setting", "lr")
                rates.setdefault(f"optim/{name}", float(group["lr"]))
        return rates

    def after_validation(self) -> None:
        """A ReduceLROnPlateau would wait for the end of an epoch that never comes."""
        metrics = self.trainer.callback_metrics
        for config in self._on_plateau:
            if config.monitor not in metrics:
                raise UserError(
                    f"the lr_scheduler monitors {config.monitor!r}, which is not logged. "
                    f"Choose from: {', '.join(metrics)}"
                )
            config.scheduler.step(metrics[config.monitor])  # type: ignore[arg-type]
