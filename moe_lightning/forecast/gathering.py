"""From fitted laws to a forecast's results."""

import math
from collections.abc import Sequence
from statistics import fmean

from moe_lightning.errors import UserError
from moe_lightning.forecast.caveats import Evidence, of_forecast
from moe_lightning.forecast.laws.families import Forecast
from moe_lightning.forecast.laws.frontier import USEFUL_COMPUTE_RATIO, Frontier, find_crossing
from moe_lightning.forecast.laws.intervals import Backtest, Contrast, HeldOutRun
from moe_lightning.forecast.question import Budget
from moe_lightning.forecast.results import (
    AgainstBaseline,
    DifferenceBacktest,
    FamilyResults,
    ForecastResults,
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
    family = FamilyResults(forecast.families[name].runs)
    predictor = forecast.predictors.get(name)
    if predictor is None:
        return family
    family.law = predictor.law
    family.fit_error = predictor.fit.scatter
    if predictor.backtest:
        family.backtest = describe_backtest(predictor.backtest)
    if name in forecast.plans:
        family.plan = describe_plan(forecast, name)
    elif forecast.question.budget:
        family.ladder_needed = propose_ladder(forecast.frontiers[name], forecast.question.budget)
    if name != forecast.baseline and forecast.baseline in forecast.predictors:
        family.against_baseline = against_baseline(forecast, name)
    return family


def relative_errors(held_out: Sequence[HeldOutRun]) -> list[float]:
    return [abs(math.expm1(each.error)) for each in held_out]


def describe_backtest(backtest: Backtest) -> LossBacktest:
    errors = relative_errors(backtest.held_out)
    runs = [PredictedRun(**vars(each.run), predicted=each.predicted) for each in backtest.held_out]
    return LossBacktest(backtest.compute_ratio, fmean(errors), max(errors), runs)


def describe_difference_backtest(contrast: Contrast) -> DifferenceBacktest | None:
    if not contrast.held_out:
        return None
    errors = relative_errors(contrast.held_out)
    runs = [
        PredictedDifference(
            active_parameters=ours.run.active_parameters,
            tokens=ours.run.tokens,
            difference=ours.run.val_loss - theirs.run.val_loss,
            predicted=ours.predicted - theirs.predicted,
        )
        for ours, theirs in contrast.held_out_pairs
    ]
    return DifferenceBacktest(fmean(errors), max(errors), runs)


def describe_plan(forecast: Forecast, name: str) -> PlanResults:
    plan = forecast.plans[name]
    model = plan.model
    corpus_tokens = forecast.families[name].corpus_tokens
    return PlanResults(
        active_parameters=round(model.active_parameters),
        total_parameters=round(model.total_parameters) if model.total_parameters else None,
        width=model.width,
        tokens=round(plan.tokens),
        passes=plan.tokens / corpus_tokens if corpus_tokens else None,
        flops=plan.flops,
        seconds=model.seconds_per_token * plan.tokens if model.seconds_per_token else None,
        compute_ratio=forecast.frontiers[name].compute_ratio(plan),
        val_loss=plan.val_loss,
        interval=forecast.predictors[name].interval(plan.scale),
    )


def against_baseline(forecast: Forecast, name: str) -> AgainstBaseline:
    baseline = forecast.baseline
    budget = forecast.question.budget
    contrast = forecast.contrast(name, baseline)
    found = AgainstBaseline(describe_difference_backtest(contrast))
    if budget is None or name not in forecast.plans or baseline not in forecast.plans:
        return found

    ours = forecast.plans[name]
    theirs = forecast.plans[baseline]
    found.difference, found.interval = contrast.difference(ours.scale, theirs.scale)
    found.verdict = verdict_of(found.interval)
    found.leverage = forecast.leverage(ours.val_loss)
    low, high = found.interval
    found.leverage_interval = (
        forecast.leverage(theirs.val_loss + high),
        forecast.leverage(theirs.val_loss + low),
    )
    crossing = find_crossing(forecast.frontiers[name], forecast.frontiers[baseline], budget.amount)
    if crossing:
        found.crossing = crossing.budget
        found.lower_above_crossing = name if crossing.ours_leads_above else baseline
    return found


def propose_ladder(frontier: Frontier, budget: Budget) -> LadderNeeded:
    """Three sizes at three token counts, each half the next, up to the best run of a useful size."""
    largest_cost = budget.amount / USEFUL_COMPUTE_RATIO
    largest = frontier.plan(largest_cost)
    total_cost = largest_cost * sum(PROPOSED_SHARES) ** 2
    return LadderNeeded(
        compute_ratio=frontier.compute_ratio(frontier.plan(budget.amount)),
        active_parameters=[round(share * largest.model.active_parameters) for share in PROPOSED_SHARES],
        tokens=[round(share * largest.tokens) for share in PROPOSED_SHARES],
        flops=total_cost if budget.unit == "flops" else None,
        seconds=total_cost if budget.unit == "seconds" else None,
    )


def predict(forecast: Forecast, row: TableRow) -> Prediction:
    names = {name.casefold(): name for name in forecast.predictors}
    name = names.get(row.family.casefold())
    if name is None:
        raise UserError(
            f"line {row.line} of --predict is of the family {row.family!r}, which has no law. "
            f"There is one for: {', '.join(forecast.predictors)}"
        )
    predictor = forecast.predictors[name]
    scale = (row.active_parameters, row.tokens)
    return Prediction(
        family=name,
        active_parameters=row.active_parameters,
        tokens=row.tokens,
        compute_ratio=FLOPS_PER_PARAMETER * math.prod(scale) / float(predictor.fit.flops.max()),
        val_loss=predictor.loss(scale),
        interval=predictor.interval(scale),
    )
