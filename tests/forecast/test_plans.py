from dataclasses import replace

import pytest

from moe_lightning.errors import UserError
from moe_lightning.forecast.caveats import Evidence
from moe_lightning.forecast.gathering import gather
from moe_lightning.forecast.laws.families import Forecast
from moe_lightning.forecast.question import Budget, Question
from moe_lightning.forecast.reporting.sections import backtest_sentence, verdict_section
from moe_lightning.forecast.results import PredictedDifference
from moe_lightning.forecast.table import TableRow, families_of
from tests.forecast.laws import DENSE, MOE, ladder


def forecast(budget, moe=MOE, noise=0.0, limit=None, rate=None):
    rows = [
        TableRow(1, name, run.active_parameters, run.tokens, total * run.active_parameters, run.val_loss)
        for name, law, total in (("dense", DENSE, 1), ("moe", moe, 4))
        for run in ladder(law, noise, seed=total)
    ]
    fitted = Forecast(families_of(rows, rate), "dense", Question(Budget.parse(budget), limit, rate))
    return gather(Evidence(fitted), command="forecast")


def best_size(law, flops):
    """Hoffmann et al. 2022, equation 4."""
    total = law.alpha + law.beta
    return (law.alpha * law.A / (law.beta * law.B)) ** (1 / total) * (flops / 6) ** (law.beta / total)


def test_the_plan_is_the_closed_form_and_a_model_worth_twice_its_size_has_leverage_2():
    found = forecast("4e12")
    plan, against = found.families["dense"].plan, found.families["moe"].against_baseline
    assert plan.active_parameters == pytest.approx(best_size(DENSE, 4e12), rel=0.02)
    assert 6 * plan.active_parameters * plan.tokens == pytest.approx(4e12, rel=1e-4)
    assert against.leverage == pytest.approx(2, rel=0.01)
    assert against.leverage_interval[0] < 2 < against.leverage_interval[1]
    assert (found.winner, against.verdict, against.crossing) == ("moe", "wins", None)


def test_time_at_an_assumed_rate_is_that_many_flops_and_is_called_assumed():
    found = forecast("400s", rate=1e10)
    assert found.families["moe"].plan.flops == pytest.approx(4e12)
    assert "leverage in assumed time" in verdict_section(found).points[0]


def test_a_limit_on_total_parameters_binds_the_moe_first():
    families = forecast("4e12", limit=1e5).families
    assert families["moe"].plan.total_parameters == pytest.approx(1e5, rel=0.01)
    assert families["moe"].plan.total_parameters <= 1e5
    assert families["dense"].plan.active_parameters == pytest.approx(best_size(DENSE, 4e12), rel=0.02)
    assert families["moe"].against_baseline.leverage < 1.9


def test_families_cross_where_their_frontiers_are_equal():
    steeper = replace(DENSE, E=0.8, A=DENSE.A * 1.45)
    budget = forecast("4e12", steeper).families["moe"].against_baseline.crossing
    losses = [law.loss(n := best_size(law, budget), budget / 6 / n) for law in (DENSE, steeper)]
    assert losses[0] == pytest.approx(losses[1], abs=5e-4)


@pytest.mark.parametrize(
    ("floor", "scale", "leader"), [(0.8, 1.45, "moe"), (2 * DENSE.E - 0.8, 0.6, "dense")]
)
def test_a_crossing_names_the_family_that_is_lower_above_it(floor, scale, leader):
    other = replace(DENSE, E=floor, A=DENSE.A * scale)
    found = forecast("4e12", other)
    above = 2 * found.families["moe"].against_baseline.crossing
    losses = {
        name: law.loss(n := best_size(law, above), above / 6 / n)
        for name, law in (("dense", DENSE), ("moe", other))
    }
    assert min(losses, key=losses.get) == leader
    assert f"above which {leader} has the lower loss" in verdict_section(found).points[0]


def test_a_long_backtest_shows_its_largest_runs_in_any_order_of_rows():
    runs = [PredictedDifference(size, tokens=10, difference=0, predicted=size) for size in range(1, 7)]
    sentence = backtest_sentence("a", "b", runs)
    assert sentence == backtest_sentence("a", "b", runs[::-1])
    assert "backtest, the largest 4 of 6: +6.0000 for a true +0.0000; +5.0000" in sentence
    assert backtest_sentence("a", "b", runs[:1]) == "a minus b in the backtest: +1.0000 for a true +0.0000."


def test_equal_families_cannot_be_told_apart():
    found = forecast("1e13", DENSE, noise=0.003)
    assert found.winner is None
    assert verdict_section(found).points[0].startswith("Cannot tell moe from dense")


def test_beyond_100_times_there_is_no_plan_but_a_ladder_that_would_serve():
    assert forecast("9e13").families["dense"].plan
    found = forecast("1e14")
    family = found.families["dense"]
    needed = family.ladder_needed
    assert family.plan is None and found.winner is None
    runs = [6 * n * d for n in needed.active_parameters for d in needed.tokens]
    assert max(runs) > 1e14 / 100 and sum(runs) == pytest.approx(needed.flops, rel=1e-3)
    assert verdict_section(found).points[0].startswith("No plan for dense: the budget is 104 times")


def test_budgets_as_people_write_them():
    for text, seconds in {
        "90s": 90,
        "10min": 600,
        "10 minutes": 600,
        "500h": 1.8e6,
        "1.5 Days": 129600,
    }.items():
        assert Budget.parse(text) == (seconds, "seconds")
    assert Budget.parse("1E20") == Budget.parse("1e+20 FLOPs") == (1e20, "flops")
    for text in ("500", "10m", "10ms", "-1h", "0s", "nan", "1e999", "", "1e20ss"):
        with pytest.raises(UserError, match="neither FLOPs nor time"):
            Budget.parse(text)
