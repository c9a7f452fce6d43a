"""The commands of the README and the guide, one after the other on the stand-in device, at a tiny size."""

import json
import multiprocessing

import pytest

from moe_lightning import cli

pytestmark = pytest.mark.slow

TINY = ["--config=characters", "--model.arch.d_model=16", "--model.arch.d_ff=32"]
TINY += ["--model.arch.context_length=16", "--data.batch_size=4", "--data.val_tokens=128"]
TINY += ["--monitor.sample_tokens=2", "--trainer.max_steps=5"]
BRIEF = ["--monitor.pictures=false", "--trainer.val_check_interval=1.0"]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def run_all(commands):
    forking = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method: forking  # so that each run of a study has the device too
    for command in commands:
        cli.run([str(word) for word in command])


def tour_of_a_run(folder, corpus, device):
    run = folder / "moe"
    dense = folder / "dense"
    data = f"--data.source={corpus}"
    fit = ["fit", *TINY, data, f"--trainer.accelerator={device}"]
    tuning = [data, *BRIEF, "--trainer.max_steps=2", "--data.batch_size=4", f"--trainer.accelerator={device}"]
    return [
        ["describe", *fit[1:]],
        [*fit, f"--run_dir={run}", "--trainer.val_check_interval=1.0"],
        ["fit", f"--config={run / 'config.yaml'}", "--trainer.max_steps=7"],
        ["generate", run, "--prompt=1 t", "--max_new_tokens=4", f"--device={device}"],
        ["validate", run, f"--device={device}"],
        ["analyze", run, "--knockout_tokens=16", f"--device={device}"],
        ["export", run, folder / "exported"],
        ["prune", run, folder / "pruned", "--keep=4", f"--device={device}"],
        ["validate", folder / "pruned", f"--device={device}"],
        [*fit, *BRIEF, "--model.arch.moe=null", f"--run_dir={dense}"],
        ["upcycle", dense, folder / "upcycled", "--num_experts=4"],
        ["fit", f"--config={folder / 'upcycled/config.yaml'}", *tuning, f"--run_dir={folder / 'tuned'}"],
    ]


def test_a_run_is_trained_continued_and_used_as_on_the_cpu(on_device, small_corpus, tmp_path):
    pytest.importorskip("transformers")
    on_device(run_all, tour_of_a_run(tmp_path / "pretend", small_corpus, "pretend"))
    on_device(run_all, tour_of_a_run(tmp_path / "cpu", small_corpus, "cpu"))
    assert summary(tmp_path / "pretend/moe")["steps"] == 7
    assert (tmp_path / "pretend/exported/config.json").exists()
    for name in ("moe", "dense", "tuned"):
        found = summary(tmp_path / "pretend" / name)
        assert found["device"] == "pretend"
        assert found["val_loss"] == pytest.approx(summary(tmp_path / "cpu" / name)["val_loss"], abs=1e-3)


def test_a_study_runs_there_and_goes_on_with_another_seed(on_device, small_corpus, tmp_path):
    compare = [
        "compare",
        *TINY,
        *BRIEF,
        f"--data.source={small_corpus}",
        "--trainer.accelerator=pretend",
    ]
    compare += [f"--run_dir={tmp_path / 'study'}"]
    on_device(run_all, [[*compare, "--seeds=[0]"], [*compare, "--seeds=[0,1]"]])
    assert [summary(run)["device"] for run in tmp_path.glob("study/arms/*/seed-*")] == ["pretend"] * 6


def test_a_forecast_runs_its_ladder_there(on_device, small_corpus, tmp_path):
    forecast = [
        "forecast",
        *TINY,
        *BRIEF,
        f"--data.source={small_corpus}",
        "--trainer.accelerator=pretend",
    ]
    forecast += ["--widths=[8,16,24]", "--tokens=[1100,2200,4400]", "--data.batch_size=16"]
    forecast += ["--model.arch.n_layers=1", "--model.arch.moe.num_experts=4", "--flops_per_second=1e9"]
    on_device(run_all, [[*forecast, "--budget=1s", f"--run_dir={tmp_path / 'ladder'}"]])
    runs = [path.parent for path in (tmp_path / "ladder").rglob("summary.json")]
    assert [summary(run)["device"] for run in runs] == ["pretend"] * 18
