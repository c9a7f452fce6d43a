"""--launcher=slurm. Most of these need the real SLURM that `make test-slurm` starts."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from moe_lightning.errors import UserError
from tests.parallel.test_slurm import ROOT, slurm

PATIENCE = 900  # seconds; each job imports torch anew


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def jobs(*options):
    return slurm("squeue", "--noheader", "--array", "--format=%i", *options).split()


@pytest.mark.slurm
def test_a_study_is_left_interrupted_and_collected_and_has_the_local_losses(
    compare, write_study, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    earlier = set(jobs("--states=all"))
    waiting = {"class_path": "tests.callbacks.AwaitScheduler", "init_args": {"steps": [3, 9]}}
    study = write_study({"dense": {"twin": "active"}, "moe": {"trainer.callbacks": [waiting]}}, seeds=[0])
    flags = [
        "--launcher=slurm",
        "--slurm.partition=all",
        "--slurm.account=lab",
        "--slurm.minutes=30",
        "--run_dir=far",
    ]
    log = Path("far/arms/moe/seed-0/fit.log")

    command = [sys.executable, "-m", "moe_lightning", "compare", "--config", str(study), *flags]
    with subprocess.Popen(command) as process:
        wait_for(lambda: jobs() or process.poll())
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    wait_for(lambda: log.exists() and "waiting in step 3" in log.read_text())
    (job,) = [job for job in jobs() if job.endswith("_1")]
    assert slurm("squeue", "--noheader", f"--jobs={job}", "--format=%a %l") == "lab 30:00"
    with pytest.raises(UserError, match="has jobs in SLURM's queue"):
        compare(study, "--run_dir=far")

    with subprocess.Popen(command) as process:
        slurm("scontrol", "requeue", job)  # as pre-emption does
        wait_for(lambda: "waiting in step 9" in log.read_text())
        slurm("scancel", "--signal=USR1", job)  # as the time limit does
        # The timing goes on from step 16, so it is past the callback's step.
        assert process.wait(PATIENCE) == 0
    assert "from step 3" in log.read_text()
    assert "from step 9" in log.read_text()

    far = json.loads(Path("far/results.json").read_text())
    runs = list(Path("far").rglob("summary.json"))
    assert len(set(jobs("--states=all")) - earlier) == len(runs) + 1  # one for each run, one for the timing
    assert far["arms"]["moe"]["price"]["rounds"] == 24
    assert far["arms"]["moe"]["at_equal_time"]["val_loss"]
    plain = write_study({"dense": {"twin": "active"}, "moe": {}}, seeds=[0], equal_time=False, parallel=2)
    near = compare(plain, "--run_dir=near")
    for name in ("moe", "dense"):
        assert far["arms"][name]["val_losses"] == near["arms"][name]["val_losses"]


@pytest.mark.slurm
def test_the_time_limit_of_one_job_leaves_the_rest_of_its_array_running(write_study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    waiting = {"class_path": "tests.callbacks.AwaitScheduler", "init_args": {"steps": [3, 9]}}
    study = write_study({"a": {}, "b": {}}, seeds=[0], equal_time=False, **{"trainer.callbacks": [waiting]})
    command = [sys.executable, "-m", "moe_lightning", "compare", f"--config={study}", "--launcher=slurm"]

    def has_said(arm, words):
        log = Path(f"far/arms/{arm}/seed-0/fit.log")
        return log.exists() and words in log.read_text()

    def describe(job):
        return slurm("squeue", "--noheader", f"--jobs={job}", "--Format=State,RestartCnt").split()

    with subprocess.Popen([*command, "--run_dir=far"]) as process:
        try:
            wait_for(lambda: process.poll() or all(has_said(arm, "waiting in step 3") for arm in "ab"))
            sibling, last = sorted(jobs())
            # The last job of an array has the array's id as its own, so its requeue could take all of them.
            assert slurm("squeue", "--noheader", f"--jobs={last}", "--format=%A") == last.partition("_")[0]
            slurm("scontrol", "update", f"JobId={last}", "TimeLimit=5")  # minutes, so the warning is due
            wait_for(lambda: describe(last)[1] == "1")
            assert has_said("b", "with a checkpoint at step 3")
            assert describe(sibling) == ["RUNNING", "0"]
            assert not has_said("a", "stopped")
        finally:
            process.terminate()
            process.wait()
            for job in jobs():
                slurm("scancel", job)
    wait_for(lambda: not jobs())


@pytest.mark.slurm
def test_a_refused_or_failed_job_is_explained(compare, write_study, tmp_path):
    slurm("sinfo")
    study = write_study({"a": {}, "b": {}}, seeds=[0], **{"trainer.max_time": "00:00:00:00"})
    flags = "--launcher=slurm", f"--run_dir={tmp_path}"
    with pytest.raises(UserError, match=r"SLURM refused the jobs: .*invalid partition"):
        compare(study, *flags, "--slurm.partition=nowhere")
    with pytest.raises(UserError, match=r"arm ., seed 0, did not finish: it stopped early"):
        compare(study, *flags)
    wait_for(lambda: not jobs())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--slurm.partition=gpu"], "need --launcher=slurm"),
        (["--launcher=slurm", "--parallel=2"], "Use --slurm.at_once"),
        (["--launcher=slurm", "--slurm.minutes=0"], "slurm.minutes must be at least 3"),
        (["--launcher=slurm", "--slurm.options={array: 0-3}"], "cannot set array"),
        (["--launcher=slurm", "--trainer.accelerator=auto"], "Add --slurm.gpus=1"),
        (["--launcher=slurm", "--trainer.strategy=ddp"], "trainer.devices must be the number"),
        (
            ["--launcher=slurm", "--trainer.accelerator=cuda", "--trainer.devices=8"],
            r"moe-lightning\[slurm\]",
        ),
    ],
)
def test_what_a_cluster_cannot_take_is_refused(flags, message, compare, base_config, monkeypatch):
    monkeypatch.setitem(sys.modules, "submitit", None)  # so nothing can be sent
    with pytest.raises(UserError, match=message):
        compare(base_config, *flags, "--dry_run")
