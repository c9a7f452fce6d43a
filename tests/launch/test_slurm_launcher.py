"""What is sent to SLURM and what is made of its answers, with scripts in place of its commands."""

import os
import signal
from pathlib import Path

import pytest

from moe_lightning import signals
from moe_lightning.config.run_config import RunConfig
from moe_lightning.errors import UserError
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.slurm import jobs
from moe_lightning.launch.slurm import launcher as slurm
from moe_lightning.launch.slurm.config import SlurmConfig
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.training.fitting.setup import RunSetup

COMMANDS = {
    "sbatch": 'cp "$1" "$HERE/script"; env >"$HERE/environment"; echo Submitted batch job 7',
    "squeue": 'echo "$(sed -n "s/.*job-name=//p" "$HERE/script") N/A $(cat "$HERE/state")"',
    "scontrol": 'echo "$@" >"$HERE/scontrol.said"',
    "srun": "exit 1",
}


class Cluster:
    """Its job has ended as soon as it is sent. Its clock runs only while the launcher sleeps."""

    def __init__(self, folder):
        self.folder = folder
        self.run = PlannedRun("moe", RunConfig(), folder / "run")
        self.now = 0.0
        self.result_shows_at = 0.0
        self.set_state("COMPLETED")

    def set_state(self, state):
        (self.folder / "state").write_text(state)

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 10)
        if self.now >= self.result_shows_at:
            self.run.path.mkdir(exist_ok=True)
            (self.run.path / "summary.json").write_text("{}")

    def train(self, config=None):
        launcher = slurm.SlurmLauncher(print, config or SlurmConfig(cpus=1), self.folder / "slurm")
        return list(launcher.train(lambda: [self.run]))

    def lines(self, name):
        return (self.folder / name).read_text().splitlines()


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    for name, script in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\nHERE='{tmp_path}'\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    fake = Cluster(tmp_path)
    monkeypatch.setattr(slurm, "time", fake)
    return fake


def on(accelerator, devices, workers=0):
    return RunConfig().with_trainer(accelerator=accelerator, devices=devices).with_data(num_workers=workers)


def test_a_job_of_eight_gpus_asks_for_them_and_for_their_cores(cluster):
    config = RunSetup(read_arguments(["--config=eight_gpus"])).config
    cluster.train(SlurmConfig().sized_for([config], 8))
    asked = {"#SBATCH --gpus-per-node=8", "#SBATCH --cpus-per-task=32", "export SRUN_CPUS_PER_TASK=32"}
    assert asked <= set(cluster.lines("script"))


@pytest.mark.parametrize(
    ("given", "run", "devices", "gpus", "cpus"),
    [
        ({}, on("cpu", 2, workers=2), 2, 0, 6),
        ({"gpus": 0}, on("auto", "auto"), 1, 0, 1),
        ({"gpus": 1}, on("auto", "auto", workers=7), 1, 1, 8),
        ({"gpus": 8, "cpus": 3}, on("cuda", 2), 2, 8, 3),
        ({"options": {"gres": "gpu:a100:2"}}, on("cuda", 2), 2, 0, 8),
    ],
)
def test_a_job_is_sized_for_its_runs(given, run, devices, gpus, cpus):
    sized = SlurmConfig(**given).sized_for([run], devices)
    assert (sized.gpus, sized.cpus) == (gpus, cpus)


@pytest.mark.parametrize(
    ("given", "run", "devices", "message"),
    [
        ({}, on("auto", 8), 8, "Add --slurm.gpus=8, or --slurm.gpus=0"),
        ({"gpus": 0}, on("cuda", 1), 1, "too few"),
        ({"gpus": 4}, on("auto", 8), 8, "Set --slurm.gpus=8"),
        ({"gpus": 4}, on("auto", "auto"), 1, "Set --trainer.devices"),
        ({"cpus": 1}, on("cuda", 8), 8, "too few for a run of 8 processes"),
        ({"gpus": 1, "options": {"gres": "gpu:1"}}, on("cuda", 1), 1, "Keep one"),
        ({"options": {"cpus_per_task": 4}}, on("cpu", 1), 1, "Use slurm.cpus"),
    ],
)
def test_a_job_that_would_lack_its_devices_is_refused(given, run, devices, message):
    with pytest.raises(UserError, match=message):
        SlurmConfig(**given).sized_for([run], devices)


def test_a_job_inherits_nothing_of_the_allocation_that_sends_it(cluster, monkeypatch):
    hidden = {"SLURM_JOB_ID": "3", "SLURM_CPU_BIND": "mask", "CUDA_VISIBLE_DEVICES": "2", "SBATCH_QOS": "low"}
    kept = {"SLURM_CONF": "site.conf", "SBATCH_ACCOUNT": "lab"}
    for name, value in (hidden | kept).items():
        monkeypatch.setenv(name, value)
    cluster.train(SlurmConfig(cpus=1, qos="high"))
    sent = {line.partition("=")[0] for line in cluster.lines("environment")}
    assert sent & {*hidden, *kept} == set(kept)
    assert (hidden | kept).items() <= os.environ.items()


def test_a_result_that_shows_late_is_waited_for(cluster):
    cluster.result_shows_at = 45
    assert cluster.train() == [cluster.run]


@pytest.mark.parametrize(("state", "waits"), [("COMPLETED", True), ("OUT_OF_MEMORY", False)])
def test_a_job_without_a_result_is_reported(cluster, state, waits):
    cluster.set_state(state)
    cluster.result_shows_at = 1000
    with pytest.raises(UserError, match=f"ended as {state} without a result"):
        cluster.train()
    assert (cluster.now >= 60) == waits


def test_a_folder_that_slurm_would_take_for_a_pattern_is_refused(cluster):
    with pytest.raises(UserError, match="Choose a --run_dir without"):
        slurm.SlurmLauncher(print, SlurmConfig(), cluster.folder / "50%jitter" / "slurm")


class WarnedJob:
    """It saves some work, and is then warned of its time limit."""

    is_done = False
    launcher = None

    def last_saved(self):
        return self.launcher and 1

    def execute(self, launcher):
        self.launcher = launcher
        raise signals.Interrupted(signal.SIGUSR1)


def test_a_warned_job_has_its_time_to_save_and_requeues_only_itself(cluster, monkeypatch):
    last_of_array = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}
    for name, value in (last_of_array | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(signals, "ending_on_signal", signals.deferred)  # which leaves no watchdog behind
    allowance = slurm.SlurmLauncher(print, SlurmConfig(cpus=8), cluster.folder, processes=2).allowance
    job = WarnedJob()
    with pytest.raises(signals.Interrupted):
        jobs.run_on_node(job, print, allowance, Path("unused"))
    assert cluster.lines("scontrol.said") == ["requeue 7_2"]
    assert 240 < job.launcher.stop_seconds < 300
    assert [vars(slot) for slot in job.launcher.slots] == [{"gpus": "0,1", "threads": 4}]
