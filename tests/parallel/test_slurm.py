"""scripts/slurm.sh under a real SLURM, which `make test-slurm` starts."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.callbacks import use
from tests.processes import PATIENCE, Job
from tests.readers import weights

pytestmark = pytest.mark.slurm
ROOT = Path(__file__).parents[2]
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")


def slurm(*command):
    assert os.environ.get("PRIVATE_SLURM"), "run this with make test-slurm, and not on a shared cluster"
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


class Batch:
    """A job of two tasks."""

    def __init__(self, folder, flags):
        self.log = folder / "job.log"
        self.log.touch()
        options = ["--ntasks-per-node=2", "--cpus-per-task=1", "--gpus-per-node=0", f"--chdir={folder}"]
        options += [f"--output={self.log}", f"--export=ALL,PYTHON={sys.executable},PYTHONPATH={ROOT}"]
        self.id = slurm("sbatch", "--parsable", *options, ROOT / "scripts/slurm.sh", *flags)

    @property
    def state(self):
        return slurm("squeue", "--noheader", "--states=all", f"--jobs={self.id}", "--format=%T")

    def update(self, *settings):
        slurm("scontrol", "update", f"JobId={self.id}", *settings)

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while True:
            has_ended = self.state in ENDED
            if condition():
                return
            assert time.monotonic() < deadline and not has_ended, self.log.read_text()
            time.sleep(0.5)

    def wait_for_both_tasks(self, words):
        self.wait_until(lambda: self.log.read_text().count(words) == 2)

    def start_again(self):
        """A requeued job is held for a few seconds, in which it gets back its whole time."""
        self.wait_until(lambda: self.state == "PENDING")
        self.update("TimeLimit=24:00:00")


def test_a_job_survives_an_early_warning_its_time_limit_twice_and_a_requeue(small_flags, tmp_path):
    flags = [*small_flags, "--trainer.max_steps=10", "--trainer.strategy=fsdp2", "--model.arch.dropout=0.1"]
    job = Batch(tmp_path, [*flags, use("AwaitScheduler", steps=[0, 2, 5, 7])])
    job.wait_for_both_tasks("waiting in step 0")
    slurm("scancel", "--signal=USR1", job.id)
    job.start_again()
    for step in (2, 5):
        job.wait_for_both_tasks(f"waiting in step {step}")
        job.update("TimeLimit=10")  # minutes, so the script's warning is due
        job.start_again()
        assert f"Stopped by SIGUSR1, with a checkpoint at step {step}." in job.log.read_text()
    job.wait_for_both_tasks("waiting in step 7")
    slurm("scontrol", "requeue", job.id)
    job.start_again()
    job.wait_until(lambda: job.state == "COMPLETED")
    assert "from step 7" in job.log.read_text()
    assert "Traceback" not in job.log.read_text()
    whole = Job(tmp_path / "whole", flags, 2).finish()
    torch.testing.assert_close(weights(tmp_path / f"runs/moe-{job.id}"), weights(whole), rtol=0, atol=0)


def test_a_job_that_finishes_in_spite_of_a_warning_is_not_requeued(small_flags, tmp_path):
    warning = use("Signal", name="SIGUSR1", step=2, group=False)
    job = Batch(tmp_path, [*small_flags, "--trainer.max_steps=2", warning, "--run_dir", "elsewhere"])
    job.wait_until(lambda: job.state == "COMPLETED")
    assert (tmp_path / "elsewhere/summary.json").exists()
    assert "Restarts=0" in slurm("scontrol", "show", "job", job.id)


def test_a_job_that_could_not_save_fails_and_is_not_requeued(small_flags, tmp_path):
    accidents = [use("FillDisk", step=2, size=60_000), use("Signal", name="SIGUSR1", step=2, group=False)]
    job = Batch(tmp_path, [*small_flags, *accidents])
    job.wait_until(lambda: job.state == "FAILED")
    assert "could not write" in job.log.read_text()
    assert "Restarts=0" in slurm("scontrol", "show", "job", job.id)
