import math
from dataclasses import replace

import numpy as np
import pytest

from moe_lightning.forecast.caveats import Evidence, of_forecast
from moe_lightning.forecast.laws.families import FamilyRuns, Forecast
from moe_lightning.forecast.laws.fitting import LawFit
from moe_lightning.forecast.laws.intervals import FLOOR
from moe_lightning.forecast.laws.law import FinishedRun, Law, fresh_tokens, why_too_few
from moe_lightning.forecast.question import Question
from tests.forecast.laws import CHINCHILLA, DENSE, MOE, forecast_of_table, ladder

FAR = 2.4e5, 8e6  # 12 times the ladder's largest run


def forecast_of(**families):
    return Forecast([FamilyRuns(name, runs, []) for name, runs in families.items()], "x", Question())


def caveats_of(runs):
    return " ".join(caveat.text for caveat in of_forecast.caveats_of(Evidence(forecast_of(x=runs))))


@pytest.mark.parametrize(
    ("law", "scale"), [(DENSE, 1), (CHINCHILLA, 1e4), (Law(1, 3e4, 0.9, 1e7, 1, 0.3), 1)]
)
def test_a_law_is_recovered_from_its_own_runs_and_printed_as_it_predicts(law, scale):
    steps = 2.0 ** np.arange(6) * scale
    fit = LawFit({"x": ladder(law, sizes=2.5e3 * steps, tokens=6e4 * steps)}, {})
    far = np.multiply(FAR, scale)
    assert fit.loss("x", *far) == pytest.approx(law.loss(*far), rel=0.01)
    assert fit.law("x").loss(*far) == pytest.approx(fit.loss("x", *far))


def test_intervals_cover_in_noisy_ladders():
    random = np.random.default_rng(0)
    covered = differences = 0
    widths = []
    for draw in range(20):
        noise = (0.003, 0.01)[draw % 2]
        predictor = forecast_of(x=ladder(DENSE, noise, draw), y=ladder(MOE, noise, 100 + draw)).predictor
        dense, moe = (law.loss(*FAR) * math.exp(random.normal(0, noise)) for law in (DENSE, MOE))
        low, high = predictor.interval("x", FAR)
        covered += low <= dense <= high
        low, high = predictor.difference_interval("y", FAR, "x", FAR)
        differences += low <= moe - dense <= high
        widths.append(predictor.error("x", FAR))
    assert covered >= 18 and differences >= 18
    assert np.median(widths) < 0.07  # an interval can always cover by being useless


def test_one_failed_run_does_not_bend_the_law_and_is_named():
    runs = ladder(DENSE, sizes=(1e4, 2e4, 4e4, 8e4, 1.6e5))
    runs[6] = replace(runs[6], val_loss=runs[6].val_loss * 1.25)
    predictor = forecast_of(x=runs).predictor
    for run in runs:
        assert predictor.loss("x", run.scale) == pytest.approx(DENSE.loss(*run.scale), rel=0.01)
    # The error has the sign that the plot gives it: the law over the run.
    assert any(
        f"40k parameters on 500k tokens, the law's error is -{n}" in caveats_of(runs) for n in (19, 20)
    )


def test_an_interval_grows_with_distance_even_after_a_perfect_backtest():
    predictor = forecast_of(x=ladder(DENSE)).predictor
    for step in (3, 10):
        assert predictor.error("x", (8e4 * step, 2e6 * step)) > FLOOR * math.log(step**2)
    assert predictor.error("x", (8e4 / 100, 2e6)) > 2 * FLOOR  # less compute, at a ratio that was never run


def test_the_backtest_holds_out_the_largest_runs_and_the_interval_covers_its_error():
    runs = [replace(run, val_loss=run.val_loss * (1.04 if run.flops > 3e11 else 1)) for run in ladder(DENSE)]
    predictor = forecast_of(x=runs).predictor
    held_out = predictor.held_out["x"]
    assert sorted(miss.run.scale for miss in held_out) == [(4e4, 2e6), (8e4, 1e6), (8e4, 2e6)]
    assert [miss.error for miss in held_out] == pytest.approx([-math.log(1.04)] * 3, abs=0.01)
    assert predictor.error("x", (3.2e5, 8e6)) > 2 * math.log(1.04)


def test_an_error_that_twin_runs_share_cancels_in_their_difference():
    def error(moe_seed):
        predictor = forecast_of(x=ladder(DENSE, 0.015, seed=1), y=ladder(MOE, 0.015, moe_seed)).predictor
        return predictor.difference_error("y", FAR, "x", FAR)

    assert error(moe_seed=1) < 0.7 * error(moe_seed=2)


@pytest.mark.parametrize("loss", [lambda run: 90.0, lambda run: 0.001, lambda run: 5 - run.val_loss])
def test_losses_that_do_not_fall_give_a_finite_law_and_a_caveat(loss):
    runs = [replace(run, val_loss=loss(run)) for run in ladder(DENSE)]
    assert all(map(math.isfinite, vars(forecast_of(x=runs).fit.law("x")).values()))
    assert any(words in caveats_of(runs) for words in ("hardly falls with compute", "fits poorly"))


def test_runs_are_counted_by_what_differs():
    assert why_too_few(ladder(DENSE)) is None
    assert "2 token count(s)" in why_too_few(ladder(DENSE, tokens=(1e6, 1.001e6, 2e6)))
    assert "3 different run(s)" in why_too_few(ladder(DENSE)[:9:4] * 5)


def test_thousands_of_sizes_that_lie_close_together_give_a_law():
    sizes = np.geomspace(1e4, 1e6, 2500)
    tokens = np.random.default_rng(0).permutation(50 * sizes)
    runs = [FinishedRun(n, d, DENSE.loss(n, d), 6 * n * d) for n, d in zip(sizes, tokens, strict=True)]
    assert why_too_few(runs) is None
    assert LawFit({"x": runs}, {}).loss("x", 3e6, 1e8) == pytest.approx(DENSE.loss(3e6, 1e8), rel=0.005)


def test_repeated_tokens_count_for_less():
    """Muennighoff et al. 2023, equation 5."""
    worth = fresh_tokens([50, 100, 400, 1e9], corpus_tokens=100)
    assert worth == pytest.approx([50, 100, 372.6, 1640], rel=1e-3)
    runs = {"x": ladder(DENSE)}
    assert LawFit(runs, {"x": 2_000_000}).loss("x", *FAR) > 1.002 * LawFit(runs, {}).loss("x", *FAR)


@pytest.mark.parametrize("size, is_lopsided", [(1, True), (1000, False)])
def test_only_very_small_models_may_end_a_tenth_below_their_forecast(size, is_lopsided):
    runs = [
        FinishedRun(size * run.active_parameters, size * run.tokens, run.val_loss, size**2 * run.flops)
        for run in ladder(DENSE)
    ]
    predictor = forecast_of_table({"dense": runs}, 1e13 * size**2).predictor
    scale = 8e4 * size * 10**0.5, 2e6 * size * 10**0.5  # ten times the largest run
    loss = predictor.loss("dense", scale)
    low, high = predictor.interval("dense", scale)
    assert (low < 0.9 * loss) == is_lopsided
    assert high < 1.07 * loss
