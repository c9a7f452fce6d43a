"""The laws of several families of models, their plans for one budget, and how those compare."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from moe_lightning.errors import UserError
from moe_lightning.forecast.laws.fitting import LawFit
from moe_lightning.forecast.laws.frontier import (
    ANY_RATIO,
    MAX_COMPUTE_RATIO,
    BudgetPlan,
    CandidateModel,
    Frontier,
    RunCost,
)
from moe_lightning.forecast.laws.intervals import HeldOutRun, Predictor, backtest
from moe_lightning.forecast.laws.law import FinishedRun, why_too_few
from moe_lightning.forecast.question import Question, Unit
from moe_lightning.report.verdicts import verdict_of

WIDEST_LEVERAGE = 4  # a leverage is left out if the ends of its interval differ by a larger factor


@dataclass(frozen=True)
class FamilyRuns:
    """What is known of a family: its finished runs, and the models that a plan may choose from it."""

    name: str
    runs: list[FinishedRun]
    candidates: list[CandidateModel]  # the smallest first
    seconds: RunCost | None = None  # None if nothing is known of its speed
    corpus_tokens: int | None = None
    max_compute_ratio: float = MAX_COMPUTE_RATIO


class Leverage(NamedTuple):
    value: float
    interval: tuple[float, float]


class Crossing(NamedTuple):
    budget: float
    lower_above: str  # the family that has the lower loss at larger budgets


class Forecast:
    """Laws for the families that have enough runs and, with a budget, plans for those that it is near."""

    def __init__(
        self,
        families: Sequence[FamilyRuns],
        baseline: str,
        question: Question,
        held_out: Sequence[HeldOutRun] | None = None,
    ) -> None:
        """`held_out` are forecasts that were made before their runs. Without them a backtest makes some."""
        self.families = {family.name: family for family in families}
        self.baseline = baseline
        self.question = question

        self.why_no_law = {each.name: reason for each in families if (reason := why_too_few(each.runs))}
        runs = {family.name: family.runs for family in families if family.name not in self.why_no_law}
        if not runs:
            name = max(families, key=lambda family: len(family.runs)).name
            raise UserError(f"no family has enough runs. Add some to {name}: {self.why_no_law[name]}")
        corpus_tokens = {family.name: family.corpus_tokens for family in families}
        self.fit = LawFit(runs, corpus_tokens)
        self.predictor = Predictor(self.fit, backtest(runs, corpus_tokens) if held_out is None else held_out)

        self.frontiers: dict[str, Frontier] = {}  # in the budget's unit
        self.plans: dict[str, BudgetPlan] = {}
        if budget := question.budget:
            for name in self.fit.names:
                frontier = self.frontier(name, budget.unit)
                self.frontiers[name] = frontier
                if frontier.reaches(budget.amount):
                    self.plans[name] = frontier.plan(budget.amount)

    def frontier(self, name: str, unit: Unit) -> Frontier:
        family = self.families[name]
        candidates = family.candidates
        limit = self.question.max_parameters
        if limit is not None:
            smallest = candidates[0].total_parameters
            if smallest is None:
                raise UserError(f"--max_parameters needs {name}'s sizes. Add a column total_parameters")
            candidates = [model for model in candidates if (model.total_parameters or 0) <= limit]
            if not candidates:
                raise UserError(f"the smallest {name} has {smallest:,.0f} parameters. Raise --max_parameters")
        cost = np.multiply if unit == "flops" else family.seconds
        assert cost is not None
        return Frontier(self.fit, name, candidates, cost, family.max_compute_ratio)

    @property
    def budget(self) -> float:
        assert self.question.budget is not None
        return self.question.budget.amount

    @property
    def lowest(self) -> str | None:
        """The family whose plan has the lowest loss."""
        return min(self.plans, key=lambda name: self.plans[name].val_loss, default=None)

    @property
    def winner(self) -> str | None:
        """That family, if it wins against every other that has a law."""
        lowest = self.lowest
        others = [name for name in self.fit.names if name != lowest]
        if lowest is None or not others or not self.plans.keys() >= set(others):
            return None
        intervals = (self.difference_interval(lowest, other, self.budget) for other in others)
        return lowest if all(verdict_of(interval) == "wins" for interval in intervals) else None

    def difference_interval(self, name: str, other: str, budget: float) -> tuple[float, float]:
        """Of the first family's best loss minus the other's.

        A family must not lose only because its runs did not try the other's ratio of tokens to parameters, so
        the interval also covers what it might do there.
        """
        ours = self.frontiers[name].plan(budget)
        theirs = self.frontiers[other].plan(budget)
        if ours.val_loss < theirs.val_loss:
            rivals = (ours, self._best_chance(other, budget, ours.ratio))
        else:
            rivals = (self._best_chance(name, budget, theirs.ratio), theirs)
        lows, highs = zip(
            self.predictor.difference_interval(name, ours.scale, other, theirs.scale),
            self.predictor.difference_interval(name, rivals[0].scale, other, rivals[1].scale),
            strict=True,
        )
        return min(lows), max(highs)

    def _best_chance(self, name: str, budget: float, ratio: float) -> BudgetPlan:
        frontier = self.frontiers[name]
        lowest, highest = frontier.ratios
        plan = frontier.plan(budget, (min(lowest, ratio), max(highest, ratio)))
        return frontier.plan(budget, ANY_RATIO) if plan.held_back_by == "ratio" else plan

    def leverage(self, name: str) -> Leverage | None:
        """What the baseline's best model needs for the family's loss, over the budget (Tian et al. 2025).

        None if the runs do not fix it.
        """
        ours = self.plans[name]
        theirs = self.plans[self.baseline]
        if ours.held_back_by or theirs.held_back_by:
            return None
        low, high = self.difference_interval(name, self.baseline, self.budget)
        losses = (theirs.val_loss + high, ours.val_loss, theirs.val_loss + low)
        least, value, most = map(self.frontiers[self.baseline].budget_for, losses)
        if least is None or value is None or most is None or most > WIDEST_LEVERAGE * least:
            return None
        return Leverage(value / self.budget, (least / self.budget, most / self.budget))

    def crossing(self, name: str) -> Crossing | None:
        """The budget at which the better of it and the baseline changes. Of several, the nearest.

        None unless each of the two wins on its side.
        """
        ours = self.frontiers[name]
        theirs = self.frontiers[self.baseline]

        def gap(ln_budget: float) -> float:
            return ours.plan(math.exp(ln_budget)).val_loss - theirs.plan(math.exp(ln_budget)).val_loss

        decided = []
        for budget in filter(theirs.reaches, ours.budgets()):
            verdict = verdict_of(self.difference_interval(name, self.baseline, budget))
            if verdict != "cannot tell":
                decided.append((math.log(budget), name if verdict == "wins" else self.baseline))
        crossings = [
            Crossing(math.exp(brentq(gap, below, above, xtol=1e-4)), later)
            for (below, earlier), (above, later) in pairwise(decided)
            if earlier != later
        ]
        return min(crossings, key=lambda each: abs(math.log(each.budget / self.budget)), default=None)
