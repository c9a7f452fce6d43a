"""The forecast that a ladder's runs give, with each plan priced at its own size."""

from collections.abc import Sequence

from moe_lightning.forecast.ladder.runs import Ladder, Rung
from moe_lightning.forecast.ladder.step_prices import StepPrices
from moe_lightning.forecast.laws.families import FamilyRuns, Forecast
from moe_lightning.forecast.laws.frontier import MAX_COMPUTE_RATIO
from moe_lightning.forecast.laws.intervals import HeldOutRun
from moe_lightning.forecast.question import Question

# A climb aims within the limit. Rounding, or a plan that uses the device better, must not cost it its answer.
CLIMBED_COMPUTE_RATIO = 5 * MAX_COMPUTE_RATIO


def forecast_of(
    ladder: Ladder, prices: StepPrices, question: Question, held_out: Sequence[HeldOutRun] | None = None
) -> Forecast:
    """A climb gives `held_out`, the forecasts that it wrote down for its stages."""
    ladder.measure_routing()
    study = ladder.study
    limit = MAX_COMPUTE_RATIO if held_out is None else CLIMBED_COMPUTE_RATIO
    families = [
        FamilyRuns(
            name=arm.name,
            runs=ladder.finished(arm),
            candidates=ladder.candidates(arm),
            seconds=prices.run_seconds(arm),
            corpus_tokens=arm.text.corpus_tokens,
            max_compute_ratio=limit,
        )
        for arm in study.arms
    ]
    return Forecast(families, study.baseline.name, question, held_out)


def priced_forecast(
    ladder: Ladder, prices: StepPrices, question: Question, held_out: Sequence[HeldOutRun] | None = None
) -> Forecast:
    """Forecast, and time each plan. Its price may move a plan to another width, which is timed too."""
    while True:
        forecast = forecast_of(ladder, prices, question, held_out)
        sizes = [
            Rung(name, plan.model.width or 0, round(plan.tokens)) for name, plan in forecast.plans.items()
        ]
        untimed = [size for size in sizes if not prices.has_timed(size)]
        if not untimed:
            return forecast
        prices.time(untimed)
