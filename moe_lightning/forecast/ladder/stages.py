"""Lays out a climb: its stages of compute, the runs that each is expected to need, and what it may spend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moe_lightning.errors import require
from moe_lightning.forecast.counts import format_about
from moe_lightning.forecast.ladder.runs import Ladder, Rung
from moe_lightning.forecast.ladder.scaling import nearest
from moe_lightning.forecast.ladder.step_prices import StepPrices
from moe_lightning.forecast.laws.frontier import MAX_COMPUTE_RATIO, MOST_PASSES, tokens_for
from moe_lightning.forecast.question import Budget, Unit
from moe_lightning.study.design.arms import Arm

STAGE_STEP = math.sqrt(10)  # in FLOPs
WIDTH_STEP = math.sqrt(2)  # between the runs of a stage, which is about a factor of 2 in parameters
FEWEST_STAGES = 3
MOST_STAGES = 4
NEAREST_REACH = 10  # by default the budget is at least this many times the last stage
LARGEST_SHARE = 0.5  # of the budget
LARGEST_RUNS = 10  # and the ladder costs at most as much as this many of its largest run
FIRST_RATIO = 20  # of tokens to parameters, until runs say better
SHRINKING = 10**-0.1


@dataclass(frozen=True)
class Outline:
    stages: list[float]  # the FLOPs of each run of a stage, ascending
    rungs: list[Rung]  # as expected. The climb moves their widths
    allowance: Budget  # for one seed of all runs


class Stages:
    """The runs that a stage may have."""

    def __init__(self, ladder: Ladder, prices: StepPrices) -> None:
        self.ladder = ladder
        self.prices = prices
        # All families and budgets take their widths from one coarse list, so that their runs are twins.
        own_width = ladder.study.baseline.arch.d_model
        wanted = (own_width * WIDTH_STEP**power for power in range(-24, 25))
        self.widths = sorted({nearest(ladder.usable_widths, width) for width in wanted})

    def rung(self, arm: Arm, width: int, flops: float) -> Rung:
        return Rung(arm.name, width, max(1, round(flops / self.ladder.model_at(arm, width).flops_per_token)))

    def first_guess(self, arm: Arm, flops: float) -> int:
        """The width whose run has about `FIRST_RATIO` tokens a parameter."""
        misses = {}
        for width in self.widths:
            ratio = self.rung(arm, width, flops).tokens / self.ladder.model_at(arm, width).active_parameters
            misses[width] = abs(math.log(ratio / FIRST_RATIO))
            if ratio < FIRST_RATIO:
                break
        return min(misses, key=lambda width: misses[width])

    def around(self, arm: Arm, width: int, flops: float) -> list[Rung]:
        """The run of that width, and one on either side."""
        first = max(0, min(self.widths.index(width) - 1, len(self.widths) - 3))
        return [self.rung(arm, each, flops) for each in self.widths[first : first + 3]]

    def is_steady(self, rung: Rung) -> bool:
        return self.ladder.batch_rules[rung.family].is_steady(rung.tokens)

    def cost(self, rungs: Sequence[Rung], unit: Unit) -> float:
        return sum(self.prices.cost(rung, unit) or 0 for rung in rungs)

    def expected(self, stages: Sequence[float]) -> list[Rung]:
        """The last stage costs more than all others together, so it has only the best size."""
        rungs = []
        for flops in stages:
            for arm in self.ladder.study.arms:
                width = self.first_guess(arm, flops)
                rungs += (
                    [self.rung(arm, width, flops)] if flops == stages[-1] else self.around(arm, width, flops)
                )
        return rungs

    def up_to(self, last: float) -> list[float]:
        """The stages that are long enough to be steady."""
        arms = self.ladder.study.arms
        stages = [float(f"{last / STAGE_STEP**below:.2g}") for below in reversed(range(MOST_STAGES))]
        return [
            flops
            for flops in stages
            if all(self.is_steady(self.rung(arm, self.first_guess(arm, flops), flops)) for arm in arms)
        ]

    def outline(self, budget: Budget | None, reach: float | None) -> Outline:
        """A budget in time needs `time_the_device` first. Without a budget, the last stage is the config."""
        study = self.ladder.study
        own_flops = float(study.baseline.size.flops_per_token * study.baseline.tokens)
        if budget is None:
            budget, reach = Budget(NEAREST_REACH * own_flops, "flops"), NEAREST_REACH
        budget_flops = self._flops_of(budget)
        most_runs = LARGEST_RUNS * max(1, len(study.arms) / 2)
        is_chosen = reach is not None
        if reach is None:
            reach = float(np.clip(budget_flops / own_flops, NEAREST_REACH, MAX_COMPUTE_RATIO))
        share = most_runs / 2 / reach if is_chosen else min(LARGEST_SHARE, LARGEST_RUNS / reach)
        allowance = Budget(share * budget.amount, budget.unit)

        last = budget_flops / reach
        if budget.unit == "seconds":  # so that another timing mostly finds the same runs
            last = SHRINKING ** math.ceil(math.log(last, SHRINKING))
        while True:
            stages = self.up_to(last)
            require(
                len(stages) >= FEWEST_STAGES,
                "this budget is too small to climb to: the ladder's first runs would have too few steps to "
                "tell of longer ones. Try the models at this size with `compare`, raise --budget, or lower "
                "model.arch.context_length",
            )
            rungs = self.expected(stages)
            cost = self.cost(rungs, budget.unit)
            if is_chosen or cost <= allowance.amount:
                self._check_data(rungs)
                return Outline(stages, rungs, Budget(max(cost, allowance.amount), budget.unit))
            last *= SHRINKING

    def time_the_device(self) -> None:
        """Time two small sizes of each family, from which a budget in time is turned into FLOPs."""
        baseline = self.ladder.study.baseline
        own_flops = baseline.size.flops_per_token * baseline.tokens
        self.prices.time(
            [
                self.rung(arm, self.first_guess(arm, flops), flops)
                for flops in (own_flops / 3, own_flops / 100)
                for arm in self.ladder.study.arms
            ]
        )

    def _flops_of(self, budget: Budget) -> float:
        """What the budget buys for the slowest family, at about `FIRST_RATIO` tokens a parameter."""
        if budget.unit == "flops":
            return budget.amount
        bought = []
        for arm in self.ladder.study.arms:
            seconds = self.prices.run_seconds(arm)
            assert seconds is not None
            for width in self.widths:
                model = self.ladder.model_at(arm, width)
                (tokens,) = tokens_for(budget.amount, seconds, np.array([float(model.flops_per_token)]))
                if tokens < FIRST_RATIO * model.active_parameters:
                    break
            bought.append(tokens * model.flops_per_token)
        return min(bought)

    def _check_data(self, rungs: Sequence[Rung]) -> None:
        longest = max(rungs, key=self.ladder.passes)
        passes = self.ladder.passes(longest)
        require(
            passes <= MOST_PASSES,
            f"this budget needs more data: even its ladder would train on {format_about(longest.tokens)} "
            f"tokens, or {passes:,.0f} passes over the data. Give a larger --data.source, or lower --budget",
        )
