"""Whole studies, with real runs."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from filelock import FileLock
from scipy import stats

from moe_lightning import cli
from moe_lightning.errors import UserError


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def config(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def written(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("summary.json")}


@pytest.fixture(scope="module")
def automatic(compare, base_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("automatic")
    return folder, compare(base_config, "--seeds=[3,1]", "--parallel=2", "--run_dir", folder)


def test_the_automatic_study_matches_active_and_total_parameters(automatic):
    _, results = automatic
    moe, dense, total = (results["arms"][name] for name in ("moe", "dense", "dense_total"))
    assert dense["active_parameters"] == pytest.approx(moe["active_parameters"], rel=0.02)
    assert total["total_parameters"] == pytest.approx(moe["total_parameters"], rel=0.02)
    assert moe["total_parameters"] > 1.3 * dense["total_parameters"]
    for arm in (moe, dense, total):
        assert [config(run)["seed_everything"] for run in arm["runs"]] == [3, 1]
        assert {summary(run)["total_parameters"] for run in arm["runs"]} == {arm["total_parameters"]}


def test_the_difference_is_scipys_on_the_runs_own_summaries(automatic):
    folder, results = automatic
    moe, dense = ([summary(run)["val_loss"] for run in results["arms"][n]["runs"]] for n in ("moe", "dense"))
    expected = stats.ttest_rel(moe, dense).confidence_interval(0.95)
    assert results["arms"]["moe"]["difference"]["interval"] == pytest.approx(list(expected))
    assert json.loads((folder / "results.json").read_text())["arms"] == results["arms"]


def test_an_arms_run_is_the_run_that_fit_makes(automatic, base_config, tmp_path):
    flags = ["--model.arch.moe=null", "--seed_everything=1", f"--run_dir={tmp_path}"]
    cli.run(["fit", "--config", str(base_config), *flags])
    assert summary(tmp_path)["val_loss"] == pytest.approx(automatic[1]["arms"]["dense"]["val_losses"][1])


def test_at_equal_time_the_baseline_gets_a_whole_schedule_of_the_priced_steps(automatic):
    folder, results = automatic
    moe, dense = (results["arms"][name] for name in ("moe", "dense"))
    ratio = json.loads((folder / "clock.json").read_text())["prices"]["moe"]["ratio"]
    assert moe["price"]["interval"][0] <= ratio == moe["price"]["ratio"] <= moe["price"]["interval"][1]
    for ours, theirs, again in zip(moe["runs"], dense["runs"], moe["at_equal_time"]["runs"], strict=True):
        assert config(again)["trainer"]["max_steps"] == summary(again)["steps"] == round(16 * ratio)
        assert config(again)["model"] == config(theirs)["model"]
        assert config(again)["seed_everything"] == config(ours)["seed_everything"]


def test_each_run_is_named_for_the_model_that_it_trained(automatic):
    for run in (path.parent for path in automatic[0].rglob("config.yaml")):
        assert ("moe" in str(run.relative_to(automatic[0]))) == bool(config(run)["model"]["arch"]["moe"])


def test_hparams_has_the_moes_settings_and_marks_those_that_differ(automatic):
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.context import RequestContext
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.hparams.api_pb2 import GetExperimentRequest
    from tensorboard.plugins.hparams.backend_context import Context
    from tensorboard.plugins.hparams.get_experiment import Handler

    events = (
        plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(automatic[0] / "arms")).Reload()
    )
    context = Context(TBContext(data_provider=data_provider.MultiplexerDataProvider(events, "")))
    table = Handler(RequestContext(), context, "", GetExperimentRequest(include_metrics=True)).run()
    differs = {column.name: column.differs for column in table.hparam_infos}
    assert {name for name in differs if differs[name]} == {
        "model.arch.d_ff",
        "model.arch.moe.num_experts",
        "seed_everything",
    }
    assert "model.arch.moe.top_k" in differs
    assert "at_a_glance/2_val_loss" in [metric.name.tag for metric in table.metric_infos[:5]]


def test_the_table_has_each_runs_own_figures_and_settings(automatic):
    folder, results = automatic
    rows = list(csv.DictReader((folder / "runs.csv").read_text("utf-8-sig").splitlines()))
    assert {folder / row["run"] for row in rows} == {path.parent for path in written(folder)}
    for row in rows:
        run = folder / row["run"]
        for key in ("active_parameters", "tokens", "val_loss"):
            assert float(row[key]) == summary(run)[key]
        assert row["model.arch.moe.num_experts"] == ("4" if row["family"] == "moe" else "")
        assert int(row["trainer.max_steps"]) == summary(run)["steps"]
        price = results["arms"][row["family"]]["price"]["seconds"]
        assert float(row["priced_seconds"]) == pytest.approx(price * summary(run)["steps"])


def test_the_moe_is_set_against_its_total_twin(automatic):
    folder, results = automatic
    moe, total = (results["arms"][name] for name in ("moe", "dense_total"))
    expected = stats.ttest_rel(moe["val_losses"], total["val_losses"]).confidence_interval(0.95)
    assert moe["against_total_twin"]["difference"]["interval"] == pytest.approx(list(expected))
    verdict = (folder / "results.md").read_text().split("##")[1]
    assert re.search(r"moe (wins against|loses to|from) dense_total at equal tokens", verdict)


def test_a_finished_study_trains_nothing_and_prints_its_verdict(automatic, base_config, capsys):
    folder, results = automatic
    before, clock = written(folder), (folder / "clock.json").read_bytes()
    cli.run(["compare", f"--config={base_config}", "--seeds=[3,1]", f"--run_dir={folder}"])
    output = capsys.readouterr().out
    assert written(folder) == before and (folder / "clock.json").read_bytes() == clock
    assert f"{results['arms']['moe']['difference']['mean']:+.4f} nats per token (95% interval" in output
    assert output.index("Plan") < output.index("0 runs to go") < output.index("Verdict")


def test_other_settings_never_reuse_finished_runs(automatic, compare, base_config):
    with pytest.raises(UserError, match=r"in arm moe, model\.optim\.lr was 0\.02 and is now 0\.5"):
        compare(base_config, "--model.optim.lr=0.5", "--run_dir", automatic[0])


def test_a_seed_that_was_continued_with_another_rate_is_not_averaged(
    automatic, compare, base_config, tmp_path
):
    folder = shutil.copytree(automatic[0], tmp_path / "copy")
    cli.run(["fit", f"--config={folder}/arms/moe/seed-1", "--trainer.max_steps=18", "--model.optim.lr=0.01"])
    with pytest.raises(UserError, match="the runs of moe must differ only in their seeds"):
        compare(base_config, "--seeds=[3,1]", "--run_dir", folder)


def test_arms_that_were_scored_on_unequal_parts_of_the_text_get_no_verdict(compare, write_study, tmp_path):
    arms = {"whole": {}, "accumulated": {"data.batch_size": 4, "trainer.accumulate_grad_batches": 2}}
    study = write_study(arms, equal_time=False, **{"trainer.limit_val_batches": 1})
    with pytest.raises(UserError, match=r"would not compare, .* Leave out trainer.limit_val_batches"):
        compare(study, "--run_dir", tmp_path)
    assert not written(tmp_path)


def test_two_processes_cannot_run_one_study(automatic, compare, base_config):
    with FileLock(automatic[0] / ".lock"), pytest.raises(UserError, match="another process"):
        compare(base_config, "--run_dir", automatic[0])


def test_a_dry_run_of_a_runs_own_config_times_the_arms_and_writes_nothing(
    automatic, compare, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    plan = compare(automatic[1]["arms"]["moe"]["runs"][0], "--dry_run", "--seeds=[0,1,2,3]")
    assert plan["runs_left"] == 4 * (3 + 2)
    assert (
        plan["estimated_seconds"] > 4 * sum(a["estimated_train_seconds"] for a in plan["arms"].values()) > 0
    )
    assert plan["run_dir"].startswith("runs/compare-")
    assert not list(tmp_path.iterdir())


def test_an_arm_against_itself_cannot_be_told_and_a_crippled_one_loses(compare, write_study, tmp_path):
    arms = {
        "moe": {},
        "again": {"seed_offset": 100},
        "crippled": {"model.optim.lr": 1e-5},
    }
    results = compare(write_study(arms, equal_time=False, parallel=2), "--run_dir", tmp_path)
    verdicts = [arm["difference"]["verdict"] for arm in results["arms"].values()]
    assert verdicts == ["baseline", "cannot tell", "loses"]
    again = results["arms"]["again"]
    assert [config(run)["seed_everything"] for run in again["runs"]] == [100, 101, 102]
    assert again["difference"]["mean"] != 0
    text = (tmp_path / "results.md").read_text()
    assert "equal time" not in text and "tokens/s" not in text  # nothing was timed


@pytest.mark.slow
def test_each_arm_gets_the_rate_that_did_best_on_other_seeds(compare, write_study, tmp_path):
    arms = {"adamw": {}, "muon": {"model.optim.name": "muon"}}
    study = write_study(arms, learning_rates=[1e-5, 0.03], seeds=[1000], equal_time=False)
    results = compare(study, "--run_dir", tmp_path)
    assert results["tuning_seeds"] == [1001]
    for name, key in (("adamw", "lr"), ("muon", "muon_lr")):
        tried = {
            config(run)["model"]["optim"][key]: run for run in tmp_path.glob(f"tuning/{name}/*/seed-1001")
        }
        assert tried.keys() == {1e-5, 0.03}
        best = min(tried, key=lambda rate: summary(tried[rate])["val_loss"])
        assert config(results["arms"][name]["runs"][0])["model"]["optim"][key] == best == 0.03
    assert any("adamw and muon is the grid's highest" in caveat for caveat in results["caveats"])
    assert results["arms"]["muon"]["difference"]["interval"] is None


@pytest.mark.slow
def test_each_arm_keeps_its_best_trial_and_a_repeat_trains_only_what_is_missing(
    compare, write_study, tmp_path
):
    search = {"model.optim.lr": [1e-5, 0.03], "model.arch.moe.router.noise": [0.0, 0.5]}
    study = write_study({"dense": {"twin": "active"}, "moe": {}}, search=search, seeds=[0], equal_time=False)
    results = compare(study, "--run_dir", tmp_path)
    for name, distinct in (("moe", 4), ("dense", 2)):
        tried = list(tmp_path.glob(f"tuning/{name}/*/seed-1000"))
        best, (reported,) = (
            min(tried, key=lambda run: summary(run)["val_loss"]),
            results["arms"][name]["runs"],
        )
        assert len(tried) == distinct and config(reported)["model"] == config(best)["model"]
    report = (tmp_path / "results.md").read_text()
    assert "Caveat: The best model.optim.lr of dense and moe is at the search's highest end, 0.03" in report
    assert "dense has no model.arch.moe.router.noise" in report and "(search.png)" in report
    assert (tmp_path / "search.png").read_bytes().startswith(b"\x89PNG")

    shutil.rmtree(tmp_path / "tuning/moe/trial-1")
    before = written(tmp_path)
    assert compare(study, "--run_dir", tmp_path)["arms"]["moe"]["tuning"] == results["arms"]["moe"]["tuning"]
    assert len(written(tmp_path).items() - before.items()) == 1


def test_a_run_that_diverges_is_reported(compare, write_study, tmp_path):
    study = write_study({"moe": {}, "exploding": {"model": {"optim": {"lr": 1e30}}}}, seeds=[2])
    exploding = compare(study, "--run_dir", tmp_path)["arms"]["exploding"]
    assert (len(exploding["runs"]), exploding["val_losses"]) == (1, [None])
    assert exploding["difference"]["verdict"] == "diverged"
    assert "exploding diverged with seed 2: the " in (tmp_path / "results.md").read_text()


def test_an_arm_that_cannot_train_stops_the_study_before_any_run(compare, write_study, tmp_path):
    stopping = {
        "class_path": "lightning.pytorch.callbacks.EarlyStopping",
        "init_args": {"monitor": "nothing"},
    }
    with pytest.raises(UserError, match=r"arm broken cannot train: .*nothing"):
        compare(write_study({"broken": {"trainer.callbacks": [stopping]}, "moe": {}}), "--run_dir", tmp_path)
    assert not list(tmp_path.iterdir())


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def group_is_alive(group):
    listing = subprocess.run(["ps", "-Ao", "pgid=,stat="], capture_output=True, text=True, check=True).stdout
    return any(int(pgid) == group and stat[0] != "Z" for pgid, stat in map(str.split, listing.splitlines()))


@pytest.mark.slow
def test_a_killed_study_leaves_no_orphan_and_the_same_command_finishes_it(
    compare, write_study, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    arms = {"short": {}, "long": {"trainer.max_steps": 200, "checkpoint.every_n_train_steps": 20}}
    study = write_study(arms, seeds=[0], equal_time=False)
    command = [sys.executable, "-m", "moe_lightning", "compare", "--config", str(study)]
    with subprocess.Popen(command, start_new_session=True, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: list(tmp_path.glob("runs/*/arms/long/seed-0/checkpoints/last.ckpt")))
        finally:
            os.kill(process.pid, signal.SIGKILL)
    wait_for(lambda: not group_is_alive(process.pid))
    finished = written(tmp_path)
    assert [path.parts[-3] for path in finished] == ["short"]

    results = compare(study)
    assert finished.items() < written(tmp_path).items()
    (run,) = results["arms"]["long"]["runs"]
    assert summary(run)["steps"] == 200
    assert re.search(r"from step [1-9]", Path(run, "fit.log").read_text())


def test_an_arm_may_be_a_subclass(compare, write_study, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])  # where the runs find `tests.own`
    study = write_study({"plain": {}, "still": {"model": "tests.own.Scaled", "model.factor": 0}})
    compare(study, "--seeds=[0]", "--equal_time=false", "--run_dir", tmp_path)
    plain, still = (summary(tmp_path / "arms" / name / "seed-0")["val_loss"] for name in ("plain", "still"))
    assert still > plain + 0.5  # with a factor of 0 it learns nothing


def test_a_run_that_is_cut_short_is_not_judged(compare, write_study, tmp_path):
    study = write_study({"hurried": {"trainer.max_time": "00:00:00:00"}, "plain": {}})
    with pytest.raises(UserError, match=r"arm hurried.*stopped early \(the time ran out"):
        compare(study, "--seeds=[0]", "--run_dir", tmp_path)


def test_arms_are_matched_as_measured_and_an_unchecked_one_is_named(write_study, compare, tmp_path):
    leaking = {"model.arch.moe.router.class_path": "tests.training.test_causality.NextToken"}
    relu = {"model.arch.moe": {"top_k": 4, "target_experts": 2, "router": {"class_path": "ReLURouter"}}}
    flags = "--seeds=[0]", "--equal_time=false", "--trainer.max_steps=4", f"--run_dir={tmp_path}"
    with pytest.raises(UserError, match=r"arm leak: .* sees later tokens"):
        compare(write_study({"top_k": {}, "leak": leaking}), *flags)
    arms = {"top_k": {}, "relu": relu, "leak": leaking | {"model.check_causality": False}}
    arm, baseline = (found := compare(write_study(arms), *flags))["arms"]["relu"], found["arms"]["top_k"]
    more = (arm["experts_per_token"] - 2) * 2 * 3 * 16 * 32
    assert abs(more) > 0.02 * baseline["active_parameters"]
    assert arm["active_parameters"] == round(baseline["active_parameters"] + more)
    assert arm["flops_per_token"] == pytest.approx(baseline["flops_per_token"] + 6 * more, abs=6)
    assert any("relu does not match top_k" in caveat for caveat in found["caveats"])
    report = (tmp_path / "results.md").read_text()
    assert "Caveat: relu does not match" in report and "Caveat: In leak, model.check" in report
