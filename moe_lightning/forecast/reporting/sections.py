"""A forecast's tables, as sections of a report. `answer.py` has its verdict."""

import shlex
from collections.abc import Sequence

from moe_lightning.forecast.counts import format_about
from moe_lightning.forecast.laws.frontier import NEARLY_BEST
from moe_lightning.forecast.reporting.answer import format_budget, format_range
from moe_lightning.forecast.results import (
    ForecastResults,
    LadderCost,
    PlanResults,
    PredictedDifference,
    Prediction,
)
from moe_lightning.report.numbers import format_duration, format_interval, format_optional, format_ratio
from moe_lightning.report.sections import Section, make_table

SHOWN_DIFFERENCES = 4  # of a backtest, in one sentence
SHOWN_RUNS = 4  # of each family's backtest


def format_count(count: float) -> str:
    return format_about(count, digits=3)


def time_cell(seconds: float | None) -> str | None:
    return format_duration(seconds) if seconds else None


def ladder_section(cost: LadderCost) -> Section:
    """What is to be trained, before it is."""
    rows = [
        {
            "family": rung.family,
            "width": str(rung.width),
            "layers": format_optional(rung.layers, "{}"),
            "active": format_count(rung.active_parameters),
            "total": format_count(rung.total_parameters),
            "tokens": format_count(rung.tokens),
            "batch": str(rung.batch_size),
            "FLOPs": f"{rung.flops:.2g}",
            "time": time_cell(rung.seconds),
        }
        for rung in cost.rungs
    ]
    tuning = f", {cost.tuning_runs} of them for tuning" if cost.tuning_runs else ""
    time = f", or about {format_duration(cost.seconds)} of one device" if cost.seconds else ""
    share = f" That is {cost.share_of_budget:.0%} of the budget." if cost.share_of_budget else ""
    points = [
        f"{cost.runs} runs{tuning}, of which {cost.runs_left} are left.",
        f"In all {cost.flops:.3g} FLOPs{time}.{share}",
    ]
    if cost.stages:
        most = f", up to {cost.most_share_of_budget:.0%} of the budget" if cost.most_share_of_budget else ""
        points.append(
            f"It climbs in {len(cost.stages)} stages. Each moves to the widths that the runs before it found "
            f"best, and may add runs{most}."
        )
    return Section("Ladder", table=make_table(rows), points=points)


def detail_sections(results: ForecastResults) -> list[Section]:
    sections = [laws(results)]
    if any(family.backtest for family in results.families.values()):
        sections.append(backtest(results))
    if results.predictions:
        sections.append(predictions(results.predictions))
    if results.plans:
        sections.append(plans(results))
    if results.is_verified:
        sections.append(verification(results))
    return sections


def laws(results: ForecastResults) -> Section:
    rows = [
        {
            "family": name,
            "runs": str(len(family.runs)),
            "E": f"{law.E:.4g}",
            "A": f"{law.A:.4g}",
            "α": f"{law.alpha:.4g}",
            "B": f"{law.B:.4g}",
            "β": f"{law.beta:.4g}",
            "k": f"{law.k:.4g}",
            "scatter": f"{family.fit_error:.1%}",
        }
        for name, family in results.families.items()
        if (law := family.law)
    ]
    note = "Loss = E + (A/N^α + B/D^β)^k, for N active parameters and D tokens."
    return Section("Laws", table=make_table(rows), note=note)


def backtest(results: ForecastResults) -> Section:
    rows = []
    points = []
    for name, family in results.families.items():
        if (tested := family.backtest) is None:
            continue
        shown = sorted(tested.runs, key=lambda run: (float(f"{run.flops:.2g}"), run.active_parameters))[
            -SHOWN_RUNS:
        ]
        rows += [
            {
                "family": name,
                "active": format_count(run.active_parameters),
                "tokens": format_count(run.tokens),
                "FLOPs": f"{run.flops:.2g}",
                "forecast": f"{run.predicted:.3f}",
                "measured": f"{run.val_loss:.3f}",
                "error": f"{run.predicted / run.val_loss - 1:+.1%}",
            }
            for run in shown
        ]
        points.append(
            f"{name}: {len(tested.runs)} run(s) at a reach of up to {tested.compute_ratio:.1f}×, with an "
            f"error of {tested.mean_error:.1%} in the mean and {tested.worst_error:.1%} at worst."
        )
    for name, against in results.comparisons.items():
        if against.backtest:
            points.append(backtest_sentence(name, results.baseline, against.backtest.runs))
    note = "The largest runs, as a law that was fitted without them forecasts them."
    if results.ladder and results.ladder.stages:
        note = "Each of these forecasts was written down before its stage trained."
    return Section("Backtest", table=make_table(rows), points=points, note=note)


def backtest_sentence(name: str, baseline: str, runs: Sequence[PredictedDifference]) -> str:
    largest_first = sorted(runs, key=lambda run: (-run.active_parameters * run.tokens, run.tokens))
    shown = [
        f"{run.predicted:+.3f} for a true {run.difference:+.3f}" for run in largest_first[:SHOWN_DIFFERENCES]
    ]
    part = f", the largest {len(shown)} of {len(runs)}" if len(shown) < len(runs) else ""
    return f"{name} minus {baseline} in the backtest{part}: {'; '.join(shown)}."


def predictions(predicted: Sequence[Prediction]) -> Section:
    rows = [
        {
            "family": prediction.family,
            "active": format_count(prediction.active_parameters),
            "tokens": format_count(prediction.tokens),
            "reach": f"{format_ratio(prediction.compute_ratio)}×",
            "loss": f"{prediction.val_loss:.3f}",
            "95% interval": format_interval(prediction.interval, ".3f"),
        }
        for prediction in predicted
    ]
    return Section("Predictions", table=make_table(rows))


def nearly_best(plan: PlanResults) -> str | None:
    if plan.width_range:
        return f"width {format_range(map(str, plan.width_range))}"
    return format_range(map(format_about, plan.parameter_range)) if plan.parameter_range else None


def plans(results: ForecastResults) -> Section:
    assert results.budget is not None
    rows = [
        {
            "family": name,
            "width": str(plan.width) if plan.width else None,
            "layers": format_optional(plan.layers, "{}"),
            "active": format_count(plan.active_parameters),
            f"within {NEARLY_BEST:.0%}": nearly_best(plan),
            "total": format_count(plan.total_parameters) if plan.total_parameters else None,
            "tokens": format_count(plan.tokens),
            "time": time_cell(plan.seconds),
            "reach": f"{format_ratio(plan.compute_ratio)}×",
            "loss": f"{plan.val_loss:.3f}",
            "95% interval": format_interval(plan.interval, ".3f"),
        }
        for name, plan in results.plans.items()
    ]
    points = []
    for name, family in results.families.items():
        if family.tuned:
            settings = ", ".join(f"{key}={value}" for key, value in family.tuned.items())
            points.append(f"{name} was tuned to {settings}.")
    for plan in results.plans.values():
        if plan.config:
            points.append(shlex.join(["moe-lightning", "fit", "--config", plan.config]))
    heading = f"Plans for {format_budget(results.budget)}"
    if results.max_parameters:
        heading += f", with at most {format_count(results.max_parameters)} parameters"
    return Section(heading, table=make_table(rows), points=points)


def verification(results: ForecastResults) -> Section:
    rows = [
        {
            "family": name,
            "forecast": f"{plan.val_loss:.3f}",
            "95% interval": format_interval(plan.interval, ".3f"),
            "measured": format_optional(plan.measured_val_loss, "{:.3f}") or "diverged",
            "error": format_optional(plan.error, "{:+.1%}"),
            "inside": "yes" if plan.is_inside else "no",
            "took": time_cell(plan.measured_seconds),
        }
        for name, plan in results.plans.items()
    ]
    baseline = results.baseline
    points = []
    for name, against in results.comparisons.items():
        if against.measured_difference is None or against.interval is None:
            continue
        sentence = (
            f"{name} minus {baseline} is {against.measured_difference:+.4f}, for a forecast of "
            f"{against.difference:+.4f} ({format_interval(against.interval, '+.4f')})."
        )
        if against.measured_leverage:
            sentence += (
                f" That is a leverage of {against.measured_leverage:.1f}, "
                f"if {baseline}'s plan was its best size."
            )
        points.append(sentence)
    if results.measured_lowest:
        is_as_forecast = results.measured_lowest == results.lowest
        forecast = "as forecast" if is_as_forecast else f"and the forecast was {results.lowest}"
        points.append(f"The lowest loss is that of {results.measured_lowest}, {forecast}.")
    return Section("Verification", table=make_table(rows), points=points)
