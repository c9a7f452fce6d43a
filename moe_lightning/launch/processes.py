"""A process for each run, so that runs share no memory or random state, and a crash ends only one.

This module imports no torch: a process must be told its GPUs before anything looks for them.
"""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module, util
from multiprocessing import forkserver
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import yaml

from moe_lightning import signals

LOG = "fit.log"
GRACE_SECONDS = 30  # to write a checkpoint in, once asked to stop
# Imported once for all runs, because these imports take longer than a small run does.
PRELOAD = [
    "moe_lightning.commands.fit",
    "moe_lightning.training.monitor.pictures",
    "torch._dynamo",
    "torch.utils.tensorboard",
]


@dataclass(frozen=True)
class Slot:
    """Room for one run."""

    gpus: str | None = None  # its CUDA_VISIBLE_DEVICES. None: as they are
    threads: int | None = None  # None: torch's default


def make_slots(gpus: Sequence[str], gpus_per_run: int, parallel: int) -> list[Slot]:
    """Without `gpus` to share out, the runs go wherever their settings put them."""
    threads = 1 if parallel > 1 else None
    starts = range(0, len(gpus) - gpus_per_run + 1, gpus_per_run)
    slots = [Slot(",".join(gpus[start : start + gpus_per_run]), threads) for start in starts]
    return (slots or [Slot(None, threads)]) * parallel


def run_in_process(entry: str, config: Path, folder: Path, slot: Slot, environment: dict[str, str]) -> None:
    gc.freeze()  # a collection would copy every page that it shares with the fork server
    parent = multiprocessing.parent_process()
    assert parent is not None and parent.pid is not None
    signals.exit_with_parent(parent.pid, GRACE_SECONDS)
    os.environ.clear()  # the fork server still has the environment of this process's first study
    os.environ.update(environment)
    os.environ.pop("SLURM_NTASKS", None)  # or Lightning would leave it to srun to start a run's processes
    if slot.gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = slot.gpus
    with (folder / LOG).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1, encoding="utf-8", closefd=False)
    if slot.threads is not None:
        os.environ["OMP_NUM_THREADS"] = str(slot.threads)
        import_module("torch").set_num_threads(slot.threads)
    # For a run on several devices, Lightning starts the other processes from sys.argv and __main__.
    sys.argv = ["moe-lightning", "fit", "--config", str(config)]
    sys.modules["__main__"].__spec__ = util.find_spec("moe_lightning.__main__")
    module, _, function = entry.partition(":")
    with signals.ending_on_signal():
        getattr(import_module(module), function)(sys.argv[2:], folder)


def start_fork_server() -> None:
    """It inherits that Ctrl-C is ignored, or it would print a traceback from the middle of its imports."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, handler)


def failure(folder: Path, status: int) -> str:
    """Why the run in `folder` ended without a result."""
    log = folder / LOG
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() if log.exists() else []
    if os.environ.get("MOE_LIGHTNING_DEBUG"):
        print(*lines, sep="\n", file=sys.stderr)
    if status < 0 or status > 128:
        return f"it was stopped by signal {abs(status) % 128}"
    errors = [line for line in lines if line.startswith("error: ")]
    return (errors or lines or [f"exit status {status}"])[-1].removeprefix("error: ")


class Pool:
    """Runs `entry`, a "module:function" that takes `fit`'s arguments and the run's folder."""

    def __init__(self, entry: str, slots: list[Slot], scratch: Path, forks: bool) -> None:
        self.entry = entry
        self.slots = slots
        self.scratch = scratch
        # A fork from a server that has only imported skips the imports. GPU drivers do not survive forks.
        self.context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
        if forks:
            self.context.set_forkserver_preload([*PRELOAD, entry.partition(":")[0]])
        self._running: dict[int, tuple[BaseProcess, Path]] = {}  # by slot

    @property
    def busy(self) -> set[Path]:
        return {folder for _, folder in self._running.values()}

    @property
    def sentinels(self) -> list[int]:
        return [process.sentinel for process, _ in self._running.values()]

    @property
    def has_room(self) -> bool:
        return len(self._running) < len(self.slots)

    def start(self, config: dict[str, Any], folder: Path) -> None:
        index = next(index for index in range(len(self.slots)) if index not in self._running)
        file = self.scratch / f"slot-{index}.yaml"
        file.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
        folder.mkdir(parents=True, exist_ok=True)
        arguments = self.entry, file, folder, self.slots[index], dict(os.environ)
        process = self.context.Process(target=run_in_process, args=arguments)
        if self.context.get_start_method() == "forkserver":
            start_fork_server()
        process.start()
        self._running[index] = process, folder

    def next_ended(self) -> tuple[Path, int]:
        """Wait for a run to end. Returns its folder and its exit status."""
        slots: dict[Any, int] = {process.sentinel: index for index, (process, _) in self._running.items()}
        process, folder = self._running.pop(slots[wait(list(slots))[0]])
        process.join()
        assert process.exitcode is not None
        return folder, process.exitcode

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """On exit, stop all runs. Each gets SIGTERM first, so that it writes its checkpoint."""
        try:
            yield
        finally:
            with signals.deferred():
                for process, _ in self._running.values():
                    process.terminate()
                for process, _ in self._running.values():
                    process.join(GRACE_SECONDS)
                    process.kill()
                self._running.clear()
