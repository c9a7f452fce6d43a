"""Counts the tokens trained on, and the time that took."""

import time

import torch


class TrainingClock:
    """Runs from a run's first batch, and stands still for validation and checkpoints."""

    def __init__(self, tokens: int = 0, seconds: float = 0.0) -> None:
        self.tokens = tokens  # of all processes, in the optimiser steps that have ended
        self._seconds = seconds
        self._running_since: float | None = None
        self._tokens_of_step = 0

    @property
    def seconds(self) -> float:
        if self._running_since is None:
            return self._seconds
        return self._seconds + time.perf_counter() - self._running_since

    def start_batch(self, tokens: int) -> None:
        self._tokens_of_step += tokens
        if self._running_since is None:
            self._running_since = time.perf_counter()

    def finish_step(self) -> None:
        self.tokens += self._tokens_of_step
        self._tokens_of_step = 0

    def pause(self) -> None:
        """Stand still until the next training batch."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._seconds = self.seconds
        self._running_since = None
