"""`compare` as a Python function."""

import json
import signal
import sys
import warnings
from pathlib import Path

import pytest

from moe_lightning import Router, UserError, compare

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@pytest.fixture(autouse=True)
def empty_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_trains_a_study_whose_min_steps_exceed_the_steps_that_its_plan_tries(write_study, capsys):
    handlers = [signal.getsignal(number) for number in SIGNALS]
    filters = list(warnings.filters)
    settings = {
        "trainer.max_steps": 14,
        "trainer.min_steps": 14,
        "seeds": [5],
        "budgets": [0.5],
        "equal_time": False,
    }
    study = compare(write_study({"dense": {"twin": "active"}, "moe": {}}), settings)

    assert study.results == json.loads((study.folder / "results.json").read_text())
    moe = study.results["arms"]["moe"]
    assert (moe["seeds"], moe["steps"]) == ([5], 14)
    assert moe["val_loss"] == json.loads(Path(moe["runs"][0], "summary.json").read_text())["val_loss"]
    assert [budget["trained_tokens"] for budget in study.results["baseline_budgets"]] == [7 * 128, 14 * 128]
    assert [signal.getsignal(number) for number in SIGNALS] == handlers
    assert warnings.filters == filters
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": [1]}, "Did you mean --seeds"),
        ({"dry_run": True}, "no setting dry_run"),
        ({"slurm.minutes": 5}, "need --launcher=slurm"),
    ],
)
def test_a_setting_that_would_not_act_is_refused(base_config, settings, message):
    with pytest.raises(UserError, match=message):
        compare(base_config, settings)


def test_a_class_from_a_notebook_is_refused_before_anything_trains(base_config, monkeypatch, tmp_path):
    mine = type("Mine", (Router,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Mine", mine, raising=False)
    with pytest.raises(UserError, match=r"Mine.* notebook"):
        compare(base_config, {"model.arch.moe.router.class_path": mine})
    assert not list(tmp_path.iterdir())
