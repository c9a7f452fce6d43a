"""A process for each run, so that runs share no memory or random state, and a crash ends only one."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from multiprocessing import connection, forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import yaml

from moe_lightning import signals
from moe_lightning.startup import first_imports

LOG = "fit.log"
STOP_SECONDS = 300.0  # how long runs may take to write their checkpoints, once they are told to stop
ORPHAN_SECONDS = 30  # the same for a run whose study has died, which nobody is there to hurry
PRELOAD = ["moe_lightning.launch.preload"]  # importing takes longer than a small run

# It trains one run, given `fit`'s arguments and the run's folder. It must be defined at a module's top level.
Train = Callable[[list[str], Path], None]


@dataclass(frozen=True)
class Slot:
    """The devices and threads that one run may use."""

    gpus: str | None = None  # the run's CUDA_VISIBLE_DEVICES, or None to leave that variable as it is
    threads: int | None = None  # None leaves the number to torch


def make_slots(gpus: Sequence[str], gpus_per_run: int, parallel: int) -> list[Slot]:
    """Share out `gpus`, with `parallel` runs on each share. Without any, the runs' settings place them."""
    threads = 1 if parallel > 1 else None
    slots = []
    for index in range(len(gpus) // gpus_per_run):
        share = gpus[index * gpus_per_run : (index + 1) * gpus_per_run]
        slots.append(Slot(",".join(share), threads))
    if not slots:
        slots.append(Slot(None, threads))
    return slots * parallel


class RunningProcess(NamedTuple):
    process: BaseProcess
    folder: Path


class Pool:
    """Calls `train` for each run in a process of its own, with at most one run in each slot.

    With `forks` a process is forked from a server that has done nothing but import, which saves the time of
    the imports. GPU drivers do not survive a fork, so that is for runs on the CPU only.
    """

    def __init__(
        self, train: Train, slots: list[Slot], scratch: Path, forks: bool, stop_seconds: float = STOP_SECONDS
    ) -> None:
        self.train = train
        self.slots = slots
        self.scratch = scratch
        self.forks = forks
        self.stop_seconds = stop_seconds
        self.context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
        if forks:
            self.context.set_forkserver_preload([*PRELOAD, self.train.__module__])
        self._running: dict[int, RunningProcess] = {}  # by the index of the slot

    @property
    def sentinels(self) -> list[int]:
        """Handles for `multiprocessing.connection.wait`, each of which becomes ready when a run ends."""
        return [running.process.sentinel for running in self._running.values()]

    @property
    def has_free_slot(self) -> bool:
        return len(self._running) < len(self.slots)

    def start(self, config: dict[str, Any], folder: Path) -> None:
        """Start a run in a free slot. Its output goes to the log in `folder`."""
        index = next(index for index in range(len(self.slots)) if index not in self._running)
        config_file = self.scratch / f"slot-{index}.yaml"
        config_file.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
        folder.mkdir(parents=True, exist_ok=True)
        process = self.context.Process(
            target=_process_main,
            kwargs={
                "pickled_train": pickle.dumps(self.train),
                "config_file": config_file,
                "folder": folder,
                "slot": self.slots[index],
                "environment": dict(os.environ),
                "parent_pid": os.getpid(),
            },
        )
        with _main_module_hidden():
            if self.forks:
                _start_fork_server()
            process.start()
        self._running[index] = RunningProcess(process, folder)

    def wait_for_one(self) -> tuple[Path, int]:
        """Wait for any run to end, and return its folder and its exit status."""
        ended = connection.wait(self.sentinels)[0]
        index = next(index for index, running in self._running.items() if running.process.sentinel == ended)
        process, folder = self._running.pop(index)
        process.join()
        assert process.exitcode is not None
        return folder, process.exitcode

    def close(self) -> None:
        """Stop all runs. Each gets SIGTERM first, so that it writes its checkpoint."""
        with signals.deferred():
            for process, _ in self._running.values():
                process.terminate()
            deadline = time.monotonic() + self.stop_seconds
            for process, _ in self._running.values():
                process.join(max(0, deadline - time.monotonic()))
                process.kill()
            self._running.clear()


def failure_reason(folder: Path, status: int) -> str:
    """Why the run in `folder` ended without a result, from its exit status and its log."""
    log = folder / LOG
    lines = []
    if log.exists():
        lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    if os.environ.get("MOE_LIGHTNING_DEBUG"):
        print(*lines, sep="\n", file=sys.stderr)
    if status < 0:  # the signal killed it
        return f"it was stopped by signal {-status}"
    if status > 128:  # it handled the signal, and exited
        return f"it was stopped by signal {status - 128}"
    errors = [line for line in lines if line.startswith("error: ")]
    if errors:
        return errors[-1].removeprefix("error: ")
    if lines:
        return lines[-1]
    return f"exit status {status}"


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """multiprocessing would run the caller's script again in each process, and so start the study again."""
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def _start_fork_server() -> None:
    """Start it with Ctrl-C ignored, or Ctrl-C would print a traceback from the middle of its imports."""
    if threading.current_thread() is not threading.main_thread():
        return  # only the main thread may set a handler, and the first process starts the server anyway
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, handler)


def _process_main(
    pickled_train: bytes,
    config_file: Path,
    folder: Path,
    slot: Slot,
    environment: dict[str, str],
    parent_pid: int,
) -> None:
    """What a run's process does.

    It must be told its GPUs before anything looks for them. So this module imports no torch at its top, and
    `train` is unpickled, which imports its module, only once the environment is set.
    """
    gc.freeze()  # a garbage collection would copy every page that is shared with the fork server
    signals.exit_with_parent(parent_pid, ORPHAN_SECONDS)
    _set_environment(environment, slot)
    _redirect_output(folder / LOG)
    arguments = ["--config", str(config_file)]
    _pose_as_fit_command(arguments)
    with signals.ending_on_signal():
        with first_imports():
            train = pickle.loads(pickled_train)
        if slot.threads is not None:
            import torch

            torch.set_num_threads(slot.threads)  # the fork server's torch has already read OMP_NUM_THREADS
        train(arguments, folder)


def _set_environment(environment: dict[str, str], slot: Slot) -> None:
    os.environ.clear()  # the fork server still has the environment from when it was started
    os.environ.update(environment)
    os.environ.pop("SLURM_NTASKS", None)  # or Lightning would expect srun to start a run's other processes
    if slot.gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = slot.gpus
    if slot.threads is not None:
        os.environ["OMP_NUM_THREADS"] = str(slot.threads)


def _redirect_output(log_file: Path) -> None:
    """Append standard output and standard error to a file, also that of C libraries and child processes."""
    with log_file.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout = os.fdopen(1, "w", buffering=1, encoding="utf-8", closefd=False)
    sys.stderr = sys.stdout


def _pose_as_fit_command(arguments: list[str]) -> None:
    """Lightning starts a run's other processes with the command that it finds in sys.argv and __main__."""
    sys.argv = ["moe-lightning", "fit", *arguments]
    sys.modules["__main__"].__spec__ = ModuleSpec("moe_lightning.__main__", loader=None)
