"""Counts the tokens trained on, and the time that took."""

import time
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer


def at_step_boundary(trainer: Trainer, batch_idx: int) -> bool:
    """At the end of a batch: whether the optimiser has just stepped."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0


class Clock(Callback):
    """Runs from a run's first batch, and stands still for validation and checkpoints."""

    def __init__(self, tokens_per_step: int, seconds: float = 0.0) -> None:
        self.tokens_per_step = tokens_per_step
        self._seconds = seconds
        self._since: float | None = None

    @property
    def seconds(self) -> float:
        return self._seconds + (0.0 if self._since is None else time.perf_counter() - self._since)

    def pause(self) -> None:
        """Until the next training batch."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._seconds, self._since = self.seconds, None

    def on_train_batch_start(self, *_: Any) -> None:
        if self._since is None:
            self._since = time.perf_counter()

    def on_validation_start(self, *_: Any) -> None:
        self.pause()

    def on_train_end(self, *_: Any) -> None:
        self.pause()
