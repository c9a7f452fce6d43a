"""What a budget buys: a family's best size and tokens, among the ratios of the two that its runs tried."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.optimize import brentq

from moe_lightning.forecast.laws.fitting import LawFit
from moe_lightning.forecast.laws.law import Array, Scale

MAX_COMPUTE_RATIO = 100  # no plan has more than this many times the FLOPs of its family's largest run
USEFUL_COMPUTE_RATIO = 30  # a ladder that is proposed for a budget aims at this, well inside the limit
NEARLY_BEST = 0.01  # of the loss
RATIO_TOLERANCE = 1.02
MOST_PASSES = 4  # up to here, repeated text is nearly as good as new (Muennighoff et al. 2023)
SPENT = 0.9  # a plan that takes less of the tokens that its budget buys is held back
ANY_RATIO = (0.0, math.inf)

RunCost = Callable[[Any, Any], Any]  # of runs with so many FLOPs a token and so many tokens, elementwise
Limit = Literal["ratio", "data"]


@dataclass(frozen=True)
class CandidateModel:
    """A size that a plan may choose."""

    active_parameters: float
    total_parameters: float | None
    flops_per_token: float
    width: int | None = None  # None for a family from a table


@dataclass(frozen=True)
class BudgetPlan:
    """The model that is best for a budget, and its tokens."""

    model: CandidateModel
    tokens: float
    val_loss: float
    nearly_best: tuple[CandidateModel, CandidateModel]  # the smallest and the largest that do about as well
    held_back_by: Limit | None  # why it does not spend its budget

    @property
    def scale(self) -> Scale:
        return self.model.active_parameters, self.tokens

    @property
    def ratio(self) -> float:
        return self.tokens / self.model.active_parameters

    @property
    def flops(self) -> float:
        return self.model.flops_per_token * self.tokens


def tokens_for(budget: float, cost: RunCost, flops_per_token: Array) -> Array:
    """How many tokens the budget buys for each model."""
    if cost is np.multiply:
        return budget / flops_per_token
    ln_tokens = np.zeros_like(flops_per_token)
    for step in 32 / 2 ** np.arange(20):  # a bisection, since a step's fixed cost has no inverse in a formula
        ln_tokens += step * (cost(flops_per_token, np.exp(ln_tokens + step)) <= budget)
    return np.exp(ln_tokens)


class Frontier:
    """The lowest loss that a family's law gives for each budget, over the models that it may choose."""

    def __init__(
        self,
        fit: LawFit,
        name: str,
        candidates: Sequence[CandidateModel],
        cost: RunCost,
        max_compute_ratio: float = MAX_COMPUTE_RATIO,
    ) -> None:
        """The candidates ascend. Budgets are in the unit of `cost`."""
        self.fit = fit
        self.name = name
        self.candidates = candidates
        self.cost = cost
        self.max_compute_ratio = max_compute_ratio
        self._parameters = np.array([model.active_parameters for model in candidates], dtype=float)
        self._flops_per_token = np.array([model.flops_per_token for model in candidates], dtype=float)
        self._tokens: dict[float, Array] = {}  # that a budget buys for each candidate

        own = fit.of(name)
        tokens = fit.tokens[own]
        ratios = tokens / fit.parameters[own]
        self.ratios = float(ratios.min()), float(ratios.max())  # of tokens to parameters, as tried
        self.most_tokens = max(MOST_PASSES * (fit.corpus_tokens[name] or math.inf), tokens.max())
        self.largest_flops = float(fit.flops[own].max())
        self.run_costs = cost(fit.flops[own] / tokens, tokens)

    def _affordable(self, budget: float) -> Array:
        if budget not in self._tokens:
            self._tokens[budget] = tokens_for(budget, self.cost, self._flops_per_token)
        return self._tokens[budget]

    def plan(self, budget: float, ratios: tuple[float, float] | None = None) -> BudgetPlan:
        """`ratios` takes the place of those that were tried."""
        lowest, highest = ratios or self.ratios
        affordable = self._affordable(budget)
        within_ratio = highest * RATIO_TOLERANCE * self._parameters
        tokens = np.minimum(affordable, np.minimum(within_ratio, self.most_tokens))
        is_allowed = tokens * RATIO_TOLERANCE >= lowest * self._parameters
        is_allowed[0] |= not is_allowed.any()  # a budget below the smallest model's, which `reaches` refuses
        losses = np.where(is_allowed, self.fit.loss(self.name, self._parameters, tokens), np.inf)
        best = int(np.argmin(losses))
        near = np.flatnonzero(losses <= losses[best] * (1 + NEARLY_BEST))
        held_back_by: Limit | None = None
        if tokens[best] < SPENT * affordable[best]:
            held_back_by = "data" if self.most_tokens < within_ratio[best] else "ratio"
        return BudgetPlan(
            model=self.candidates[best],
            tokens=float(tokens[best]),
            val_loss=float(losses[best]),
            nearly_best=(self.candidates[near[0]], self.candidates[near[-1]]),
            held_back_by=held_back_by,
        )

    def compute_ratio(self, budget: float) -> float:
        """The FLOPs that the budget buys for the plan's model, over those of the family's largest run."""
        planned = np.searchsorted(self._parameters, self.plan(budget).model.active_parameters)
        return float(self._flops_per_token[planned] * self._affordable(budget)[planned]) / self.largest_flops

    def is_too_far(self, budget: float) -> bool:
        return self.compute_ratio(budget) > self.max_compute_ratio * 1.001

    def reaches(self, budget: float) -> bool:
        """Whether there is a plan: the budget is not too far, and buys enough tokens for some model."""
        return not self.is_too_far(budget) and self.plan(budget).ratio * RATIO_TOLERANCE >= self.ratios[0]

    def budget_for(self, loss: float) -> float | None:
        """The least budget that gets to this loss. None if that is below the runs, or out of reach."""

        def gap(ln_budget: float) -> float:
            return self.plan(math.exp(ln_budget)).val_loss - loss

        least = math.log(self.run_costs.min())
        most = math.log(self.run_costs.max() * self.max_compute_ratio)
        if not gap(least) > 0 > gap(most):
            return None
        budget = math.exp(brentq(gap, least, most, xtol=1e-4))
        return budget if self.reaches(budget) else None

    def budgets(self) -> list[float]:
        """A grid from the smallest run to as far as a plan may go."""
        farthest = min(self.max_compute_ratio, MAX_COMPUTE_RATIO) * self.run_costs.max()
        grid = np.geomspace(self.run_costs.min(), farthest, 30).tolist()
        return [budget for budget in grid if self.reaches(budget)]
