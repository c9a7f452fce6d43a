"""The launcher for a cluster: it sends runs to SLURM as job arrays, through submitit, and waits for them.

A job is one task on one node, where it trains or times through the local launcher. Jobs outlive the command.
A ledger records each job's name before it is submitted, so a later command can find it in the queue.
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
from typing import Any, NamedTuple, TypeVar

from moe_lightning import signals
from moe_lightning.errors import UserError
from moe_lightning.launch.launcher import LocalLauncher, Ready, unfinished
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.prices import read_prices
from moe_lightning.launch.processes import Slot, Train
from moe_lightning.launch.turns import Timing
from moe_lightning.runs.atomic import write_text
from moe_lightning.runs.folder import RunFolder

MIN_POLL_SECONDS = 1.0
MAX_POLL_SECONDS = 60.0
POLL_GROWTH = 1.1  # the pause between two looks at the queue grows by this factor while no job ends
LEDGER = "sent.json"
MAX_ARRAY_SIZE = 1000  # SLURM's default limit
ENDED_STATES = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE"}
# The cluster has ended such a job, and has not requeued it. It is submitted again.
EVICTED_STATES = {"PREEMPTED", "NODE_FAIL", "BOOT_FAIL"}
# The launcher sets these of sbatch's options itself.
RESERVED_OPTIONS = {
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


@dataclass(frozen=True)
class SlurmConfig:
    """What each job asks for under --launcher=slurm. A setting that is null takes the site's default.

    Args:
        partition: The value of sbatch's --partition.
        account: The value of sbatch's --account.
        qos: The value of sbatch's --qos.
        constraint: The value of sbatch's --constraint. If the nodes differ, choose one kind of node, since
            times from different kinds cannot be compared.
        minutes: A job's time limit. A run that takes longer writes a checkpoint, is requeued, and continues.
        cpus: The number of cores for each job. Its processes share them as threads.
        gpus: The number of GPUs for each job. By default it is trainer.devices if trainer.accelerator is
            cuda or gpu, and otherwise 0.
        memory_gb: The memory for each job, in GiB.
        at_once: The largest number of an array's jobs that run at the same time.
        setup: Shell commands that each job runs first, such as `module load cuda`.
        options: Any other options for sbatch, by their long names.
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
        minimums = {"minutes": 3, "cpus": 1, "gpus": 0, "memory_gb": 0.001, "at_once": 1}
        for name, minimum in minimums.items():
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise UserError(f"slurm.{name} must be at least {minimum}, not {value}")
        for name in self.options:
            option = name.replace("_", "-")
            if option in RESERVED_OPTIONS:
                raise UserError(f"slurm.options cannot set {option}, because the study sets it. Leave it out")

    def submitit_parameters(self) -> dict[str, Any]:
        # The warning comes a third of the time limit ahead, and five minutes at most.
        # SLURM may send it up to a minute earlier than that.
        warning_seconds = min(300, 60 * self.minutes // 3)
        memory = None if self.memory_gb is None else f"{round(1024 * self.memory_gb)}M"
        return {
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "constraint": self.constraint,
            "setup": self.setup,
            "time": self.minutes,
            "cpus_per_task": self.cpus,
            "gpus_per_node": self.gpus or None,
            "mem": memory,
            "array_parallelism": self.at_once,
            "stderr_to_stdout": True,
            "wckey": None,
            "additional_parameters": {"signal": f"USR1@{warning_seconds}", "requeue": True, **self.options},
        }


@dataclass(frozen=True)
class TrainingJob:
    """Trains one run."""

    run: PlannedRun

    @property
    def path(self) -> Path:
        return self.run.path

    @property
    def is_done(self) -> bool:
        return self.run.has_ended

    def last_saved(self) -> int | None:
        """When the job last saved work that it could continue from, or None if it never has."""
        checkpoint = RunFolder(self.run.path).last
        return checkpoint.stat().st_mtime_ns if checkpoint.exists() else None

    def execute(self, launcher: LocalLauncher) -> None:
        list(launcher.train(lambda: [self.run]))


@dataclass(frozen=True)
class TimingJob:
    """Times the steps of several runs, and adds their prices to the file at `path`."""

    runs: dict[str, PlannedRun]
    path: Path
    timing: Timing

    @property
    def is_done(self) -> bool:
        prices = read_prices(self.path)
        return all(name in prices for name in self.runs)

    def last_saved(self) -> int | None:
        """A timing cannot be continued, so it saves nothing before its end."""
        return None

    def execute(self, launcher: LocalLauncher) -> None:
        if not self.is_done:
            launcher.time(self.runs, self.path, self.timing)


Job = TrainingJob | TimingJob
SomeJob = TypeVar("SomeJob", TrainingJob, TimingJob)


def run_on_node(job: Job, train: Train, threads: int, error_file: Path) -> None:
    """What SLURM runs. The reason for a failure goes to `error_file`, where the waiting command reads it.

    SIGUSR1 warns of the time limit, and the job then requeues itself. After pre-emption SLURM requeues it.
    """
    saved_at_start = job.last_saved()
    with signals.ending_on_signal(), tempfile.TemporaryDirectory(prefix="moe-lightning-") as scratch:
        try:
            job.execute(LocalLauncher(train, [Slot(threads=threads)], Path(scratch), forks=False))
        except UserError as error:
            write_text(error_file, str(error))
            raise SystemExit(f"error: {error}") from None
        except signals.Interrupted as stop:
            if stop.number != signal.SIGUSR1 or job.is_done:
                raise
            if job.last_saved() == saved_at_start:  # so it would be requeued for ever
                reason = "a job reached its time limit before it could save any work. Raise --slurm.minutes"
                write_text(error_file, reason)
            else:
                with signals.deferred():
                    run_slurm_command("scontrol", "requeue", own_job_id())
            raise


def own_job_id() -> str:
    """The id of this job alone. One job of an array has the array's id as its SLURM_JOB_ID."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def run_slurm_command(*command: str) -> str:
    """Run one of SLURM's commands, and return what it printed."""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        reason = " ".join(result.stderr.split())
        raise UserError(f"{command[0]} failed: {reason}\nSubmitted jobs keep running. Repeat the command")
    return result.stdout


class Submission(NamedTuple):
    """Where a job is in the queue."""

    array_name: str
    array_index: int


def read_ledger(folder: Path) -> dict[str, Submission]:
    """The latest submission of each job. A job's key is the path of its result, relative to `folder`."""
    file = folder / LEDGER
    if not file.exists():
        return {}
    stored = json.loads(file.read_text(encoding="utf-8"))
    return {key: Submission(*fields) for key, fields in stored.items()}


def job_states(folder: Path) -> dict[str, str]:
    """The state of each job in the ledger, by its key. SLURM soon forgets a job that has ended.

    They come from squeue and not from sacct, since a site may have no accounting.
    """
    ledger = read_ledger(folder)
    if not ledger:
        return {}
    names = ",".join({submission.array_name for submission in ledger.values()})
    listing = run_slurm_command(
        "squeue", "--noheader", "--array", "--all", "--states=all", f"--name={names}", "--format=%j %K %T"
    )
    queue = {}
    for line in listing.splitlines():
        name, index, state = line.split()
        if index == "N/A":  # submitit sends a single job without an array
            index = "0"
        queue[name, index] = state
    states = {}
    for key, submission in ledger.items():
        place = (submission.array_name, str(submission.array_index))
        if place in queue:
            states[key] = queue[place]
    return states


def is_active(state: str | None) -> bool:
    """Whether a job in this state is running or waiting to run. None stands for a job that SLURM lacks."""
    return state is not None and state not in ENDED_STATES | EVICTED_STATES


def has_jobs(folder: Path) -> bool:
    """Whether any job that was submitted from `folder` is running or waiting to run."""
    if shutil.which("squeue") is None:
        return False
    return any(is_active(state) for state in job_states(folder).values())


class SlurmLauncher:
    """Trains and times in SLURM jobs, each of which has `processes` processes.

    The jobs' scripts and logs go to `folder`. The nodes must see it, and the working folder, at the same
    paths as this process does.
    """

    def __init__(self, train: Train, config: SlurmConfig, folder: Path, processes: int = 1) -> None:
        try:
            import submitit
        except ImportError:
            raise UserError('--launcher=slurm needs submitit: pip install "moe-lightning[slurm]"') from None
        if submitit.SlurmExecutor.affinity() < 0:
            raise UserError("--launcher=slurm cannot find srun. Run the command on a cluster's login node")
        self._train = train
        self.config = config
        self.folder = folder.absolute()
        self.threads = max(1, config.cpus // processes)

    def train(self, ready: Ready) -> Iterator[PlannedRun]:
        def wanted() -> list[TrainingJob]:
            return [TrainingJob(run) for run in unfinished(ready)]

        for job in self._submit_and_wait(wanted):
            yield job.run

    def time(self, runs: Mapping[str, PlannedRun], file: Path, timing: Timing) -> None:
        job = TimingJob(dict(runs), file, timing)
        list(self._submit_and_wait(lambda: [] if job.is_done else [job]))

    def _submit_and_wait(self, wanted: Callable[[], list[SomeJob]]) -> Iterator[SomeJob]:
        """Submit each wanted job that is not in the queue, and yield it when it is done.

        A job that failed under an earlier command is submitted again. One that fails now raises.
        """
        awaited: dict[str, SomeJob] = {}
        pause = MIN_POLL_SECONDS
        while awaited or wanted():
            # The queue is read before the results, or a job that ended in between would seem to have failed.
            states = job_states(self.folder)
            done = [key for key, job in awaited.items() if job.is_done]
            for key in done:
                pause = MIN_POLL_SECONDS
                yield awaited.pop(key)

            jobs = {self._key(job): job for job in wanted()}
            to_submit = []
            for key, job in jobs.items():
                state = states.get(key)
                if is_active(state):
                    continue
                if key in awaited and state not in EVICTED_STATES:
                    raise self._explain_failure(key, state)
                to_submit.append(job)
            for start in range(0, len(to_submit), MAX_ARRAY_SIZE):
                self._submit_array(to_submit[start : start + MAX_ARRAY_SIZE])
            if any(key not in awaited for key in jobs):
                print(
                    f"jobs in SLURM's queue: {len(jobs)}, of which {len(to_submit)} were submitted just now. "
                    "They keep running after Ctrl-C",
                    file=sys.stderr,
                    flush=True,
                )

            awaited |= jobs
            if awaited:
                time.sleep(pause)
            pause = min(MAX_POLL_SECONDS, POLL_GROWTH * pause)

    def _submit_array(self, jobs: Iterable[Job]) -> None:
        import submitit

        array_name = f"moe-{uuid.uuid4().hex[:12]}"
        ledger = read_ledger(self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        executor = submitit.SlurmExecutor(self.folder)
        executor.update_parameters(job_name=array_name, **self.config.submitit_parameters())
        try:
            # submitit calls sbatch at the end of this block, so the ledger is written first.
            with signals.deferred(), executor.batch():
                for index, job in enumerate(jobs):
                    submission = Submission(array_name, index)
                    executor.submit(run_on_node, job, self._train, self.threads, self._error_file(submission))
                    ledger[self._key(job)] = submission
                write_text(self.folder / LEDGER, json.dumps(ledger, indent=1) + "\n")
        except submitit.core.utils.FailedJobError as error:
            reason = " ".join(str(error).split())
            raise UserError(f"SLURM refused the jobs: {reason}\nChange the --slurm.* settings") from None

    def _key(self, job: Job) -> str:
        return os.path.relpath(job.path, self.folder)

    def _error_file(self, submission: Submission) -> Path:
        return self.folder / f"{submission.array_name}-{submission.array_index}.error"

    def _explain_failure(self, key: str, state: str | None) -> UserError:
        error_file = self._error_file(read_ledger(self.folder)[key])
        if error_file.exists():
            return UserError(error_file.read_text(encoding="utf-8"))
        path = os.path.normpath(self.folder / key)
        ended = "ended" if state is None else f"ended as {state}"
        return UserError(
            f"the job for {path} {ended} without a result\n"
            f"Its log is in {self.folder}. The other jobs keep running, and the same command submits it again"
        )
