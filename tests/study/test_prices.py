"""The price of a step: its statistic on recorded timings, and the turns with real runs."""

import random

import pytest
from scipy import stats

from moe_lightning.config.run_config import RunConfig
from moe_lightning.errors import UserError
from moe_lightning.launch.launcher import LocalLauncher, price_steps
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.prices import price, read_prices
from moe_lightning.launch.processes import Slot
from moe_lightning.launch.timer import median_interval
from moe_lightning.launch.turns import Timing
from moe_lightning.launch.worker import train
from tests.readers import contents
from tests.study.test_definition import resolved


@pytest.mark.parametrize("count", [6, 12, 24, 48])
def test_the_interval_is_the_sign_tests(count):
    values = random.Random(count).sample(range(1000), count)
    assert median_interval(values) == tuple(stats.quantile_test(values).confidence_interval(0.95))


def test_drift_a_pause_and_a_busy_spell_leave_the_ratio_alone():
    dense = [0.03 * (1 + number / 50) for number in range(24)]
    moe = [1.25 * seconds for seconds in dense]
    moe[2] += 6
    for number in range(5, 15):  # other work slows the two unequally
        dense[number] *= 2
        moe[number] *= 5
    assert price(moe, dense).interval == pytest.approx((1.25, 1.25))


@pytest.fixture
def launcher(tmp_path):
    (tmp_path / "scratch").mkdir()
    return LocalLauncher(train, [Slot(threads=1)], tmp_path / "scratch", forks=True)


def noting(file):
    return [{"class_path": "tests.study.noting.Steps", "init_args": {"file": str(file)}}]


def test_a_finished_run_is_timed_from_its_end_in_turns_with_an_untrained_one(write_study, launcher, tmp_path):
    notes = tmp_path / "notes"
    arms = {"small": {}, "wide": {"model.arch.d_model": 32, "trainer.accumulate_grad_batches": 2}}
    shared = {"trainer.callbacks": noting(notes), "trainer.min_steps": 16}
    study = resolved("--config", write_study(arms, **shared))
    runs = {arm.name: arm.run(0, tmp_path / arm.name) for arm in study.arms}
    assert list(launcher.train(lambda: [runs["small"]])) == [runs["small"]]
    notes.unlink()
    before = contents(runs["small"].path)

    prices = price_steps(launcher, runs, tmp_path / "clock.json", Timing(warm_up_steps=2))
    # Each line has a model's width and step. A turn is one untimed step and one timed step.
    steps = [tuple(map(int, line.split())) for line in notes.read_text().splitlines()]
    assert steps[:8] == [(16, 17), (16, 18), (16, 19), (16, 20), (32, 1), (32, 2), (32, 3), (32, 4)]
    assert [width for width, _ in steps[8:]] == [16, 16, 32, 32, 32, 32, 16, 16] * 12
    assert contents(runs["small"].path) == before
    assert not runs["wide"].path.exists()
    assert prices["small"].ratio == 1
    assert prices["wide"].rounds == 24
    assert prices["wide"].seconds == pytest.approx(prices["wide"].ratio * prices["small"].seconds)
    assert prices["wide"].machine["threads"] == 1

    notes.unlink()
    assert price_steps(launcher, runs, tmp_path / "clock.json") == prices
    assert not notes.exists()


@pytest.mark.slow
def test_runs_are_timed_with_their_own_strategy_and_workers(write_study, launcher, tmp_path):
    notes = tmp_path / "notes"
    two = {"trainer": {"devices": 2, "strategy": "ddp", "callbacks": noting(notes)}, "data.num_workers": 1}
    study = resolved("--config", write_study({"one": {}, "two": two}))
    runs = {arm.name: arm.run(0, tmp_path / arm.name) for arm in study.arms}
    assert price_steps(launcher, runs, tmp_path / "clock.json")["two"].rounds == 24
    # Two processes each take 3 steps to warm up, and then 1 + 24 turns of 3 untimed steps and a timed one.
    assert len(notes.read_text().splitlines()) == 2 * (3 + 25 * (3 + 1))


def test_a_run_that_fails_while_it_is_timed_is_named(write_study, launcher, tmp_path):
    study = resolved("--config", write_study({"calm": {}, "wild": {"model.optim.lr": 1e30}}))
    runs = {arm.name: arm.run(0, tmp_path / arm.name) for arm in study.arms}
    with pytest.raises(UserError, match="the steps of wild cannot be timed: the loss is not finite"):
        price_steps(launcher, runs, tmp_path / "clock.json")
    assert not (tmp_path / "clock.json").exists()


@pytest.mark.parametrize(("text", "message"), [("{", "damaged"), ('{"format_version": 9}', "Upgrade")])
def test_a_file_of_prices_that_cannot_be_read_is_named(text, message, tmp_path):
    (tmp_path / "clock.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read_prices(tmp_path / "clock.json")


@pytest.mark.parametrize(("accelerator", "groups"), [("cuda", [["a"], ["b"]]), ("cpu", [["a", "b"]])])
def test_on_a_card_in_exclusive_mode_the_runs_are_timed_one_after_another(
    accelerator, groups, tmp_path, monkeypatch
):
    timed = []

    def time_runs(runs, timing, pool):
        timed.append(list(runs))
        return {name: [0.1] * 24 for name in runs}, {}

    monkeypatch.setattr("moe_lightning.launch.launcher.is_exclusive", lambda: True)
    monkeypatch.setattr("moe_lightning.launch.launcher.time_runs", time_runs)
    run = PlannedRun("arm", RunConfig().with_trainer(accelerator=accelerator), tmp_path)
    local = LocalLauncher(print, [Slot()], tmp_path, forks=False)
    prices = price_steps(local, {"a": run, "b": run}, tmp_path / "clock.json")
    assert timed == groups
    assert prices["b"].machine["in_turns"] == (len(groups) == 1)
