"""Counts the tokens trained on, and the time that took."""

import time

import torch

from moe_lightning.devices.rates import wait_for


class TrainingClock:
    """Runs from a run's first batch, and stands still for validation and checkpoints."""

    def __init__(self, tokens: int = 0, seconds: float = 0.0) -> None:
        self.tokens = tokens  # of all processes, in the optimiser steps that have ended
        self.batch_tokens = 0  # of all processes, in the latest micro-batch
        self._seconds = seconds
        self._earlier_tokens = tokens  # of earlier attempts
        self._earlier_seconds = seconds
        self._device = torch.device("cpu")
        self._running_since: float | None = None
        self._tokens_of_step = 0

    @property
    def seconds(self) -> float:
        if self._running_since is None:
            return self._seconds
        return self._seconds + time.perf_counter() - self._running_since

    @property
    def attempt_tokens_per_second(self) -> float:
        tokens = self.tokens - self._earlier_tokens
        return tokens / (self.seconds - self._earlier_seconds) if tokens else 0.0

    def start_batch(self, tokens: int, device: torch.device) -> None:
        self.batch_tokens = tokens
        self._device = device
        self._tokens_of_step += tokens
        if self._running_since is None:
            self._running_since = time.perf_counter()

    def finish_step(self) -> None:
        self.tokens += self._tokens_of_step
        self._tokens_of_step = 0

    def pause(self) -> None:
        """Stand still until the next training batch."""
        if self._running_since is not None:
            wait_for(self._device)
        self._seconds = self.seconds
        self._running_since = None
