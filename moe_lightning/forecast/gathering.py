"""From fitted laws to a forecast's results."""

import math
from collections.abc import Sequence
from statistics import fmean

from moe_lightning.errors import UserError
from moe_lightning.forecast.caveats import Evidence, of_forecast
from moe_lightning.forecast.laws.families import Forecast
from moe_lightning.forecast.laws.frontier import USEFUL_COMPUTE_RATIO, Frontier
from moe_lightning.forecast.laws.intervals import HeldOutRun
from moe_lightning.forecast.question import Budget, Unit
from moe_lightning.forecast.results import (
    AgainstBaseline,
    DifferenceBacktest,
    FamilyResults,
    ForecastResults,
    FrontierPoint,
    LadderNeeded,
    LossBacktest,
    PlanResults,
    PredictedDifference,
    PredictedRun,
    Prediction,
)
from moe_lightning.forecast.table import FLOPS_PER_PARAMETER, TableRow
from moe_lightning.report.verdicts import verdict_of
from moe_lightning.version import __version__

PROPOSED_SHARES = (1 / 4, 1 / 2, 1)


def gather(evidence: Evidence, command: str) -> ForecastResults:
    forecast = evidence.forecast
    question = forecast.question
    return ForecastResults(
        version=__version__,
        budget={question.budget.unit: question.budget.amount} if question.budget else None,
        max_parameters=question.max_parameters,
        flops_per_second=question.flops_per_second,
        baseline=forecast.baseline,
        families={name: describe_family(forecast, name) for name in forecast.families},
        lowest=forecast.lowest,
        winner=forecast.winner,
        predictions=evidence.predictions,
        caveats=[caveat.text for caveat in of_forecast.caveats_of(evidence)],
        command=command,
    )


def describe_family(forecast: Forecast, name: str) -> FamilyResults:
    runs = forecast.families[name].runs
    family = FamilyResults(runs, corpus_tokens=forecast.families[name].corpus_tokens)
    fit = forecast.fit
    if name not in fit.names:
        return family
    family.law = fit.law(name)
    family.fit_error = fit.scatter(name)
    if held_out := forecast.predictor.held_out[name]:
        family.backtest = describe_backtest(held_out)
    family.frontiers["flops"] = describe_frontier(forecast, name, "flops")
    if seconds := forecast.families[name].seconds:
        family.frontiers["seconds"] = describe_frontier(forecast, name, "seconds")
        family.run_seconds = [float(seconds(run.flops / run.tokens, run.tokens)) for run in runs]
    if name in forecast.plans:
        family.plan = describe_plan(forecast, name)
    elif forecast.question.budget and forecast.frontiers[name].is_too_far(forecast.budget):
        family.ladder_needed = propose_ladder(forecast.frontiers[name], forecast.question.budget)
    if name != forecast.baseline and forecast.baseline in fit.names:
        family.against_baseline = against_baseline(forecast, name)
    return family


def describe_frontier(forecast: Forecast, name: str, unit: Unit) -> list[FrontierPoint]:
    frontier = forecast.frontier(name, unit)
    points = []
    for budget in frontier.budgets():
        plan = frontier.plan(budget)
        points.append(FrontierPoint(budget, plan.val_loss, forecast.predictor.interval(name, plan.scale)))
    return points


def describe_backtest(held_out: Sequence[HeldOutRun]) -> LossBacktest:
    errors = [abs(math.expm1(each.error)) for each in held_out]
    runs = [PredictedRun(**vars(each.run), predicted=each.predicted) for each in held_out]
    return LossBacktest(max(each.compute_ratio for each in held_out), fmean(errors), max(errors), runs)


def describe_difference_backtest(pairs: Sequence[tuple[HeldOutRun, HeldOutRun]]) -> DifferenceBacktest | None:
    if not pairs:
        return None
    errors = [abs(math.expm1(ours.error - theirs.error)) for ours, theirs in pairs]
    runs = [
        PredictedDifference(
            active_parameters=ours.run.active_parameters,
            tokens=ours.run.tokens,
            difference=ours.run.val_loss - theirs.run.val_loss,
            predicted=ours.predicted - theirs.predicted,
        )
        for ours, theirs in pairs
    ]
    return DifferenceBacktest(fmean(errors), max(errors), runs)


def describe_plan(forecast: Forecast, name: str) -> PlanResults:
    plan = forecast.plans[name]
    model = plan.model
    smallest, largest = plan.nearly_best
    corpus_tokens = forecast.families[name].corpus_tokens
    seconds = forecast.families[name].seconds
    return PlanResults(
        active_parameters=round(model.active_parameters),
        total_parameters=round(model.total_parameters) if model.total_parameters else None,
        width=model.width,
        tokens=round(plan.tokens),
        passes=plan.tokens / corpus_tokens if corpus_tokens else None,
        flops=plan.flops,
        seconds=float(seconds(model.flops_per_token, plan.tokens)) if seconds else None,
        compute_ratio=plan.flops / forecast.frontiers[name].largest_flops,
        val_loss=plan.val_loss,
        interval=forecast.predictor.interval(name, plan.scale),
        parameter_range=(round(smallest.active_parameters), round(largest.active_parameters)),
        width_range=(smallest.width, largest.width) if smallest.width and largest.width else None,
        held_back_by=plan.held_back_by,
    )


def against_baseline(forecast: Forecast, name: str) -> AgainstBaseline:
    baseline = forecast.baseline
    found = AgainstBaseline(describe_difference_backtest(forecast.predictor.held_out_pairs(name, baseline)))
    if name not in forecast.plans or baseline not in forecast.plans:
        return found

    found.difference = forecast.plans[name].val_loss - forecast.plans[baseline].val_loss
    found.interval = forecast.difference_interval(name, baseline, forecast.budget)
    found.verdict = verdict_of(found.interval)
    if leverage := forecast.leverage(name):
        found.leverage, found.leverage_interval = leverage
    if crossing := forecast.crossing(name):
        found.crossing, found.lower_above_crossing = crossing
    return found


def propose_ladder(frontier: Frontier, budget: Budget) -> LadderNeeded:
    """Three sizes at three token counts, each half the next, up to the best run of a useful size."""
    largest_cost = budget.amount / USEFUL_COMPUTE_RATIO
    largest = frontier.plan(largest_cost)
    total_cost = largest_cost * sum(PROPOSED_SHARES) ** 2
    return LadderNeeded(
        compute_ratio=frontier.compute_ratio(budget.amount),
        active_parameters=[round(share * largest.model.active_parameters) for share in PROPOSED_SHARES],
        tokens=[round(share * largest.tokens) for share in PROPOSED_SHARES],
        flops=total_cost if budget.unit == "flops" else None,
        seconds=total_cost if budget.unit == "seconds" else None,
    )


def predict(forecast: Forecast, row: TableRow) -> Prediction:
    names = {name.casefold(): name for name in forecast.fit.names}
    name = names.get(row.family.casefold())
    if name is None:
        raise UserError(
            f"line {row.line} of --predict is of the family {row.family!r}, which has no law. "
            f"There is one for: {', '.join(forecast.fit.names)}"
        )
    largest = max(run.flops for run in forecast.families[name].runs)
    scale = (row.active_parameters, row.tokens)
    return Prediction(
        family=name,
        active_parameters=row.active_parameters,
        tokens=row.tokens,
        compute_ratio=FLOPS_PER_PARAMETER * math.prod(scale) / largest,
        val_loss=forecast.predictor.loss(name, scale),
        interval=forecast.predictor.interval(name, scale),
    )
