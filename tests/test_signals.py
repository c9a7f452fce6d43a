"""A signal at each phase of a command gives that signal's status and a message, and loses nothing."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from filelock import FileLock
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

from moe_lightning import Architecture, CorpusDataModule, LanguageModelModule, SafeCheckpoints
from moe_lightning.runs.checkpoint import Checkpoint
from tests.callbacks import use
from tests.processes import PATIENCE, Job
from tests.readers import summary, weights

TWO = ["--trainer.strategy=ddp"]


@pytest.fixture(scope="module")
def flags(small_flags):
    return [*small_flags, "--trainer.max_steps=6", "--trainer.val_check_interval=2"]


def assert_stops(job, message, status=143):
    assert job.wait() == [status] * len(job.processes), job.output
    assert message in job.output
    assert "Traceback" not in job.output
    assert "error" not in job.output


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_during_the_imports(name, tmp_path):
    (tmp_path / "lightning.py").write_text(
        f"import signal\nsignal.raise_signal(signal.{name})\nwhile True: pass"
    )
    code = "import sys; from moe_lightning.cli import main; sys.path.insert(0, sys.argv[1]); main(['fit'])"
    ended = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, timeout=PATIENCE)
    assert ended.returncode == 128 + signal.Signals[name]
    assert ended.stderr == f"\ninterrupted by {name}\n".encode()


@pytest.mark.parametrize("swallows", [False, True])
def test_while_the_settings_are_read(flags, tmp_path, swallows):
    job = Job(tmp_path / "run", [*flags, use("SignalWhenMade", name="SIGTERM", swallows=swallows)])
    assert_stops(job, "interrupted by SIGTERM")
    assert not job.folder.exists()


def test_while_the_store_is_built_and_while_another_process_builds_it(flags, small_corpus, tmp_path):
    source = tmp_path / "long.txt"
    source.write_text(small_corpus.read_text() * 300)
    flags = [*flags, f"--data.source={source}", "--data.tokenizer=bpe", "--data.bpe_vocab_size=260"]
    cache = tmp_path / "cache"
    job = Job(tmp_path / "run", flags, environment={"MOE_LIGHTNING_CACHE": str(cache)})
    job.wait_until(lambda: any(cache.glob("*/tokens-*.partial")))
    job.processes[0].terminate()
    assert_stops(job, "interrupted by SIGTERM")
    assert not job.folder.exists()
    (partial,) = {path.with_suffix(".lock") for path in cache.glob("*/tokens-*")}
    with FileLock(partial):
        warns = "--trainer.limit_test_batches=1"
        job = Job(tmp_path / "run", [*flags, warns], environment={"MOE_LIGHTNING_CACHE": str(cache)})
        job.wait_until(lambda: "warning" in job.output)
        job.processes[0].terminate()
        assert_stops(job, "interrupted by SIGTERM")


def test_a_long_tokenisation_goes_on_from_where_it_was_stopped(flags, small_corpus, tmp_path):
    source = tmp_path / "long.txt"
    source.write_text(small_corpus.read_text() * 200)
    flags = [*flags, f"--data.source={source}", "--data.tokenizer=bpe", "--data.bpe_vocab_size=260"]
    flags.append("--data.holdout=tail")  # the text only repeats itself

    def attempt(name, batch=None):
        cache = {"MOE_LIGHTNING_CACHE": str(tmp_path / f"{name}.cache")}
        job = Job(tmp_path / name, [*flags, use("SignalInTokenising", batch=batch)], environment=cache)
        assert job.wait() == [128 + signal.SIGUSR1 if batch else 0], job.output
        return job.output.count("tokenised a batch")

    whole = attempt("whole")
    before_the_signal = attempt("run", batch=3)
    assert before_the_signal == 2
    assert attempt("run") == whole - before_the_signal > 0
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_while_it_waits_for_a_process_that_never_comes(flags, tmp_path):
    job = Job(tmp_path / "run", [*flags, *TWO], 2)
    job.processes.pop().kill()
    job.wait_until(lambda: "run folder" in job.output)
    job.processes[0].terminate()
    assert_stops(job, "interrupted by SIGTERM")


@pytest.mark.parametrize(
    "hook, name, processes, rank",
    [
        ("setup", "SIGINT", 1, 0),
        ("on_train_start", "SIGTERM", 1, 0),
        ("setup", "SIGTERM", 2, 0),
        ("on_sanity_check_start", "SIGTERM", 2, 1),
    ],
)
def test_before_the_first_step(flags, tmp_path, hook, name, processes, rank):
    more = [use("Signal", name=name, step=1, hook=hook, rank=rank), "--trainer.num_sanity_val_steps=1"]
    job = Job(tmp_path / "run", [*flags, *more], processes)
    assert_stops(job, f"interrupted by {name}", 128 + signal.Signals[name])
    assert not (job.folder / "summary.json").exists()


def test_in_the_first_step_in_validation_in_saving_and_at_the_end(flags, tmp_path):
    attempts = [
        ("on_train_batch_start", 1, "with a checkpoint at step 1"),
        ("on_validation_batch_start", 2, "with a checkpoint at step 2"),
        ("on_save_checkpoint", 3, "with a checkpoint at step 4"),
        ("on_validation_batch_start", 6, "after training had ended"),
    ]
    flags = [*flags, "--checkpoint.every_n_train_steps=3"]
    for hook, step, message in attempts:
        assert not (tmp_path / "run/summary.json").exists()
        job = Job(tmp_path / "run", [*flags, use("Signal", name="SIGTERM", step=step, hook=hook, rank=1)], 2)
        assert_stops(job, f"Stopped by SIGTERM, {message}")
    whole = Job(tmp_path / "whole", flags, 2).finish()
    torch.testing.assert_close(weights(job.folder), weights(whole), rtol=0, atol=0)
    losses = [each["val_loss"] for each in summary(job.folder)["history"]]
    assert losses == [each["val_loss"] for each in summary(whole)["history"]]


def test_a_checkpoint_that_cannot_be_written_gives_an_errors_status_and_not_the_signals(flags, tmp_path):
    accidents = [use("FillDisk", step=1, size=60_000), use("Signal", name="SIGUSR1", step=1)]
    job = Job(tmp_path / "run", [*flags, *accidents])
    assert job.wait() == [1], job.output
    assert "could not write" in job.output


def test_a_second_ctrl_c_does_not_wait_for_a_checkpoint(flags, tmp_path):
    job = Job(tmp_path / "run", [*flags, use("Signal", name="SIGINT", step=1, times=2)])
    assert_stops(job, "interrupted by SIGINT", 130)
    assert not list(job.folder.glob("checkpoints/*"))


def test_a_fast_dev_run_does_not_report_success(flags, tmp_path):
    job = Job(tmp_path / "run", [*flags, "--trainer.fast_dev_run=3", use("Signal", name="SIGTERM", step=1)])
    assert_stops(job, "by SIGTERM")


@pytest.mark.parametrize("hook, saves", [("on_fit_start", False), ("on_train_batch_start", True)])
def test_under_a_trainer_of_ones_own(small_corpus, tmp_path, hook, saves):
    before = signal.getsignal(signal.SIGTERM)
    module = LanguageModelModule(Architecture(d_model=8, n_layers=1, n_heads=1, context_length=8))
    stop = LambdaCallback(**{hook: lambda *_: signal.raise_signal(signal.SIGTERM)})
    trainer = Trainer(
        max_steps=3, accelerator="cpu", logger=False, callbacks=[stop, SafeCheckpoints(tmp_path)]
    )
    with pytest.raises(SystemExit, match="143"):
        trainer.fit(module, CorpusDataModule(source=str(small_corpus), batch_size=2, val_tokens=16))
    assert (tmp_path / "checkpoints/last.ckpt").exists() == saves
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.slow
@pytest.mark.parametrize(
    "hook, step, message",
    [("on_fit_start", 1, "interrupted by SIGTERM"), ("on_train_batch_start", 3, "checkpoint at step 3")],
)
def test_to_a_process_that_lightning_started(flags, tmp_path, hook, step, message):
    stop = use("Signal", name="SIGTERM", step=step, hook=hook, rank=1, group=False)
    job = Job(tmp_path / "run", [*flags, *TWO, stop], 2, by_lightning=True)
    assert_stops(job, message)
    assert job.output.count(message) == 1


@pytest.mark.slow
def test_ctrl_c_while_the_process_that_lightning_started_imports(flags, tmp_path):
    (tmp_path / "lightning.py").write_text("print('importing', flush=True)\nwhile True: pass")
    path = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    job = Job(tmp_path / "run", [*flags, *TWO], 2, path, by_lightning=True)
    job.wait_until(lambda: "importing" in job.output)
    os.killpg(job.processes[0].pid, signal.SIGINT)
    assert_stops(job, "interrupted by SIGINT", 130)


@pytest.mark.slow
@pytest.mark.parametrize("kill, number", [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)])
def test_a_study_has_its_run_save_before_it_exits(flags, tmp_path, kill, number):
    endless = ["--trainer.max_steps=100000", "--trainer.val_check_interval=1.0", "--seeds=[0]"]
    job = Job(tmp_path / "study", [*flags, *endless], verb="compare")
    job.wait_until(lambda: any(" loss " in log.read_text() for log in job.folder.glob("arms/*/*/fit.log")))
    kill(job.processes[0].pid, number)
    assert_stops(job, "The same command continues the study", 128 + number)
    (log,) = job.folder.glob("arms/*/*/fit.log")
    assert f"checkpoint at step {Checkpoint(log.parent).step}\n" in log.read_text()


ORPHAN = """
import multiprocessing, os, signal, sys, time
from moe_lightning import signals

def work(parent_pid):
    signal.signal(signal.SIGTERM, lambda *_: print("saving", flush=True))
    multiprocessing.parent_process().join()
    signals.exit_with_parent(parent_pid, grace_seconds=float(sys.argv[1]))
    for _ in range(6000):
        time.sleep(0.01)
    print("still here", flush=True)

multiprocessing.get_context("fork").Process(target=work, args=[os.getpid()]).start()
os._exit(7)
"""


@pytest.mark.parametrize(("grace_seconds", "output"), [("0", ""), ("1", "saving\n")])
def test_a_process_ends_if_its_parent_died_while_it_started(grace_seconds, output):
    ended = subprocess.run([sys.executable, "-c", ORPHAN, grace_seconds], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (7, output, "")
