"""How long a run is, and what moves its learning rates."""

import math
import warnings

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig

from moe_lightning.config.optim import OptimConfig
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.errors import SetupWarning, UserError
from moe_lightning.training.lightning import compat


class Schedule:
    """Sets the rates of the groups that have a `peak_lr`, unless the module has returned an LRScheduler.

    It is made once the Trainer has its training loader.
    """

    def __init__(self, trainer: Trainer, optim: OptimConfig) -> None:
        self.trainer, self.optim = trainer, optim
        self.is_ours = not trainer.lr_scheduler_configs and any(
            "peak_lr" in group for optimizer in trainer.optimizers for group in optimizer.param_groups
        )
        steps = trainer.estimated_stepping_batches
        self.steps = steps if steps > 0 else math.inf
        data = trainer.datamodule  # type: ignore[attr-defined]
        endless = isinstance(data, CorpusDataModule) and math.isinf(trainer.num_training_batches)
        if math.isinf(self.steps) and (self.is_ours or (endless and trainer.max_epochs != -1)):
            raise UserError(
                "the schedule and the run's end need its length, and the data has no epochs. "
                "Set trainer.max_steps, or max_epochs with limit_train_batches"
            )
        if endless:
            compat.drop_min_epochs(trainer)
        self._on_plateau: list[LRSchedulerConfig] = []
        for config in trainer.lr_scheduler_configs if endless else []:
            if config.interval == "epoch" and config.reduce_on_plateau:
                self._on_plateau.append(config)
            elif config.interval == "epoch":
                config.interval = "step"
                name = type(config.scheduler).__name__
                message = f"the data has no epochs, so {name} steps at every optimiser step"
                warnings.warn(message, SetupWarning, stacklevel=1)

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
        groups = reversed(self.trainer.optimizers[0].param_groups)
        named = (("muon_lr" if g.get("muon") else g.get("setting", "lr"), g) for g in groups if "lr" in g)
        return {f"optim/{name}": float(group["lr"]) for name, group in named}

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
