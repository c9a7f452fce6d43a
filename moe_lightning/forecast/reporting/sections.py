"""A forecast as sections of a report."""

import shlex
from collections.abc import Mapping, Sequence

from moe_lightning.forecast.laws.frontier import MAX_COMPUTE_RATIO
from moe_lightning.forecast.question import Unit
from moe_lightning.forecast.results import (
    AgainstBaseline,
    ForecastResults,
    LadderCost,
    LadderNeeded,
    PredictedDifference,
    Prediction,
)
from moe_lightning.report.caveats import caveat_sections
from moe_lightning.report.numbers import (
    format_count,
    format_duration,
    format_interval,
    format_optional,
    format_ratio,
)
from moe_lightning.report.sections import Section, make_table
from moe_lightning.report.verdicts import state_difference, state_verdict, why_no_verdict_on_time
from moe_lightning.study.results import FillingSize

SHOWN_DIFFERENCES = 4  # of a backtest, in one sentence


def format_cost(flops: float | None, seconds: float | None) -> str:
    """The time if that is known, and otherwise the FLOPs."""
    return format_duration(seconds) if seconds else f"{flops:.3g} FLOPs"


def format_budget(budget: Mapping[Unit, float]) -> str:
    return format_cost(budget.get("flops"), budget.get("seconds"))


def time_cell(seconds: float | None) -> str | None:
    return format_duration(seconds) if seconds else None


def ladder_section(cost: LadderCost) -> Section:
    """What is to be trained, before it is."""
    rows = [
        {
            "family": rung.family,
            "width": str(rung.width),
            "active": format_count(rung.active_parameters),
            "total": format_count(rung.total_parameters),
            "tokens": format_count(rung.tokens),
            "batch": str(rung.batch_size),
            "FLOPs": f"{rung.flops:.3g}",
            "time": time_cell(rung.seconds),
        }
        for rung in cost.rungs
    ]
    tuning = f", {cost.tuning_runs} of them for tuning" if cost.tuning_runs else ""
    time = f", or about {format_duration(cost.seconds)} of one device" if cost.seconds else ""
    share = f" That is {cost.share_of_budget:.2g} times the budget." if cost.share_of_budget else ""
    points = [
        f"{cost.runs} runs{tuning}, of which {cost.runs_left} are left.",
        f"In all {cost.flops:.3g} FLOPs{time}.{share}",
    ]
    if cost.ladder_needed:
        points.append(no_plan_sentence("any family", cost.ladder_needed))
    return Section("Ladder", table=make_table(rows), points=points)


def detail_sections(results: ForecastResults) -> list[Section]:
    sections = [laws(results)]
    if results.predictions:
        sections.append(predictions(results.predictions))
    if results.plans:
        sections.append(plans(results))
    if results.is_verified:
        sections.append(verification(results))
    return sections


def conclusion_sections(results: ForecastResults) -> list[Section]:
    caveats = caveat_sections(results.caveats, highlighted=True)
    return [verdict_section(results), *caveats] if results.budget else caveats


def laws(results: ForecastResults) -> Section:
    rows = []
    for name, family in results.families.items():
        if family.law is None:
            continue
        backtest = family.backtest
        rows.append(
            {
                "family": name,
                "runs": str(len(family.runs)),
                "E": f"{family.law.E:.4g}",
                "A": f"{family.law.A:.4g}",
                "α": f"{family.law.alpha:.4g}",
                "B": f"{family.law.B:.4g}",
                "β": f"{family.law.beta:.4g}",
                "scatter": f"{family.fit_error:.2%}",
                "backtest over": f"{backtest.compute_ratio:.1f}×" if backtest else None,
                "mean error": f"{backtest.mean_error:.2%}" if backtest else None,
                "worst": f"{backtest.worst_error:.2%}" if backtest else None,
            }
        )
    points = [
        backtest_sentence(name, results.baseline, against.backtest.runs)
        for name, against in results.comparisons.items()
        if against.backtest
    ]
    note = (
        "Loss = E + A/N^α + B/D^β, for N active parameters and D tokens. The backtest fits without the "
        "largest runs, and predicts them."
    )
    return Section("Laws", table=make_table(rows), points=points, note=note)


def backtest_sentence(name: str, baseline: str, runs: Sequence[PredictedDifference]) -> str:
    largest_first = sorted(runs, key=lambda run: (-run.active_parameters * run.tokens, run.tokens))
    shown = [
        f"{run.predicted:+.4f} for a true {run.difference:+.4f}" for run in largest_first[:SHOWN_DIFFERENCES]
    ]
    part = f", the largest {len(shown)} of {len(runs)}" if len(shown) < len(runs) else ""
    return f"{name} minus {baseline} in the backtest{part}: {'; '.join(shown)}."


def predictions(predicted: Sequence[Prediction]) -> Section:
    rows = [
        {
            "family": prediction.family,
            "active": format_count(prediction.active_parameters),
            "tokens": format_count(prediction.tokens),
            "of the largest run": f"{format_ratio(prediction.compute_ratio)}×",
            "loss": f"{prediction.val_loss:.4f}",
            "95% interval": format_interval(prediction.interval),
        }
        for prediction in predicted
    ]
    return Section("Predictions", table=make_table(rows))


def plans(results: ForecastResults) -> Section:
    assert results.budget is not None
    rows = [
        {
            "family": name,
            "width": str(plan.width) if plan.width else None,
            "active": format_count(plan.active_parameters),
            "total": format_count(plan.total_parameters) if plan.total_parameters else None,
            "tokens": format_count(plan.tokens),
            "time": time_cell(plan.seconds),
            "of the largest run": f"{format_ratio(plan.compute_ratio)}×",
            "loss": f"{plan.val_loss:.4f}",
            "95% interval": format_interval(plan.interval),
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
            "forecast": f"{plan.val_loss:.4f}",
            "95% interval": format_interval(plan.interval),
            "measured": format_optional(plan.measured_val_loss, "{:.4f}") or "diverged",
            "error": format_optional(plan.error, "{:+.2%}"),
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
                f" That is a leverage of {against.measured_leverage:.2f}, "
                f"if {baseline}'s plan was its best size."
            )
        points.append(sentence)
    if results.measured_lowest:
        is_as_forecast = results.measured_lowest == results.lowest
        forecast = "as forecast" if is_as_forecast else f"and the forecast was {results.lowest}"
        points.append(f"The lowest loss is that of {results.measured_lowest}, {forecast}.")
    return Section("Verification", table=make_table(rows), points=points)


def verdict_section(results: ForecastResults) -> Section:
    points = []
    for name, family in results.families.items():
        if family.ladder_needed:
            points.append(no_plan_sentence(name, family.ladder_needed))
    for name, against in results.comparisons.items():
        if against.verdict:
            points.append(comparison(results, name, against))
    with_laws = [family for family in results.families.values() if family.law]
    if idle := results.launch_bound:
        points.append(no_verdict_on_time(idle))
    elif len(with_laws) > 2 and results.winner:
        points.append(f"{results.winner} wins against every other family.")
    elif len(with_laws) > 2 and results.lowest:
        points.append(
            f"{results.lowest} has the lowest forecast, but cannot be told from every other family."
        )
    if not points:
        points.append("There is no verdict. It needs a plan for the baseline, and one for another family.")
    return Section("Verdict", points=points, highlighted=True)


def no_verdict_on_time(idle: Mapping[str, FillingSize]) -> str:
    batch_size = max(size.batch_size for size in idle.values())
    width = max(size.width for size in idle.values())
    reason = why_no_verdict_on_time(idle, batch_size, width)
    return f"No verdict on time. {reason} Raise the budget or --data.batch_size, or give the budget in FLOPs."


def comparison(results: ForecastResults, name: str, against: AgainstBaseline) -> str:
    assert results.budget and against.verdict and against.interval and against.leverage_interval
    assert against.difference is not None
    (unit,) = results.budget
    measure = "FLOPs"
    if unit == "seconds":
        measure = "assumed time" if results.flops_per_second else "time"
    low, high = map(format_leverage, against.leverage_interval)
    crossing = "The laws do not cross within their reach."
    if against.crossing:
        crossing = (
            f"The laws cross at {format_budget({unit: against.crossing})}, "
            f"above which {against.lower_above_crossing} has the lower loss."
        )
    return (
        f"{state_verdict(against.verdict, name, results.baseline)}: "
        f"{state_difference(against.difference, against.interval)}. "
        f"Its leverage in {measure} over the best {results.baseline} model is "
        f"{format_leverage(against.leverage)} ({low} to {high}). {crossing}"
    )


def format_leverage(leverage: float | None) -> str:
    return f"{leverage:.2f}" if leverage else "beyond the ladder's reach"


def no_plan_sentence(name: str, needed: LadderNeeded) -> str:
    sizes = ", ".join(map(format_count, needed.active_parameters))
    tokens = ", ".join(map(format_count, needed.tokens))
    runs = needed.flags or f"{sizes} parameters, each on {tokens} tokens"
    sentence = (
        f"No plan for {name}: the budget is {format_ratio(needed.compute_ratio)} times its largest run, "
        f"and the limit is {MAX_COMPUTE_RATIO}. "
        f"This ladder would serve, for {format_cost(needed.flops, needed.seconds)}: {runs}."
    )
    if needed.passes and needed.passes > 1:
        sentence += (
            f" Its longest runs would make {format_ratio(needed.passes)} passes over the data, "
            "so give it more data."
        )
    return sentence
