"""Two families that follow one law must not get a winner, however awkward their runs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from moe_lightning.forecast.laws.law import FinishedRun
from moe_lightning.forecast.table import families_of, read_table
from tests.forecast.laws import CHINCHILLA, forecast_of_table

TABLES = Path(__file__).with_name("tables")
GRID = [(size, tokens) for size in (2e7, 4e7, 8e7, 1.6e8) for tokens in (8e8, 1.6e9, 3.2e9)]
SIZES = 1e7 * np.array([2, 3, 5, 8, 12, 20, 30, 40])
CLIMB = [
    (size, compute / size)
    for compute in (3e15, 1e16, 3e16, 1e17)
    for size in (compute / 20) ** 0.5 * np.array([1] if compute == 1e17 else [0.5, 1, 2])
]


def from_file(name):
    return {family.name: family.runs for family in families_of(read_table(TABLES / name))}


def test_runs_at_one_ratio_give_a_plan_along_it_and_no_verdict():
    forecast = forecast_of_table(from_file("one-ratio.csv"), 3.84e20)
    assert forecast.winner is None
    for name, plan in forecast.plans.items():
        assert plan.ratio == pytest.approx(20, rel=0.025)
        low, high = forecast.predictor.interval(name, plan.scale)
        assert low < CHINCHILLA.loss(*plan.scale) < high


def test_a_table_that_is_listed_thrice_says_what_it_says_once():
    families = from_file("once.csv")
    once = forecast_of_table(families, 6.144e19)
    thrice = forecast_of_table({name: runs * 3 for name, runs in families.items()}, 6.144e19)
    assert thrice.winner is once.winner is None
    intervals = [each.difference_interval("moe", "dense", 6.144e19) for each in (once, thrice)]
    assert intervals[0] == pytest.approx(intervals[1])


def draw(random, scales, noise):
    return [
        FinishedRun(n, d, CHINCHILLA.loss(n, d) * np.exp(random.normal(0, noise)), 6 * n * d)
        for n, d in scales
    ]


def changed(runs, factor):
    return [replace(run, val_loss=run.val_loss * factor(run)) for run in runs]


def one_ratio(random, _):
    return draw(random, zip(SIZES, 20 * SIZES, strict=True), 0.003)


def a_ratio_for_each_family(random, family):
    ratio = (20, 200)[family]
    sizes = SIZES * (20 / ratio) ** 0.5
    return draw(random, zip(sizes, ratio * sizes, strict=True), 0.003)


def listed_thrice(random, _):
    return draw(random, GRID, 0.01) * 3


def seeds_that_share_their_error(random, _):
    return changed(draw(random, GRID, 0.01) * 5, lambda _: np.exp(random.normal(0, 0.001)))


def few_and_noisy(random, _):
    return draw(random, [GRID[index] for index in (0, 2, 4, 6, 8, 11)], 0.02)


def one_family_stops_early(random, family):
    return draw(random, GRID[: (12, 9)[family]], 0.005)


def a_failed_run(random, _):
    runs = draw(random, GRID, 0.005)
    failed = runs[random.integers(len(runs))]
    return changed(runs, lambda run: random.uniform(1.02, 1.3) if run is failed else 1)


def short_runs_in_another_regime(random, _):
    return changed(draw(random, GRID, 0.005), lambda run: 1 + 0.08 * (8e8 / run.tokens) ** 3)


def a_noisy_climb(random, _):
    return draw(random, CLIMB, 0.015)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        one_ratio,
        a_ratio_for_each_family,
        listed_thrice,
        seeds_that_share_their_error,
        few_and_noisy,
        one_family_stops_early,
        a_failed_run,
        short_runs_in_another_regime,
        a_noisy_climb,
    ],
)
def test_equal_families_get_a_winner_in_at_most_10_of_200_ladders(kind):
    random = np.random.default_rng(0)
    winners = 0
    for _ in range(200):
        families = {name: kind(random, number) for number, name in enumerate(("dense", "moe"))}
        largest = max(run.flops for run in families["dense"])
        forecast = forecast_of_table(families, largest * random.uniform(2, 20))
        assert len(forecast.plans) == 2
        winners += forecast.winner is not None
    print(f"{kind.__name__}: {winners} winners")
    assert winners <= 10
