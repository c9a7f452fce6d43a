"""The `trainer` settings: Lightning's own, for a run that is counted in optimiser steps."""

import copy
from dataclasses import dataclass, field, fields
from typing import Any

from moe_lightning.errors import require, warn
from moe_lightning.setting import Effect, setting

SHARDED_STRATEGIES = ("fsdp2", "expert_parallel")
PRECISIONS = ("32-true", "64-true", "16-mixed", "bf16-mixed", "bf16-true")
PRECISION_ALIASES = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}

IN_STEPS = "a run is counted in steps"
# Lightning's settings that are refused unless they are off, and what to use in their place.
REFUSED = {
    "max_epochs": f"{IN_STEPS}. Set trainer.max_steps",
    "min_epochs": f"{IN_STEPS}. Set trainer.min_steps",
    "limit_train_batches": f"{IN_STEPS}. Set trainer.max_steps",
    "check_val_every_n_epoch": f"{IN_STEPS}. Set trainer.val_check_interval",
    "reload_dataloaders_every_n_epochs": f"{IN_STEPS}, and its loader is made once",
    "barebones": "a run keeps its checkpoints. For the speed of a bare step, use moe-lightning bench",
    "model_registry": "checkpoints stay in the run folder. To publish a model, use moe-lightning export",
}
# Lightning's settings that a config may hold for other programs, and why they do nothing here.
UNUSED = {
    "limit_test_batches": "fit does not test",
    "limit_predict_batches": "fit does not predict",
}


@dataclass(frozen=True)
class TrainerConfig:
    """The Trainer's arguments that we read or give another default. `others` holds the rest.

    An argument that names a class, such as a callback, is plain data here: {class_path, init_args}.
    """

    max_steps: int = setting(1000, Effect.ADJUSTABLE)
    precision: str | int | None = setting(None, Effect.ADJUSTABLE, kept=True)  # None goes by the device
    gradient_clip_val: float | None = setting(None, Effect.ADJUSTABLE)
    gradient_clip_algorithm: str | None = setting(None, Effect.ADJUSTABLE)
    accumulate_grad_batches: int = 1  # what counts is the windows in a step, which the record holds
    accelerator: Any = "auto"
    strategy: Any = "auto"
    devices: list[int] | str | int = "auto"
    num_nodes: int = 1
    min_steps: int | None = None
    val_check_interval: Any = 0.25
    check_val_every_n_epoch: int | None = None
    limit_val_batches: int | float | None = None
    num_sanity_val_steps: int | None = 0
    log_every_n_steps: int | None = 10
    overfit_batches: int | float = 0.0
    fast_dev_run: int | bool = False
    callbacks: Any = None
    logger: Any = None
    plugins: Any = None
    enable_checkpointing: bool | None = None
    enable_progress_bar: bool | None = None
    enable_model_summary: bool | None = False
    inference_mode: bool = False  # FSDP cannot train on weights that it gathered in inference mode
    use_distributed_sampler: bool = False  # our loaders share out their own data
    default_root_dir: str | None = None
    others: dict[str, Any] = field(default_factory=dict)

    @property
    def precision_name(self) -> str:
        """The precision in Lightning's full spelling, such as 32-true. If none is named, that of a CPU."""
        if self.precision is None:
            return "32-true"
        return PRECISION_ALIASES.get(str(self.precision), str(self.precision))

    @property
    def validation_interval(self) -> int:
        """The optimiser steps between validations."""
        interval = 1.0 if self.val_check_interval is None else self.val_check_interval
        if isinstance(interval, float) and 0 < interval <= 1:
            return max(1, round(interval * self.max_steps))
        require(
            isinstance(interval, int) and interval >= 1,
            "trainer.val_check_interval must be a number of steps or a fraction of the run, "
            f"not {interval!r}",
        )
        return int(interval)

    def check(self) -> None:
        """Refuse what `fit` cannot follow. A user's own Trainer may do more, so creating one does not."""
        self._check_unsupported()
        for name in ("max_steps", "accumulate_grad_batches", "num_nodes"):
            value = getattr(self, name)
            require(value >= 1, f"trainer.{name} must be at least 1, not {value}")
        require(
            self.overfit_batches % self.accumulate_grad_batches == 0,
            "trainer.overfit_batches must be a number of batches, and a multiple of accumulate_grad_batches",
        )
        require((self.min_steps or 0) <= self.max_steps, "trainer.min_steps must not exceed max_steps")
        require((self.gradient_clip_val or 0) >= 0, "trainer.gradient_clip_val must be 0 or more")
        require(
            not isinstance(self.strategy, str) or self.strategy in ("auto", "ddp", *SHARDED_STRATEGIES),
            f"trainer.strategy must be auto, ddp, fsdp2 or expert_parallel, not {self.strategy!r}",
        )
        self._check_precision()
        _ = self.validation_interval  # it refuses a value that is neither steps nor a fraction

    def _check_unsupported(self) -> None:
        values = self.to_dict()
        for name, reason in REFUSED.items():
            require(values.get(name) in (None, 0, -1), f"trainer.{name} does not apply: {reason}")
        for name, reason in UNUSED.items():
            if values.get(name) is not None:
                warn(f"trainer.{name} has no effect: {reason}")
        if self.enable_checkpointing is False:
            warn("trainer.enable_checkpointing has no effect: checkpoint.* decides what is saved")

    def _check_precision(self) -> None:
        name = self.precision_name
        require(
            name in PRECISIONS,
            f"trainer.precision={name} cannot work here. Use bf16-mixed, or one of {', '.join(PRECISIONS)}",
        )
        require(
            name != "16-mixed" or self.strategy not in SHARDED_STRATEGIES,
            f"trainer.precision=16-mixed cannot work with {self.strategy}'s shards. "
            "Use bf16-mixed, or on a card without it 32-true",
        )

    def to_dict(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        others = values.pop("others")
        return copy.deepcopy(values | others)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "TrainerConfig":
        others = dict(values)
        declared = {each.name: others.pop(each.name) for each in fields(cls) if each.name in others}
        return cls(**declared, others=others)
