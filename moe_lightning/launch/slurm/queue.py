"""Finds a study's jobs in SLURM's queue.

A ledger records each job's name before it is submitted, so that a later command can find it too.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from moe_lightning.errors import UserError

LEDGER = "sent.json"
ENDED_STATES = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE"}
# The cluster has ended such a job, and has not requeued it. It is submitted again.
EVICTED_STATES = {"PREEMPTED", "NODE_FAIL", "BOOT_FAIL"}


def run_slurm_command(*command: str) -> str:
    """Run one of SLURM's commands, and return what it printed."""
    # A user's own filters, such as SQUEUE_PARTITION, would hide jobs that are running.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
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
