"""Keeps a run safe: checkpoints, signals, and a stop when the loss is no longer a number."""

import math
import signal
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from moe_lightning.errors import UserError
from moe_lightning.model.architecture import require
from moe_lightning.parallel.collectives import gather_from_processes, is_distributed, sum_over_processes
from moe_lightning.runs.checkpoint import Checkpoint, checkpoint_contents
from moe_lightning.runs.folder import RunFolder
from moe_lightning.shards import local
from moe_lightning.training import snapshots
from moe_lightning.training.clock import Clock, at_step_boundary

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are written. One always is at the end, and on SIGTERM or Ctrl-C.

    Args:
        every_n_train_steps: Optimiser steps between writes of last.ckpt. 0 or null: none in between.
        keep_best: Keep the checkpoint with the lowest validation loss as best.ckpt.
    """

    every_n_train_steps: int | None = 200
    keep_best: bool = True

    def __post_init__(self) -> None:
        require((self.every_n_train_steps or 0) >= 0, "checkpoint.every_n_train_steps must be 0 or more")


class Interrupted(Exception):
    """A signal asked the run to stop, and its checkpoint is written."""

    def __init__(self, signal_number: int, step: int) -> None:
        self.signal_number = signal_number
        self.step = step


class Diverged(UserError):
    """The loss or a weight is no longer finite."""

    exit_status = 3


class Keeper(Callback):
    """`record` is what a checkpoint says of the run's settings and data; `resume` is where it left off."""

    def __init__(
        self,
        folder: RunFolder,
        config: CheckpointConfig,
        clock: Clock,
        record: dict[str, Any],
        resume: Checkpoint | None,
    ) -> None:
        self.folder = folder
        self.config = config
        self.clock = clock
        self.record = record
        self.resume = resume
        self.earlier = (resume and resume.training) or {}
        self.saved_step = resume.step if resume else None
        self.history: list[dict[str, Any]] = list(self.earlier.get("history", []))
        self._signal = 0
        self._handlers: dict[int, Any] = {}

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if self.resume is None:
            return
        snapshots.start_at_step(trainer, self.resume.step)
        if self.earlier["precision"]:
            trainer.precision_plugin.load_state_dict(self.earlier["precision"])
        for callback in trainer.callbacks:
            if state := self.earlier["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if self.resume is not None:
            snapshots.restore_optimizer(module.model, trainer.optimizers[0], self.resume)
        self.resume = module.start_from = None  # lets go of the mapped file, which is about to be replaced
        gather_from_processes(None)  # and not before every process has read it
        if trainer.is_global_zero:
            snapshots.tidy(self.folder.checkpoints)
        # Lightning's SIGTERM handling runs a collective inside the handler, which can hang, and another
        # before every batch. Ours only sets a flag.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}

    def _on_signal(self, number: int, _: Any) -> None:
        if number == self._signal == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._signal = number

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not at_step_boundary(trainer, batch_idx):
            return
        step, report = trainer.global_step, module.report
        if report is not None and not math.isfinite(report.scalars["train/objective"]):
            raise self._diverged("the loss", step)
        if step == trainer.max_steps:
            trainer.val_check_batch = 1  # validate now, whatever the interval
        # A checkpoint waits for its step's validation, or a continued run would never log that.
        every = trainer.val_check_batch
        if not (trainer.enable_validation and every and step * trainer.accumulate_grad_batches % every == 0):
            self._after_step(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        step, loss = trainer.global_step, module.validation["val_loss"]
        if not math.isfinite(loss):
            raise self._diverged("the validation loss", step)
        is_best = all(loss < entry["val_loss"] for entry in self.history)
        tokens = step * self.clock.tokens_per_step
        self.history.append(
            {"step": step, "tokens": tokens, "train_seconds": self.clock.seconds, "val_loss": loss}
        )
        if is_best and self.config.keep_best:
            self._save(trainer, module, self.folder.best)
        self._after_step(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self.saved_step != trainer.global_step:
            self._save(trainer, module, self.folder.last)

    def restore_signals(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _after_step(self, trainer: Trainer, module: Any) -> None:
        step, every = trainer.global_step, self.config.every_n_train_steps
        if step == trainer.max_steps:
            return
        stop = self._signal
        if is_distributed():  # a signal may have reached one process alone
            asked = sum_over_processes(torch.tensor([stop == number for number in STOP_SIGNALS]).long())
            stop = STOP_SIGNALS[int(asked.argmax())] if asked.any() else 0
        if stop or (every and step % every == 0):
            self._save(trainer, module, self.folder.last)
        if stop:
            raise Interrupted(stop, step)

    def _save(self, trainer: Any, module: Any, path: Path) -> None:
        self.clock.pause()
        step, weights = trainer.global_step, module.model.state_dict()
        finite = bool(torch.stack([local(weight).isfinite().all() for weight in weights.values()]).all())
        if not all(gather_from_processes(finite)):
            raise self._diverged("a weight", step)
        for logger in trainer.loggers:  # events up to a checkpoint must be on disk before it is
            logger.save()
        training = {
            **self.record,
            "train_seconds": self.clock.seconds,
            "history": self.history,
            "validation": module.validation,
            "data_cursor": trainer.datamodule.state_dict(),
            "precision": trainer.precision_plugin.state_dict(),
            "callbacks": {c.state_key: state for c in trainer.callbacks if (state := c.state_dict())},
        }
        moments = snapshots.optimizer_state(module.model, trainer.optimizers[0])
        tokenizer = trainer.datamodule.text_tokenizer.to_dict()
        contents = checkpoint_contents(module.arch, tokenizer, weights, step, moments, training)
        snapshots.save(path, contents, trainer.global_rank)
        if path == self.folder.last:
            self.saved_step = step

    def _diverged(self, what: str, step: int) -> Diverged:
        kept = (
            "No checkpoint was due yet"
            if self.saved_step is None
            else f"The checkpoint of step {self.saved_step} is as it was"
        )
        return Diverged(
            f"{what} is not finite at step {step}. {kept}. "
            "Try a lower --model.optim.lr (or muon_lr), or --trainer.gradient_clip_val=1"
        )
