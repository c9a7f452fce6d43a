"""What a ladder costs."""

from collections import Counter
from collections.abc import Sequence

from moe_lightning.forecast.ladder.runs import Rung
from moe_lightning.forecast.ladder.stages import Outline
from moe_lightning.forecast.ladder.step_prices import StepPrices
from moe_lightning.forecast.question import Budget, Unit
from moe_lightning.forecast.results import LadderCost, RungCost
from moe_lightning.study.design.arms import Arm


def run_cost(prices: StepPrices, family: Arm, sized: Arm, seeds: int) -> RungCost:
    model = prices.ladder.model_at(family, sized.arch.d_model)
    seconds = prices.run_seconds(family)
    return RungCost(
        family=family.name,
        width=sized.arch.d_model,
        active_parameters=round(model.active_parameters),
        total_parameters=sized.size.total_parameters,
        tokens=sized.tokens,
        batch_size=sized.batch_size,
        flops=round(model.flops_per_token) * sized.tokens,
        seconds=float(seconds(float(model.flops_per_token), sized.tokens)) if seconds else None,
        layers=sized.arch.n_layers,
        seeds=seeds,
    )


def total(costs: Sequence[RungCost], unit: Unit) -> float | None:
    """None for seconds before anything has been timed."""
    if any(getattr(cost, unit) is None for cost in costs):
        return None
    return sum(getattr(cost, unit) * cost.seeds for cost in costs)


def ladder_cost(
    prices: StepPrices, rungs: Sequence[Rung], budget: Budget | None, outline: Outline | None
) -> LadderCost:
    """A ladder that climbs has an `outline`."""
    ladder = prices.ladder
    study = ladder.study
    runs = {}  # by folder, since trials may share a run
    tuning = {}
    for arm in study.arms:
        for trial in arm.trials:
            for run in ladder.trial_runs(arm, trial):
                runs[run.path] = run
                tuning[run.path] = run_cost(prices, arm, trial.arm, seeds=1)
    seeds: Counter[Rung] = Counter()
    for rung in rungs:
        own_runs = ladder.runs_at(rung)
        runs |= {run.path: run for run in own_runs}
        seeds[rung._replace(repeat=0)] += len(own_runs)
    rung_costs = [
        run_cost(prices, arm, ladder.arm_at(arm, rung.width, rung.tokens), count)
        for arm in study.arms
        for rung, count in seeds.items()
        if rung.family == arm.name
    ]
    costs = [*tuning.values(), *rung_costs]
    share_of_budget = most_share = None
    if budget and (amount := total(costs, budget.unit)):
        share_of_budget = amount / budget.amount
        if outline:
            for_tuning = total(list(tuning.values()), budget.unit) or 0
            most_share = (outline.allowance.amount * len(study.seeds) + for_tuning) / budget.amount
    return LadderCost(
        rungs=rung_costs,
        seeds=study.seeds,
        runs=len(runs),
        tuning_runs=len(tuning),
        runs_left=len([run for run in runs.values() if not run.has_ended]),
        flops=sum(cost.flops * cost.seeds for cost in costs),
        seconds=total(costs, "seconds"),
        share_of_budget=share_of_budget,
        stages=outline.stages if outline else None,
        most_share_of_budget=most_share,
    )
