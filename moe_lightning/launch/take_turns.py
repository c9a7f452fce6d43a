"""Lets another process say when a run may step, so that several runs can be timed in turns."""

import socket
import sys
import time
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from moe_lightning.training.module import LanguageModelModule


class TakeTurns(Callback):
    """Waits on a loopback `port` for a line with two numbers: steps to settle in, and steps to time. It takes
    them, answers with a line of seconds, and waits again. When the other side hangs up, the run ends.

    Every process of a run waits there: one that waited in a collective would keep its device busy.
    """

    def __init__(self, port: int) -> None:
        self.port = port

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            self._lines = connection.makefile("rw", encoding="ascii")
        self._step = trainer.global_step
        self._answer_and_wait(trainer.world_size)

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if trainer.global_step == self._step:  # a micro-batch
            return
        self._step = trainer.global_step
        if self._step in (self._first, self._last) and module.device.type != "cpu":
            torch.accelerator.synchronize()
        if self._step == self._first:
            self._since = time.perf_counter()
        elif self._step == self._last:
            self._answer_and_wait(time.perf_counter() - self._since)

    def _answer_and_wait(self, answer: float) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # the next run needs room for its activations
        print(answer, file=self._lines, flush=True)
        if not (order := self._lines.readline()):
            sys.exit(0)
        settling, timed = map(int, order.split())
        self._first, self._last = self._step + settling, self._step + settling + timed
