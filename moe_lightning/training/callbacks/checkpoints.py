"""Keeps a run safe: checkpoints, signals, and a stop when the loss is no longer a number."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, Timer

from moe_lightning import signals
from moe_lightning.config.callbacks import CheckpointConfig
from moe_lightning.errors import UserError, require
from moe_lightning.parallel.collectives import gather_from_processes, signal_to_any_process
from moe_lightning.runs.checkpoint import Checkpoint as SavedCheckpoint
from moe_lightning.runs.checkpoint.format import in_run_layout
from moe_lightning.runs.checkpoint.write import leave_out_unloadable, write_checkpoint
from moe_lightning.runs.finished import keep_finished
from moe_lightning.runs.folder import RunFolder
from moe_lightning.shards import local
from moe_lightning.training.lightning import compat
from moe_lightning.training.lightning.stopping import stop_reason
from moe_lightning.training.module import LanguageModelModule
from moe_lightning.training.resume import hook_is_skipped


class Diverged(UserError):
    """The loss or a weight is no longer finite."""

    exit_status = 3

    @property
    def reason(self) -> str:
        """The message without its advice."""
        return str(self).partition(". ")[0]


def is_multiple(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)


class SafeCheckpoints(Checkpoint):
    """Writes `folder`/checkpoints as `fit` does: whole or not at all, under any strategy, and on a signal.

    The other arguments are the `checkpoint.*` settings.
    """

    def __init__(
        self,
        folder: str | Path,
        every_n_train_steps: int | None = CheckpointConfig.every_n_train_steps,
        keep_best: bool = CheckpointConfig.keep_best,
        keep_every_n_steps: int | None = CheckpointConfig.keep_every_n_steps,
    ) -> None:
        self.folder = RunFolder(folder)
        self.when = CheckpointConfig(every_n_train_steps, keep_best, keep_every_n_steps)
        self._deferrals = ExitStack()

    def setup(self, trainer: Trainer, module: LanguageModelModule, stage: str) -> None:
        if stage != "fit":
            return
        require(module.automatic_optimization, "safe checkpoints need automatic optimisation")
        if trainer.is_global_zero and not trainer.fast_dev_run:
            self.folder.checkpoints.mkdir(parents=True, exist_ok=True)
        compat.leave_signals_alone(trainer)
        self._deferrals.enter_context(signals.deferred(signals.GRACE_SECONDS))

    def teardown(self, trainer: Trainer, module: LanguageModelModule, stage: str) -> None:
        self._deferrals.close()

    def on_exception(self, trainer: Trainer, module: LanguageModelModule, exception: BaseException) -> None:
        self._deferrals.__exit__(type(exception), exception, exception.__traceback__)

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        """Each attempt gets the whole of max_time, and the patience that it asks for."""
        states = checkpoint["callbacks"]
        for callback in trainer.callbacks:
            if isinstance(callback, Timer):
                states.pop(callback.state_key, None)
            elif isinstance(callback, EarlyStopping) and callback.state_key in states:
                states[callback.state_key].update(patience=callback.patience, stopping_reason_message=None)

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._step = trainer.global_step
        self._saved_step = trainer.global_step or None
        # A subclass's hook is tried now, so that no training is lost to a checkpoint that lacks our part.
        has_own_hook = type(module).on_save_checkpoint is not LanguageModelModule.on_save_checkpoint
        if has_own_hook and "record" not in compat.dump_checkpoint(trainer):
            raise hook_is_skipped(module, "on_save_checkpoint")
        # `fit` has checked its folder, which may hold the imported weights that the run starts from.
        is_checked = module.run_state.planned is not None
        if not is_checked and not trainer.fast_dev_run and self._would_overwrite_later(trainer.global_step):
            raise UserError(
                f"{self.folder.last} would be overwritten. Pass it as ckpt_path, or choose another folder"
            )
        if not is_checked and not trainer.fast_dev_run and trainer.is_global_zero:
            keep_finished(self.folder)
        number = signal_to_any_process()
        if number:  # there is nothing to save yet
            raise signals.Interrupted(number)
        self._deferrals.enter_context(signals.deferred())

    def _would_overwrite_later(self, step: int) -> bool:
        if not self.folder.has_checkpoint:
            return False
        return step == 0 or SavedCheckpoint(self.folder.path).step > step

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        report = module.step_state.report
        if report is not None and not math.isfinite(report.scalars["train/objective"]):
            raise self._diverged("the loss", trainer.global_step)
        # A checkpoint waits for its step's validation, or a continued run would never log that.
        if trainer.global_step != self._step and not compat.validation_is_due(trainer):
            self._after_step(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        # There are none if a subclass validates in its own way.
        losses = [entry["val_loss"] for entry in module.run_state.history]
        if losses and not math.isfinite(losses[-1]):
            raise self._diverged("the validation loss", trainer.global_step)
        if self.when.keep_best and losses and all(losses[-1] < earlier for earlier in losses[:-1]):
            self._save(trainer, module, self.folder.best)
        self._after_step(trainer, module)

    def on_train_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if self._saved_step != trainer.global_step:
            self._save(trainer, module, self.folder.last)

    def _after_step(self, trainer: Trainer, module: LanguageModelModule) -> None:
        step = trainer.global_step
        self._step = step
        signal_number = signal_to_any_process()
        if is_multiple(step, self.when.keep_every_n_steps):
            self._save(trainer, module, self.folder.at_step(step))
        # The last is written here, since by on_train_end weight averaging has replaced the trained weights.
        is_last = step == module.step_state.schedule.steps
        ends = is_last or signal_number or stop_reason(trainer) is not None
        if ends or is_multiple(step, self.when.every_n_train_steps):
            self._save(trainer, module, self.folder.last)
        if signal_number and not is_last:
            raise signals.Interrupted(signal_number, step)

    def _save(self, trainer: Trainer, module: LanguageModelModule, path: Path) -> None:
        if trainer.fast_dev_run:
            return
        module.run_state.clock.pause()
        weights = module.model.state_dict().values()
        finite = bool(torch.stack([local(weight).isfinite().all() for weight in weights]).all())
        if not all(gather_from_processes(finite)):
            raise self._diverged("a weight", trainer.global_step)
        for logger in trainer.loggers:  # events up to a checkpoint must be on disk before it is
            logger.save()
        contents = in_run_layout(compat.dump_checkpoint(trainer))
        left_out = leave_out_unloadable(contents)
        write_checkpoint(path, contents, trainer.global_rank)
        if path == self.folder.last:
            self._saved_step = trainer.global_step
        if left_out:
            raise UserError(
                f"{left_out[0]}, and a checkpoint with that would not load. {path} was written without it. "
                "Keep state as tensors and plain data"
            )

    def _diverged(self, what: str, step: int) -> Diverged:
        kept = "No checkpoint was due yet"
        if self._saved_step is not None:
            kept = f"The checkpoint of step {self._saved_step} is as it was"
        return Diverged(
            f"{what} is not finite at step {step}. {kept}. "
            "Try a lower --model.optim.lr (or muon_lr), or --trainer.gradient_clip_val=1"
        )
