"""The launcher for a cluster: it sends runs to SLURM as job arrays, through submitit, and waits for them.

A job is one task on one node. Jobs outlive the command, and a later command finds them in the queue.
"""

import json
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from moe_lightning import signals
from moe_lightning.errors import UserError, require
from moe_lightning.launch.launcher import Ready, unfinished
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.processes import Train
from moe_lightning.launch.slurm.config import SlurmConfig
from moe_lightning.launch.slurm.jobs import Allowance, Job, TimingJob, TrainingJob, run_on_node
from moe_lightning.launch.slurm.queue import (
    EVICTED_STATES,
    LEDGER,
    Submission,
    is_active,
    job_states,
    read_ledger,
)
from moe_lightning.launch.turns import Timing
from moe_lightning.runs.atomic import write_text

MIN_POLL_SECONDS = 1.0
MAX_POLL_SECONDS = 60.0
POLL_GROWTH = 1.1  # the pause between two looks at the queue grows by this factor while no job ends
MAX_ARRAY_SIZE = 1000  # SLURM's default limit
RESULT_GRACE_SECONDS = 60  # by default, NFS may go on saying for this long that a new file does not exist
# A job in one of these states has ended by itself, so it has written a result or an error.
SELF_ENDED_STATES = {"COMPLETED", "FAILED", None}
# These variables of SLURM's say how to reach the cluster, and nothing about an allocation.
CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# A user's profile may hold defaults for these of sbatch's options, as in SBATCH_ACCOUNT.
PROFILE_OPTIONS = ("account", "partition", "qos", "constraint", "reservation", "wckey")

SomeJob = TypeVar("SomeJob", TrainingJob, TimingJob)


@contextmanager
def outside_any_allocation(config: SlurmConfig) -> Iterator[None]:
    """Hide the variables that a job would inherit from the allocation in which the command runs.

    A default from the user's profile stays, unless `config` has that option, which it would overrule.
    """
    from submitit.helpers import clean_env

    given = vars(config) | config.options
    defaults = [f"SBATCH_{option.upper()}" for option in PROFILE_OPTIONS if given.get(option) is None]
    kept = {name: os.environ[name] for name in (*CLUSTER_VARIABLES, *defaults) if name in os.environ}
    with clean_env(extra_names=["CUDA_VISIBLE_DEVICES"]):
        os.environ.update(kept)
        yield


def refresh_listing(path: Path) -> None:
    """Make NFS look again at what lies in or beside `path`. It does so when a folder is opened."""
    for folder in (path, path.parent):
        with suppress(OSError):
            os.listdir(folder)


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
        require(
            not {"%", "\\"} & set(str(folder.absolute())),
            f"SLURM reads % and \\ in a path as a pattern, so it cannot log to {folder.absolute()}. "
            "Choose a --run_dir without them",
        )
        self._train = train
        self.config = config
        self.folder = folder.absolute()
        threads = max(1, (config.cpus or 1) // processes)
        self.allowance = Allowance(processes, threads, config.checkpoint_seconds)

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
        missed_since: dict[str, float] = {}  # when a job was first seen to have ended without a result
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
                if key not in awaited or state in EVICTED_STATES:
                    to_submit.append(job)
                    continue
                waited = time.monotonic() - missed_since.setdefault(key, time.monotonic())
                if not self._may_yet_show_result(key, state, waited):
                    raise self._explain_failure(key, state)
                refresh_listing(job.path)
                pause = min(pause, RESULT_GRACE_SECONDS / 10)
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

    def _may_yet_show_result(self, key: str, state: str | None, waited: float) -> bool:
        """What a node has written can reach this machine later than the news that its job has ended."""
        has_error = self._error_file(read_ledger(self.folder)[key]).exists()
        return state in SELF_ENDED_STATES and not has_error and waited < RESULT_GRACE_SECONDS

    def _submit_array(self, jobs: Iterable[Job]) -> None:
        import submitit

        array_name = f"moe-{uuid.uuid4().hex[:12]}"
        ledger = read_ledger(self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        executor = submitit.SlurmExecutor(self.folder)
        executor.update_parameters(job_name=array_name, **self.config.submitit_parameters())
        try:
            # submitit calls sbatch at the end of this block, so the ledger is written first.
            with signals.deferred(), outside_any_allocation(self.config), executor.batch():
                for index, job in enumerate(jobs):
                    submission = Submission(array_name, index)
                    executor.submit(
                        run_on_node, job, self._train, self.allowance, self._error_file(submission)
                    )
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
