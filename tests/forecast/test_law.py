import math
from dataclasses import replace

import numpy as np
import pytest

from moe_lightning.forecast.caveats import Evidence, of_forecast
from moe_lightning.forecast.laws.families import FamilyRuns, Forecast
from moe_lightning.forecast.laws.intervals import FLOOR, Contrast, Predictor
from moe_lightning.forecast.laws.law import Law, LawFit, why_too_few
from moe_lightning.forecast.question import Question
from tests.forecast.laws import DENSE, MOE, ladder

CHINCHILLA = Law(1.82, 482.0, 0.348, 2085.0, 0.366)
FAR = 2.4e5, 8e6  # 12 times the ladder's largest run


def caveats_of(runs):
    forecast = Forecast([FamilyRuns("x", runs, [])], "x", Question())
    return " ".join(caveat.text for caveat in of_forecast.caveats_of(Evidence(forecast)))


@pytest.mark.parametrize(("law", "scale"), [(DENSE, 1), (CHINCHILLA, 1e4)])
def test_a_law_is_recovered_from_its_own_runs(law, scale):
    runs = ladder(law, sizes=np.array([1, 2, 4, 8]) * 1e4 * scale, tokens=np.array([1, 2, 4]) * 5e5 * scale)
    assert vars(LawFit(runs).law) == pytest.approx(vars(law), rel=0.01)


def test_intervals_cover_in_200_noisy_ladders_and_the_law_is_recovered():
    """Without the floor too, which would otherwise hide a fault in the rest."""
    random, covered, without_floor, widths, exponents, differences = np.random.default_rng(0), 0, 0, [], [], 0
    predictors = []
    for draw in range(200):
        law, noise = (DENSE, MOE)[draw % 2], (0.001, 0.003, 0.01, 0.003)[draw // 2 % 4]
        predictor = Predictor(ladder(law, noise, seed=draw))
        real = law.loss(*FAR) * math.exp(random.normal(0, noise))
        low, high = predictor.interval(FAR)
        covered += low <= real <= high
        without_floor += abs(math.log(predictor.loss(FAR) / real)) <= predictor.error(FAR, floor=0)
        widths.append(predictor.error(FAR))
        exponents.append((predictor.law.alpha, predictor.law.beta))
        predictors.append((predictor, real))
    for (dense, theirs), (moe, ours) in zip(predictors[::2], predictors[1::2], strict=True):
        low, high = Contrast(moe, dense).difference(FAR, FAR)[1]
        differences += low <= ours - theirs <= high
    assert covered >= 180 and without_floor >= 180 and differences >= 90
    assert np.median(widths) < 0.05  # an interval can always cover by being useless
    assert np.median(exponents, axis=0) == pytest.approx((DENSE.alpha, DENSE.beta), abs=0.02)


def test_one_failed_run_does_not_bend_the_law_and_is_named():
    runs = ladder(DENSE, sizes=(1e4, 2e4, 4e4, 8e4, 1.6e5))
    runs[6] = replace(runs[6], val_loss=runs[6].val_loss * 1.2)
    predictor = Predictor(runs)
    assert predictor.loss(FAR) == pytest.approx(DENSE.loss(*FAR), rel=0.003)
    assert "40k parameters on 500k tokens, is +20.0% off" in caveats_of(runs)


def test_a_perfect_backtest_still_leaves_the_floor_which_grows_with_distance():
    predictor = Predictor(ladder(DENSE))
    errors = [predictor.error((8e4 * step, 2e6 * step)) for step in (1, 3, 10)]
    assert errors == pytest.approx([0, FLOOR * math.log(9), FLOOR * math.log(100)], abs=1e-3)
    assert predictor.error((8e4 / 100, 2e6)) > 2 * FLOOR  # less compute, but a size that was never run


def test_the_backtest_holds_out_the_largest_runs_and_the_interval_covers_its_error():
    runs = [replace(run, val_loss=run.val_loss * (1.04 if run.flops > 3e11 else 1)) for run in ladder(DENSE)]
    predictor = Predictor(runs)
    assert predictor.backtest.compute_ratio == pytest.approx(4)
    assert sorted(miss.run.scale for miss in predictor.held_out) == [(4e4, 2e6), (8e4, 1e6), (8e4, 2e6)]
    assert [miss.error for miss in predictor.held_out] == pytest.approx([-math.log(1.04)] * 3, abs=1e-3)
    assert predictor.error((3.2e5, 8e6)) > 2 * math.log(1.04)


def test_an_error_that_twin_runs_share_cancels_in_their_difference():
    dense, moe = Predictor(ladder(DENSE, 0.005, seed=1)), Predictor(ladder(MOE, 0.005, seed=1))
    unrelated = Predictor(ladder(MOE, 0.005, seed=1, sizes=(1.3e4, 2.6e4, 5.2e4, 1.04e5)))
    assert Contrast(moe, dense).error(FAR, FAR) < 0.6 * Contrast(unrelated, dense).error(FAR, FAR)


def test_too_few_runs_are_counted_by_what_differs():
    assert why_too_few(ladder(DENSE)) is None
    assert "2 token count(s)" in why_too_few(ladder(DENSE, tokens=(1e6, 1.001e6, 2e6)))
    assert "3 different run(s)" in why_too_few(ladder(DENSE)[:9:4] * 5)


def test_runs_at_one_ratio_give_no_confidence_in_another():
    runs = [run for n in 1e4 * 2.0 ** np.arange(8) for run in ladder(DENSE, 0.002, int(n), [n], [20 * n])]
    predictor = Predictor(runs)
    assert predictor.error((2e4, 1e7)) > 5 * predictor.error((1e5, 2e6))
    assert "one ratio" in caveats_of(runs)


def test_a_law_at_its_bounds_is_said():
    assert LawFit(ladder(DENSE)).at_bounds() == []
    assert "the loss does not fall with size" in LawFit(ladder(replace(DENSE, A=-1))).at_bounds()
