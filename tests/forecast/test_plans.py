import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from moe_lightning.errors import UserError
from moe_lightning.forecast.caveats import Evidence
from moe_lightning.forecast.gathering import gather
from moe_lightning.forecast.question import Budget
from moe_lightning.forecast.reporting.answer import verdict_section
from moe_lightning.forecast.reporting.files import write_report
from moe_lightning.forecast.reporting.sections import backtest_sentence
from moe_lightning.forecast.results import PredictedDifference, read_forecast
from tests.browser import assert_readable
from tests.forecast.laws import DENSE, MOE, forecast_of_table, ladder

FORMATS = Path(__file__).with_name("formats")
WIDE = {"sizes": (2.5e3, 5e3, 1e4, 2e4, 4e4, 8e4), "tokens": (6.25e4, 1.25e5, 2.5e5, 5e5, 1e6, 2e6)}


def forecast(budget, moe=MOE, noise=0.0, limit=None, rate=None, grid=WIDE):
    families = {"dense": ladder(DENSE, noise, seed=1, **grid), "moe": ladder(moe, noise, seed=4, **grid)}
    return gather(Evidence(forecast_of_table(families, budget, limit, rate, {"moe": 4})), command="forecast")


def best_size(law, flops):
    """Hoffmann et al. 2022, equation 4."""
    total = law.alpha + law.beta
    return (law.alpha * law.A / (law.beta * law.B)) ** (1 / total) * (flops / 6) ** (law.beta / total)


def loss_at(law, size, flops):
    return law.loss(size, flops / 6 / size)


def test_the_plan_is_the_closed_form_and_a_model_worth_twice_its_size_has_leverage_2():
    found = forecast("4e12")
    plan = found.families["dense"].plan
    against = found.families["moe"].against_baseline
    assert plan.active_parameters == pytest.approx(best_size(DENSE, 4e12), rel=0.1)
    assert 6 * plan.active_parameters * plan.tokens == pytest.approx(4e12, rel=1e-4)
    lowest = loss_at(DENSE, best_size(DENSE, 4e12), 4e12)
    ends = [loss_at(DENSE, size, 4e12) / lowest for size in plan.parameter_range]
    assert ends == pytest.approx([1.01, 1.01], abs=0.003)
    assert against.leverage == pytest.approx(2, rel=0.1)
    assert against.leverage_interval[0] < 2 < against.leverage_interval[1]
    assert (found.winner, against.verdict, against.crossing) == ("moe", "wins", None)


def test_the_verdict_begins_with_the_plan_in_round_numbers():
    found = forecast("4e12")
    figures = {
        "active_parameters": 5_605_000_000,
        "tokens": 29_730_000_000,
        "parameter_range": (4.12e9, 7.5e9),
    }
    vars(found.plans["moe"]).update(figures, val_loss=2.4712, interval=(2.3377, 2.6204))
    assert verdict_section(found).lead == (
        "Train moe with about 5.6B active parameters on 30B tokens, and expect a loss of 2.47 "
        "(2.34 to 2.62). Sizes from 4.1B to 7.5B come within 1% of that."
    )


def test_time_at_an_assumed_rate_is_that_many_flops_and_is_called_assumed():
    found = forecast("400s", rate=1e10)
    assert found.families["moe"].plan.flops == pytest.approx(4e12, rel=1e-4)
    assert "leverage in assumed time" in verdict_section(found).points[0]


def test_a_limit_on_total_parameters_binds_the_moe_first():
    families = forecast("4e12", limit=1.6e5).families
    assert 0.99 * 1.6e5 < families["moe"].plan.total_parameters <= 1.6e5
    assert families["dense"].plan.active_parameters == pytest.approx(best_size(DENSE, 4e12), rel=0.1)


def test_a_plan_keeps_to_the_ratios_that_were_tried_even_if_that_leaves_budget_unspent():
    found = forecast("4e12", limit=6e4)
    plan = found.plans["moe"]
    assert plan.tokens / plan.active_parameters == pytest.approx(2e6 / 2.5e3, rel=0.03)
    assert plan.held_back_by == "ratio" and plan.flops < 2e12
    assert verdict_section(found).points[0].startswith("moe's plan spends only")
    assert found.comparisons["moe"].leverage is None


@pytest.mark.parametrize(("leader", "other"), [("moe", "dense"), ("dense", "moe")])
def test_families_cross_where_their_frontiers_are_equal(leader, other):
    laws = {leader: replace(DENSE, E=0.75, A=DENSE.A * 1.8), other: DENSE}
    grid = {"sizes": np.geomspace(1e3, 1e6, 7), "tokens": np.geomspace(1e4, 1e8, 5)}
    families = {name: ladder(law, **grid) for name, law in laws.items()}
    found = gather(Evidence(forecast_of_table(families, 4e12)), command="forecast")
    budget = found.comparisons["moe"].crossing
    losses = [loss_at(law, best_size(law, budget), budget) for law in laws.values()]
    assert losses[0] == pytest.approx(losses[1], rel=0.005)
    assert f"above which {leader} has the lower loss" in verdict_section(found).points[0]


def test_a_long_backtest_shows_its_largest_runs_in_any_order_of_rows():
    runs = [PredictedDifference(size, tokens=10, difference=0, predicted=size) for size in range(1, 7)]
    sentence = backtest_sentence("a", "b", runs)
    assert sentence == backtest_sentence("a", "b", runs[::-1])
    assert "backtest, the largest 4 of 6: +6.000 for a true +0.000; +5.000" in sentence
    assert backtest_sentence("a", "b", runs[:1]) == "a minus b in the backtest: +1.000 for a true +0.000."


def test_what_noisy_runs_of_equal_families_do_not_fix_is_left_out():
    found = forecast("5e13", DENSE, noise=0.02)
    against = found.comparisons["moe"]
    assert (found.winner, against.leverage, against.leverage_interval, against.crossing) == (None,) * 4
    assert "leverage" not in verdict_section(found).points[0]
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


@pytest.mark.parametrize("version", [1, 2])
def test_a_forecast_of_each_version_opens(version):
    file = FORMATS / f"version_{version}.json"
    stored = json.loads(file.read_bytes())["families"]["moe"]
    found = read_forecast(file)
    family = found.families["moe"]
    assert (family.plan.width, family.plan.val_loss) == (stored["plan"]["width"], stored["plan"]["val_loss"])
    assert family.law.loss(family.plan.active_parameters, family.plan.tokens) == pytest.approx(
        family.plan.val_loss, rel=0.01
    )
    assert verdict_section(found).lead.startswith(f"Train {found.lowest} with about")


@pytest.mark.slow
def test_a_forecast_of_version_1_gets_its_page(tmp_path):
    write_report(read_forecast(FORMATS / "version_1.json"), tmp_path)
    assert "expect a loss of" in (tmp_path / "forecast.html").read_text()


@pytest.mark.browser
def test_the_page_can_be_read_on_a_phone(open_page, tmp_path):
    write_report(read_forecast(FORMATS / "version_2.json"), tmp_path)
    assert_readable(open_page(tmp_path / "forecast.html"))
