import numpy as np
import pytest
from scipy import stats

from moe_lightning.study.judging.statistics import cost_to_reach, difference_between, seeds_to_settle
from moe_lightning.study.results import Difference

# Student's own example (1908): extra hours of sleep of ten patients under two drugs.
FIRST = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
SECOND = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]


def test_students_sleep_data_gives_the_textbook_interval():
    found = difference_between(FIRST, SECOND)
    assert found.mean == pytest.approx(-1.58)
    assert found.interval == pytest.approx((-2.4599, -0.7001), abs=1e-4)
    assert (found.verdict, difference_between(SECOND, FIRST).verdict) == ("wins", "loses")


def test_the_same_data_without_its_pairs_gives_welchs_textbook_interval():
    found = difference_between(FIRST, SECOND, paired=False)
    assert found.interval == pytest.approx((-3.3655, 0.2055), abs=1e-4)
    assert found.verdict == "cannot tell"


@pytest.mark.parametrize(("seeds", "quantile"), [(2, 12.706), (3, 4.303), (5, 2.776), (30, 2.045)])
def test_the_interval_follows_the_table_of_students_t(seeds, quantile):
    random = np.random.default_rng(seeds)
    baseline = random.normal(2, 0.5, seeds)
    differences = random.normal(0.01, 0.01, seeds)
    margin = quantile * differences.std(ddof=1) / seeds**0.5
    found = difference_between(baseline + differences, baseline)
    assert found.interval == pytest.approx(
        (differences.mean() - margin, differences.mean() + margin), abs=1e-5
    )
    assert (found.verdict == "cannot tell") == (abs(differences.mean()) < margin)


def test_one_seed_gives_no_verdict():
    assert difference_between([1.0], [3.0]) == Difference(-2.0, None, "one seed")


def test_identical_runs_cannot_be_told_apart_by_any_number_of_seeds():
    assert difference_between([1.0, 2.0], [1.0, 2.0]) == Difference(0.0, (0.0, 0.0), "cannot tell", None)


def test_a_diverged_seed_is_not_dropped_to_leave_a_win():
    assert difference_between([1.0, 1.01, 0.99, None], [2.0] * 4) == Difference(None, None, "diverged")
    assert difference_between([2.0] * 3, [1.0, None, 1.0]).verdict == "diverged"


@pytest.mark.parametrize("effect", [0.2, 0.5, 1.0, 2.0])
def test_seeds_to_settle_are_those_of_an_exact_power_calculation(effect):
    def power(seeds):
        return stats.nct.sf(stats.t.ppf(0.975, seeds - 1), seeds - 1, effect * seeds**0.5)

    assert seeds_to_settle(-0.01 * effect, 0.01) == next(n for n in range(2, 300) if power(n) >= 0.8)


def test_cost_is_interpolated_on_a_logarithmic_axis_and_never_extrapolated():
    runs = [(400, 1.0), (100, 2.0), (1600, 0.8)]
    assert cost_to_reach(1.5, runs) == pytest.approx(200)
    assert cost_to_reach(0.9, runs) == pytest.approx(800)
    assert cost_to_reach(0.79, runs) is None
    assert cost_to_reach(2.01, runs) is None
    assert cost_to_reach(2.0, runs[1:2]) is None


def test_a_baseline_that_overfits_is_charged_for_the_first_time_it_gets_there():
    assert cost_to_reach(1.5, [(100, 2.0), (400, 1.0), (1600, 2.0)]) == pytest.approx(200)
    assert cost_to_reach(1.5, [(100, 1.0), (400, 2.0), (1600, 1.0)]) is None
