"""Keeps a run safe: checkpoints, signals, and a stop when the loss is no longer a number."""

import inspect
import math
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, Timer

from moe_lightning import signals
from moe_lightning.errors import SetupWarning, UserError, require
from moe_lightning.parallel.collectives import gather_from_processes, signal_to_any_process
from moe_lightning.runs.checkpoint import Checkpoint as SavedCheckpoint
from moe_lightning.runs.checkpoint import in_run_layout
from moe_lightning.runs.folder import RunFolder
from moe_lightning.shards import local
from moe_lightning.training import checkpoint_files
from moe_lightning.training.lightning import compat
from moe_lightning.training.module import LanguageModelModule
from moe_lightning.training.resuming import OUT_OF_TIME


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are written. One always is at the end, and on SIGTERM or Ctrl-C.

    Args:
        every_n_train_steps: Optimiser steps between writes of last.ckpt. 0 or null: none in between.
        keep_best: Keep the checkpoint with the lowest validation loss as best.ckpt.
        keep_every_n_steps: Also keep step-00000100.ckpt and so on, this many optimiser steps apart.
    """

    every_n_train_steps: int | None = 200
    keep_best: bool = True
    keep_every_n_steps: int | None = None

    def __post_init__(self) -> None:
        for name in ("every_n_train_steps", "keep_every_n_steps"):
            require((getattr(self, name) or 0) >= 0, f"checkpoint.{name} must be 0 or more")


class Diverged(UserError):
    """The loss or a weight is no longer finite."""

    exit_status = 3


def stop_reason(trainer: Trainer) -> str | None:
    """Why training ends before its last step, if it does."""
    step, steps = trainer.global_step, trainer.estimated_stepping_batches
    if not trainer.should_stop or step == steps or step < (trainer.min_steps or 0):
        return None
    callbacks = trainer.callbacks
    for callback in callbacks:
        if isinstance(callback, EarlyStopping) and callback.stopping_reason_message:
            return f"EarlyStopping: {callback.stopping_reason_message.partition('. Signaling')[0]}"
    left = [callback.time_remaining() for callback in callbacks if isinstance(callback, Timer)]
    if any(seconds is not None and seconds <= 0 for seconds in left):
        return OUT_OF_TIME
    return "a callback set trainer.should_stop"


class SafeCheckpoints(Checkpoint):
    """Writes `folder`/checkpoints as `fit` does: whole or not at all, under any strategy, and on a signal.

    The other arguments are the `checkpoint.*` settings. `config` is stored in every checkpoint of the run.
    """

    def __init__(
        self,
        folder: str | Path,
        every_n_train_steps: int | None = CheckpointConfig.every_n_train_steps,
        keep_best: bool = CheckpointConfig.keep_best,
        keep_every_n_steps: int | None = CheckpointConfig.keep_every_n_steps,
        config: dict[str, Any] | None = None,
    ) -> None:
        self.folder = RunFolder(folder)
        self.when = CheckpointConfig(every_n_train_steps, keep_best, keep_every_n_steps)
        self.config = config
        self._deferrals = ExitStack()

    def setup(self, trainer: Trainer, module: LanguageModelModule, stage: str) -> None:
        if stage != "fit":
            return
        require(module.automatic_optimization, "safe checkpoints need automatic optimisation")
        for name in ("on_save_checkpoint", "on_load_checkpoint"):
            hook = inspect.unwrap(getattr(type(module), name))
            require(
                hook is getattr(LanguageModelModule, name) or name in hook.__code__.co_names,
                f"{type(module).__name__}.{name} must call super().{name}(checkpoint)",
            )
        if trainer.is_global_zero and not trainer.fast_dev_run:
            self.folder.checkpoints.mkdir(parents=True, exist_ok=True)
        compat.leave_signals_alone(trainer)
        self._deferrals.enter_context(signals.deferred(signals.GRACE_SECONDS))

    def teardown(self, trainer: Trainer, module: LanguageModelModule, stage: str) -> None:
        self._deferrals.close()

    def on_exception(self, trainer: Trainer, module: LanguageModelModule, exception: BaseException) -> None:
        self._deferrals.__exit__(type(exception), exception, exception.__traceback__)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["training"] = {"stopped": stop_reason(trainer)}
        if self.config is not None:
            checkpoint["training"]["config"] = self.config

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        """Each attempt gets the whole of max_time, and the patience that it asks for."""
        states = checkpoint["callbacks"]
        for callback in trainer.callbacks:
            if isinstance(callback, Timer):
                states.pop(callback.state_key, None)
            elif isinstance(callback, EarlyStopping) and callback.state_key in states:
                states[callback.state_key].update(patience=callback.patience, stopping_reason_message=None)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._step = trainer.global_step
        self._saved_step = trainer.global_step or None
        # `fit` has checked its folder, which may hold the imported weights that the run starts from.
        if (
            self.config is None
            and not trainer.fast_dev_run
            and self._would_overwrite_later(trainer.global_step)
        ):
            raise UserError(
                f"{self.folder.last} would be overwritten. Pass it as ckpt_path, or choose another folder"
            )
        if number := signal_to_any_process():  # there is nothing to save yet
            raise signals.Interrupted(number)
        self._deferrals.enter_context(signals.deferred())

    def _would_overwrite_later(self, step: int) -> bool:
        return self.folder.has_checkpoint and (not step or SavedCheckpoint(self.folder.path).step > step)

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if module.report is not None and not math.isfinite(module.report.scalars["train/objective"]):
            raise self._diverged("the loss", trainer.global_step)
        # A checkpoint waits for its step's validation, or a continued run would never log that.
        if trainer.global_step != self._step and not compat.validation_is_due(trainer):
            self._after_step(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        losses = [entry["val_loss"] for entry in module.history]  # none if a subclass validates its own way
        if losses and not math.isfinite(losses[-1]):
            raise self._diverged("the validation loss", trainer.global_step)
        if self.when.keep_best and losses and all(losses[-1] < earlier for earlier in losses[:-1]):
            self._save(trainer, module, self.folder.best)
        self._after_step(trainer, module)

    def on_train_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if self._saved_step != trainer.global_step:
            self._save(trainer, module, self.folder.last)

    def _after_step(self, trainer: Trainer, module: LanguageModelModule) -> None:
        step = self._step = trainer.global_step
        stop = signal_to_any_process()
        every, keep = self.when.every_n_train_steps, self.when.keep_every_n_steps
        if keep and step % keep == 0:
            self._save(trainer, module, self.folder.at_step(step))
        # The last is written here, since by on_train_end weight averaging has replaced the trained weights.
        ends = step == module.schedule.steps or stop_reason(trainer) is not None
        if ends or stop or (every and step % every == 0):
            self._save(trainer, module, self.folder.last)
        if stop and step != module.schedule.steps:
            raise signals.Interrupted(stop, step)

    def _save(self, trainer: Trainer, module: LanguageModelModule, path: Path) -> None:
        if trainer.fast_dev_run:
            return
        module.clock.pause()
        weights = module.model.state_dict().values()
        finite = bool(torch.stack([local(weight).isfinite().all() for weight in weights]).all())
        if not all(gather_from_processes(finite)):
            raise self._diverged("a weight", trainer.global_step)
        for logger in trainer.loggers:  # events up to a checkpoint must be on disk before it is
            logger.save()
        checkpoint_files.save(path, in_run_layout(compat.dump_checkpoint(trainer)), trainer.global_rank)
        if path == self.folder.last:
            self._saved_step = trainer.global_step
        if path.is_file() and (objects := torch.serialization.get_unsafe_globals_in_checkpoint(path)):
            message = f"the checkpoints hold {objects[0]}, so they will not load. Keep state as plain data"
            warnings.warn(message, SetupWarning, stacklevel=1)

    def _diverged(self, what: str, step: int) -> Diverged:
        kept = (
            "No checkpoint was due yet"
            if self._saved_step is None
            else f"The checkpoint of step {self._saved_step} is as it was"
        )
        return Diverged(
            f"{what} is not finite at step {step}. {kept}. "
            "Try a lower --model.optim.lr (or muon_lr), or --trainer.gradient_clip_val=1"
        )
