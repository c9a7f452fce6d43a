"""Sends runs to SLURM as job arrays, through submitit, and waits for them.

A job is one task on one node, which trains or times as the local launcher does. Jobs outlive the command.
Each is named after its work before it is submitted, so the queue itself says what has been sent.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_lightning import signals
from moe_lightning.errors import UserError
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.prices import read_prices
from moe_lightning.launch.processes import Slot
from moe_lightning.launch.runner import LocalLauncher, Ready, unfinished
from moe_lightning.launch.turns import Timing
from moe_lightning.runs.atomic import write_text
from moe_lightning.runs.folder import RunFolder

FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 1.0, 60.0
LEDGER = "sent.json"  # by the path of each job's work: the name of its array, and its index there
MAX_ARRAY = 1000  # SLURM's default limit
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE"}
NOT_ITS_FAULT = {"PREEMPTED", "NODE_FAIL", "BOOT_FAIL"}  # where the site does not requeue these, we resubmit


@dataclass(frozen=True)
class SlurmConfig:
    """What each job asks for under --launcher=slurm. null: the site's default.

    Args:
        partition: As sbatch's --partition.
        account: As sbatch's --account.
        qos: As sbatch's --qos.
        constraint: As sbatch's --constraint. Where nodes differ, choose one kind, or times do not compare.
        minutes: A job's time limit. A longer run writes its checkpoint, is requeued, and continues.
        cpus: Cores of each job, which its processes share as threads.
        gpus: GPUs of each job. null: trainer.devices if trainer.accelerator is cuda or gpu, otherwise none.
        memory_gb: Memory of each job.
        at_once: The most jobs of an array that run together.
        setup: Shell lines to run first in each job, such as `module load cuda`.
        options: Any other of sbatch's options, by its long name.
    """

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    minutes: int = 60
    cpus: int = 1
    gpus: int | None = None
    memory_gb: float | None = None
    at_once: int = 256
    setup: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, least in {"minutes": 3, "cpus": 1, "gpus": 0, "memory_gb": 0.001, "at_once": 1}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise UserError(f"slurm.{name} must be at least {least}, not {value}")
        ours = {
            "array",
            "job-name",
            "nodes",
            "ntasks",
            "ntasks-per-node",
            "output",
            "error",
            "signal",
            "time",
        }
        for name in ours & {name.replace("_", "-") for name in self.options}:
            raise UserError(f"slurm.options cannot set {name}, which the study sets. Leave it out")

    def parameters(self) -> dict[str, Any]:
        """In submitit's words."""
        warning = min(300, 20 * self.minutes)  # SLURM may send it up to a minute early
        return {
            **{name: getattr(self, name) for name in ("partition", "account", "qos", "constraint", "setup")},
            "time": self.minutes,
            "cpus_per_task": self.cpus,
            "gpus_per_node": self.gpus or None,
            "mem": self.memory_gb and f"{round(1024 * self.memory_gb)}M",
            "array_parallelism": self.at_once,
            "stderr_to_stdout": True,
            "wckey": None,
            "additional_parameters": {"signal": f"USR1@{warning}", "requeue": True, **self.options},
        }


@dataclass(frozen=True)
class Job:
    """One run to train, or with `timing` several to time."""

    runs: dict[str, PlannedRun]
    path: Path  # the run's folder, or the file of prices
    timing: Timing | None = None

    @property
    def is_done(self) -> bool:
        if self.timing is not None:
            return self.runs.keys() <= read_prices(self.path).keys()
        return all(run.has_ended for run in self.runs.values())

    def __call__(self, entry: str, threads: int, error: Path) -> None:
        """On the node. After pre-emption SLURM requeues the job itself. SIGUSR1 warns of the time limit."""
        checkpoint = RunFolder(self.path).last
        before = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        with signals.ending_on_signal(), tempfile.TemporaryDirectory(prefix="moe-lightning-") as scratch:
            launcher = LocalLauncher(entry, [Slot(threads=threads)], Path(scratch), forks=False)
            try:
                if self.timing is None:
                    list(launcher.train(self.runs.values))
                elif not self.is_done:
                    launcher.time(self.runs, self.path, self.timing)
            except UserError as failed:
                write_text(error, str(failed))
                raise SystemExit(f"error: {failed}") from None
            except signals.Interrupted as stop:
                if stop.number == signal.SIGUSR1 and not self.is_done:
                    if checkpoint.exists() and checkpoint.stat().st_mtime_ns != before:
                        with signals.deferred():
                            slurm("scontrol", "requeue", os.environ["SLURM_JOB_ID"])
                    else:
                        write_text(
                            error,
                            "a job's time ran out before it had anything to keep. Raise --slurm.minutes",
                        )
                raise


def slurm(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(
            f"{command[0]} failed: {' '.join(done.stderr.split())}\nAny jobs go on. Repeat the command"
        )
    return done.stdout


def read_ledger(folder: Path) -> dict[str, list[Any]]:
    file = folder / LEDGER
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}


def queued(folder: Path) -> dict[str, str]:
    """Jobs' states, from squeue, since a site may have no accounting. It soon forgets an ended job."""
    if not (sent := read_ledger(folder)):
        return {}
    names = ",".join({name for name, _ in sent.values()})
    listing = slurm(
        "squeue", "--noheader", "--array", "--all", "--states=all", f"--name={names}", "--format=%j %K %T"
    )
    states = {(name, index): state for name, index, state in map(str.split, listing.splitlines())}
    # submitit sends a single job as no array.
    found = {
        key: states.get((name, str(index)), states.get((name, "N/A"))) for key, (name, index) in sent.items()
    }
    return {key: state for key, state in found.items() if state}


def has_jobs(folder: Path) -> bool:
    return bool(shutil.which("squeue") and set(queued(folder).values()) - ENDED - NOT_ITS_FAULT)


class SlurmLauncher:
    """`folder` gets the jobs' scripts and logs. The nodes must see it, and the working folder, as we do."""

    def __init__(self, entry: str, config: SlurmConfig, folder: Path, processes: int = 1) -> None:
        try:
            import submitit
        except ImportError:
            raise UserError('--launcher=slurm needs submitit: pip install "moe-lightning[slurm]"') from None
        if submitit.SlurmExecutor.affinity() < 0:
            raise UserError("--launcher=slurm finds no srun. Run it on a cluster's login node")
        self.entry, self.config, self.folder = entry, config, folder.absolute()
        self.threads = max(1, config.cpus // processes)

    def train(self, ready: Ready) -> Iterator[PlannedRun]:
        for job in self._see_through(lambda: [Job({"": run}, run.path) for run in unfinished(ready)]):
            yield job.runs[""]

    def time(self, runs: Mapping[str, PlannedRun], file: Path, timing: Timing) -> None:
        job = Job(dict(runs), file, timing)
        list(self._see_through(lambda: [] if job.is_done else [job]))

    def _key(self, job: Job) -> str:
        return os.path.relpath(job.path, self.folder)

    def _error_file(self, name: str, index: int) -> Path:
        return self.folder / f"{name}-{index}.error"

    def _see_through(self, wanted: Callable[[], list[Job]]) -> Iterator[Job]:
        """Send what the queue does not hold, until all is done. What failed earlier is sent again."""
        watched: dict[str, Job] = {}
        pause = FIRST_POLL_SECONDS
        while watched or wanted():
            states = queued(self.folder)  # before the folders are read: a job may end in between
            for key in [key for key, job in watched.items() if job.is_done]:
                pause = FIRST_POLL_SECONDS
                yield watched.pop(key)
            jobs, to_send = {self._key(job): job for job in wanted()}, []
            for key, job in jobs.items():
                state = states.get(key)
                if key in watched and (state is None or state in ENDED):
                    raise self._failure(key, state)
                if state is None or state in ENDED | NOT_ITS_FAULT:
                    to_send.append(job)
            for start in range(0, len(to_send), MAX_ARRAY):
                self._submit(to_send[start : start + MAX_ARRAY])
            if jobs.keys() - watched.keys():
                print(
                    f"{len(jobs)} in SLURM's queue, {len(to_send)} of them sent now. They go on after Ctrl-C",
                    file=sys.stderr,
                    flush=True,
                )
            watched |= jobs
            time.sleep(pause if watched else 0)
            pause = min(LAST_POLL_SECONDS, 1.1 * pause)

    def _submit(self, jobs: Iterable[Job]) -> None:
        import submitit

        name, sent = f"moe-{uuid.uuid4().hex[:12]}", read_ledger(self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        executor = submitit.SlurmExecutor(self.folder)
        executor.update_parameters(job_name=name, **self.config.parameters())
        try:
            with signals.deferred(), executor.batch():
                for index, job in enumerate(jobs):
                    executor.submit(job, self.entry, self.threads, self._error_file(name, index))
                    sent[self._key(job)] = [name, index]
                write_text(self.folder / LEDGER, json.dumps(sent, indent=1) + "\n")
        except submitit.core.utils.FailedJobError as error:
            reason = " ".join(str(error).split())
            raise UserError(f"SLURM refused the jobs: {reason}\nChange the --slurm.* settings") from None

    def _failure(self, key: str, state: str | None) -> UserError:
        error = self._error_file(*read_ledger(self.folder)[key])
        if error.exists():
            return UserError(error.read_text(encoding="utf-8"))
        work, how = os.path.normpath(self.folder / key), f" as {state}" * bool(state)
        return UserError(
            f"the job for {work} ended{how} without a result\n"
            f"Its log is in {self.folder}. The other jobs go on, and the same command sends it again"
        )
