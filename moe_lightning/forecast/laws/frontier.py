"""What a budget buys: a family's best size and tokens, and the budget at which two families cross."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moe_lightning.forecast.laws.intervals import Predictor
from moe_lightning.forecast.laws.law import Array, Scale
from moe_lightning.forecast.question import Unit

MAX_COMPUTE_RATIO = 100  # no plan has more than this many times the FLOPs of its family's largest run
USEFUL_COMPUTE_RATIO = 30  # a ladder that is proposed for a budget aims at this, well inside the limit


@dataclass(frozen=True)
class CandidateModel:
    """A size that a plan may choose."""

    active_parameters: float
    total_parameters: float | None
    flops_per_token: float
    seconds_per_token: float | None = None
    width: int | None = None  # None for a family from a table

    def cost_per_token(self, unit: Unit) -> float:
        cost = self.flops_per_token if unit == "flops" else self.seconds_per_token
        assert cost is not None
        return cost


@dataclass(frozen=True)
class BudgetPlan:
    """The model that is best for a budget, and the tokens that the budget then buys."""

    model: CandidateModel
    tokens: float
    val_loss: float

    @property
    def scale(self) -> Scale:
        return self.model.active_parameters, self.tokens

    @property
    def flops(self) -> float:
        return self.model.flops_per_token * self.tokens


class Frontier:
    """The lowest loss that a family's law gives for each budget, over the models that it may choose."""

    def __init__(self, predictor: Predictor, candidates: Sequence[CandidateModel], unit: Unit) -> None:
        self.predictor = predictor
        self.candidates = candidates
        self.unit = unit
        self._parameters = np.array([model.active_parameters for model in candidates], dtype=float)
        self._token_costs = np.array([model.cost_per_token(unit) for model in candidates], dtype=float)

    def plan(self, budget: float) -> BudgetPlan:
        tokens = budget / self._token_costs
        losses = self.predictor.law.loss(self._parameters, tokens)
        best = int(np.argmin(losses))
        return BudgetPlan(self.candidates[best], float(tokens[best]), float(losses[best]))

    def compute_ratio(self, plan: BudgetPlan) -> float:
        """The plan's FLOPs over those of the family's largest run."""
        return plan.flops / float(self.predictor.fit.flops.max())

    def is_within_reach(self, budget: float, tolerance: float = 0.0) -> bool:
        return self.compute_ratio(self.plan(budget)) <= MAX_COMPUTE_RATIO * (1 + tolerance)

    def budget_for(self, loss: float) -> float | None:
        """The least budget that gets to this loss. None if that is out of reach."""
        law = self.predictor.law
        token_terms = loss - law.E - law.size_term(self._parameters)
        can_reach = token_terms > 0
        ln_tokens = np.log(law.B / token_terms[can_reach]) / law.beta
        ln_budgets = np.log(self._token_costs[can_reach]) + ln_tokens
        budget = math.exp(ln_budgets.min(initial=200))  # far out of reach, and still finite
        return budget if budget > 0 and self.is_within_reach(budget) else None

    def run_costs(self) -> Array:
        """What the family's runs cost, in this frontier's unit."""
        fit = self.predictor.fit
        if self.unit == "flops":
            return fit.flops
        ln_costs = np.interp(np.log(fit.parameters), np.log(self._parameters), np.log(self._token_costs))
        return fit.tokens * np.exp(ln_costs)

    def budgets(self) -> list[float]:
        """A grid from the smallest run to as far as a plan may go."""
        costs = self.run_costs()
        grid = np.geomspace(costs.min(), MAX_COMPUTE_RATIO * costs.max(), 60).tolist()
        return [budget for budget in grid if self.is_within_reach(budget, tolerance=1e-9)]


class Crossing(NamedTuple):
    budget: float
    ours_leads_above: bool


def find_crossing(ours: Frontier, theirs: Frontier, near: float) -> Crossing | None:
    """The budget at which the better family changes, within the reach of both. Of several, the nearest."""
    our_budgets = ours.budgets()
    their_budgets = theirs.budgets()
    if not our_budgets or not their_budgets:
        return None
    start = max(our_budgets[0], their_budgets[0])
    end = min(our_budgets[-1], their_budgets[-1])
    if start >= end:
        return None
    grid = np.geomspace(start, end, 500)
    ours_leads = np.array([ours.plan(budget).val_loss < theirs.plan(budget).val_loss for budget in grid])
    changes = np.flatnonzero(ours_leads[:-1] != ours_leads[1:])
    crossings = [Crossing(math.sqrt(grid[at] * grid[at + 1]), bool(ours_leads[at + 1])) for at in changes]
    return min(crossings, key=lambda crossing: abs(math.log(crossing.budget / near)), default=None)
