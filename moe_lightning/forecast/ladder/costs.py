"""What a ladder costs, and which ladder a budget needs."""

from collections.abc import Sequence

from moe_lightning.forecast.ladder.runs import Rungs
from moe_lightning.forecast.ladder.token_prices import TokenPrices
from moe_lightning.forecast.laws.frontier import MAX_COMPUTE_RATIO, USEFUL_COMPUTE_RATIO
from moe_lightning.forecast.question import Budget, Unit
from moe_lightning.forecast.results import LadderCost, LadderNeeded, RungCost
from moe_lightning.study.design.arms import Arm


def run_cost(prices: TokenPrices, family: Arm, sized: Arm) -> RungCost:
    seconds_per_token = prices.seconds_per_token(family, sized.arch.d_model)
    return RungCost(
        family=family.name,
        width=sized.arch.d_model,
        active_parameters=sized.size.active_parameters,
        total_parameters=sized.size.total_parameters,
        tokens=sized.tokens,
        batch_size=sized.batch_size,
        flops=sized.size.flops_per_token * sized.tokens,
        seconds=seconds_per_token * sized.tokens if seconds_per_token else None,
    )


def rung_costs(prices: TokenPrices, rungs: Rungs) -> list[RungCost]:
    """For one seed."""
    return [
        run_cost(prices, arm, prices.ladder.arm_at(arm, width, tokens))
        for arm in prices.ladder.study.arms
        for width in rungs.widths
        for tokens in rungs.tokens
    ]


def total(costs: Sequence[RungCost], unit: Unit) -> float | None:
    """None for seconds before anything has been timed."""
    amounts = [getattr(cost, unit) for cost in costs]
    return None if None in amounts else sum(amounts)


def ladder_cost(prices: TokenPrices, budget: Budget | None) -> LadderCost:
    ladder = prices.ladder
    study = ladder.study
    runs = []
    tuning = {}  # by folder, since trials may share a run
    for arm in study.arms:
        runs += ladder.tuning_runs(arm) + ladder.rungs_of(arm)
        for trial in arm.trials:
            for run in ladder.trial_runs(arm, trial):
                tuning[run.path] = run_cost(prices, arm, trial.arm)
    rungs = rung_costs(prices, ladder.rungs)
    costs = list(tuning.values()) + rungs * len(study.seeds)
    share_of_budget = None
    if budget and (amount := total(costs, budget.unit)):
        share_of_budget = amount / budget.amount
    return LadderCost(
        rungs=rungs,
        seeds=study.seeds,
        runs=len(runs),
        tuning_runs=len(tuning),
        runs_left=len([run for run in runs if not run.has_ended]),
        flops=sum(cost.flops for cost in costs),
        seconds=total(costs, "seconds"),
        ladder_needed=out_of_reach(prices, budget),
        share_of_budget=share_of_budget,
    )


def out_of_reach(prices: TokenPrices, budget: Budget | None) -> LadderNeeded | None:
    """The ladder that would serve, if it is clear before training that no family can have a plan."""
    if budget is None:
        return None
    amounts = [getattr(cost, budget.unit) for cost in rung_costs(prices, prices.ladder.rungs)]
    if None in amounts:
        return None
    compute_ratio = budget.amount / max(amounts)
    return ladder_needed(prices, compute_ratio) if compute_ratio > MAX_COMPUTE_RATIO else None


def ladder_needed(prices: TokenPrices, compute_ratio: float) -> LadderNeeded:
    """The ladder for a budget of `compute_ratio` times the largest run of this one."""
    ladder = prices.ladder
    study = ladder.study
    rungs = ladder.grown(compute_ratio / USEFUL_COMPUTE_RATIO)
    costs = rung_costs(prices, rungs) * len(study.seeds)
    return LadderNeeded(
        compute_ratio=compute_ratio,
        active_parameters=[ladder.size_at(study.baseline, width).active_parameters for width in rungs.widths],
        tokens=rungs.tokens,
        flops=total(costs, "flops"),
        seconds=total(costs, "seconds"),
        widths=rungs.widths,
        flags=rungs.flags(),
        passes=study.passes(rungs.tokens[-1]),
    )
