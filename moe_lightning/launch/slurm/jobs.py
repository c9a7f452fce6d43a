"""What a job does on its node: it trains or times through the local launcher, and requeues itself."""

import os
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

from moe_lightning import signals
from moe_lightning.errors import UserError
from moe_lightning.launch.launcher import LocalLauncher
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.prices import read_prices
from moe_lightning.launch.processes import Slot, Train
from moe_lightning.launch.slurm.queue import run_slurm_command
from moe_lightning.launch.turns import Timing
from moe_lightning.runs.atomic import write_text
from moe_lightning.runs.folder import RunFolder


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


@dataclass(frozen=True)
class Allowance:
    """What a run may use of its job."""

    processes: int
    threads: int  # of each process
    checkpoint_seconds: float  # after the warning of the time limit

    def slot(self) -> Slot:
        """A site may give a job a whole node. On more GPUs than planned, a step would have more tokens."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = ",".join(visible.split(",")[: self.processes]) if visible else None
        return Slot(gpus, self.threads)


def run_on_node(job: Job, train: Train, allowance: Allowance, error_file: Path) -> None:
    """What SLURM runs. The reason for a failure goes to `error_file`, where the waiting command reads it.

    SIGUSR1 warns of the time limit, and the job then requeues itself. After pre-emption SLURM requeues it.
    """
    saved_at_start = job.last_saved()
    with signals.ending_on_signal(), tempfile.TemporaryDirectory(prefix="moe-lightning-") as scratch:
        launcher = LocalLauncher(
            train, [allowance.slot()], Path(scratch), forks=False, stop_seconds=allowance.checkpoint_seconds
        )
        try:
            job.execute(launcher)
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
