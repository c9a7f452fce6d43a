"""Callbacks that tests name in `--trainer.callbacks`, to watch a run or to make something happen to it."""

import itertools
import json
import os
import resource
import signal
import subprocess
import time

import torch
from lightning.pytorch import Callback

from moe_lightning import signals
from moe_lightning.data.tokenize.encoding import Encoder
from moe_lightning.shards import whole


def use(callback, **arguments):
    return "--trainer.callbacks+=" + json.dumps(
        {"class_path": f"tests.callbacks.{callback}", "init_args": arguments}
    )


class Record(Callback):
    """Saves each step's whole gradients and its report."""

    def __init__(self, path: str):
        self.path, self.steps = path, []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            gradients = {name: whole(p.grad).cpu().clone() for name, p in module.model.named_parameters()}
            report = module.step_state.report
            self.steps.append({"gradients": gradients, "scalars": report.scalars, "usage": report.usage})

    def on_train_end(self, trainer, module):
        if trainer.is_global_zero:
            torch.save(self.steps, self.path)


def send(number, group=True):
    """From outside, as a scheduler would: loader workers obey a SIGTERM from their own parent."""
    target = -os.getpgrp() if group else os.getpid()
    subprocess.run(["bash", "-c", f"kill -{number:d} -- {target}"], start_new_session=True, check=True)


class Signal(Callback):
    """Signals `rank` (or each process) and its `group`, the first time that `hook` is called in `step`."""

    def __init__(
        self,
        name: str,
        step: int,
        rank: int | None = None,
        group: bool = True,
        hook: str = "on_train_batch_start",
        times: int = 1,
    ):
        def once(trainer, *_, **__):
            nonlocal times
            has_stepped = hook.startswith(("on_validation", "on_save", "on_train_end"))
            while (
                times
                and trainer.global_step + (not has_stepped) == step
                and rank in (None, trainer.global_rank)
            ):
                times -= 1
                send(getattr(signal, name), group)

        setattr(self, hook, once)


class SignalWhenMade(Callback):
    """Signals while the settings are read, and then swallows the exception as a careless library would."""

    def __init__(self, name: str, swallows: bool = False):
        try:
            send(getattr(signal, name))
        except BaseException:
            if not swallows:
                raise
        time.sleep(600)


class AwaitScheduler(Callback):
    """Each attempt of a SLURM job waits for a signal in the next of `steps`. 0: while settings are read."""

    def __init__(self, steps: list[int]):
        self.step = dict(enumerate(steps)).get(int(os.environ.get("SLURM_RESTART_COUNT", 0)))
        self.wait(0)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.wait(trainer.global_step + 1)

    def wait(self, step):
        if step == self.step:
            print(f"waiting in step {step}", flush=True)
            while not signals.received():
                time.sleep(0.05)


class Heartbeat(Callback):
    """Says who the processes are, and when each step begins."""

    def on_train_start(self, trainer, module):
        os.write(1, f"process {os.getpid()} is here\n".encode())

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.is_global_zero and batch_idx % trainer.accumulate_grad_batches == 0:
            os.write(1, f"heartbeat {trainer.global_step + 1}\n".encode())


class SignalInTokenising(Callback):
    """Says how many batches are tokenised, and sends SIGUSR1 at the start of `batch`."""

    def __init__(self, batch: int | None = None):
        encode, count = Encoder.encode, itertools.count(1)

        def counted(encoder, pieces):
            if next(count) == batch:
                send(signal.SIGUSR1)
            os.write(1, b"tokenised a batch\n")
            return encode(encoder, pieces)

        Encoder.encode = counted


class KillInWrite(Callback):
    """From `step` on, `rank` dies by SIGKILL halfway through a checkpoint file."""

    def __init__(self, step: int, rank: int = 0):
        self.step, self.rank = step, rank

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step + 1 == self.step and trainer.global_rank == self.rank:
            torch.save = self.die

    def die(self, contents, file):
        torch.serialization.save(contents, file)
        file.truncate(file.tell() // 2)
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)


class FillDisk(Callback):
    """From `step` on, no file may grow past `size` bytes."""

    def __init__(self, step: int, size: int):
        self.step, self.size = step, size

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step + 1 == self.step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.size, self.size))


class Poison(Callback):
    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step + 1 == self.step:
            module.model.final_norm.weight.data.fill_(float("nan"))


class Shun(Callback):
    """Keeps all tokens away from the last `experts` experts."""

    def __init__(self, experts: int):
        self.experts = experts

    def on_train_start(self, trainer, module):
        for layer in module.model.moe_layers():
            layer.router.selection_bias[-self.experts :] = -10


class Spy(Callback):
    """Keeps the latest run in its class, for a test in the same process. As a clock, it counts batches."""

    def on_train_start(self, trainer, module):
        Spy.trainer, Spy.batches = trainer, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        Spy.batches.append(batch["input_ids"].tolist())
        Spy.detected_anomalies = torch.is_anomaly_enabled()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        Spy.gradients = [parameter.grad for parameter in module.parameters()]

    def setup(self, trainer, module, stage):
        Spy.trainer, Spy.batches = trainer, []

    @staticmethod
    def monotonic():
        return len(Spy.batches)


class ScoreSome(Callback):
    """Leaves unscored a number of tokens that differs from window to window, often all of them."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        kept = batch["input_ids"].sum(-1, keepdim=True) % 40 - 24
        batch["targets"][torch.arange(batch["targets"].shape[1]) >= kept] = -100
