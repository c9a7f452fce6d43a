"""The callback with which a run waits for its turn to be timed. `turns.py` gives out the turns."""

import socket
import sys
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from moe_lightning.launch.timer import time_when_idle

LOOPBACK = "127.0.0.1"


class TakeTurns(Callback):
    """Lets the run take steps only when the timer, which listens on a loopback `port`, says so.

    The two exchange lines of text. The run first sends its number of processes. For each turn the timer
    sends a number of untimed steps and a number of timed steps, and the run takes them and answers with the
    seconds of the timed ones. When the timer closes the connection, the run ends.

    Each process of a run has its own connection, since one that waited in a collective would keep its device
    busy during the other runs' turns.
    """

    def __init__(self, port: int) -> None:
        self.port = port

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        with socket.create_connection((LOOPBACK, self.port)) as connection:
            self._timer = connection.makefile("rw", encoding="ascii")  # which keeps the connection open
        self._step = trainer.global_step
        self._answer_and_wait(trainer.world_size)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if trainer.global_step == self._step:  # gradients are still being accumulated
            return
        self._step = trainer.global_step
        if self._step == self._last_untimed_step:
            self._started_at = time_when_idle(module.device)
        elif self._step == self._last_timed_step:
            self._answer_and_wait(time_when_idle(module.device) - self._started_at)

    def _answer_and_wait(self, answer: float) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # the next run needs the memory for its activations
        print(answer, file=self._timer, flush=True)
        request = self._timer.readline()
        if not request:
            sys.exit(0)
        untimed_steps, timed_steps = map(int, request.split())
        self._last_untimed_step = self._step + untimed_steps
        self._last_timed_step = self._last_untimed_step + timed_steps
