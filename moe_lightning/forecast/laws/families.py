"""The laws of several families of models, and their plans for one budget."""

from collections.abc import Sequence
from dataclasses import dataclass

from moe_lightning.errors import UserError
from moe_lightning.forecast.laws.frontier import BudgetPlan, CandidateModel, Frontier
from moe_lightning.forecast.laws.intervals import Contrast, Predictor
from moe_lightning.forecast.laws.law import FinishedRun, why_too_few
from moe_lightning.forecast.question import Question, Unit
from moe_lightning.report.verdicts import verdict_of


@dataclass(frozen=True)
class FamilyRuns:
    """What is known of a family: its finished runs, and the models that a plan may choose from it."""

    name: str
    runs: list[FinishedRun]
    candidates: list[CandidateModel]  # the smallest first
    corpus_tokens: int | None = None


class Forecast:
    """Laws for the families that have enough runs and, with a budget, plans for those that it is near."""

    def __init__(self, families: Sequence[FamilyRuns], baseline: str, question: Question) -> None:
        self.families = {family.name: family for family in families}
        self.baseline = baseline
        self.question = question

        self.predictors: dict[str, Predictor] = {}
        self.why_no_law: dict[str, str] = {}
        for family in families:
            if reason := why_too_few(family.runs):
                self.why_no_law[family.name] = reason
            else:
                self.predictors[family.name] = Predictor(family.runs)
        if not self.predictors:
            name = max(families, key=lambda family: len(family.runs)).name
            raise UserError(f"no family has enough runs. Add some to {name}: {self.why_no_law[name]}")

        self.frontiers: dict[str, Frontier] = {}  # in the budget's unit
        self.plans: dict[str, BudgetPlan] = {}
        if budget := question.budget:
            for name in self.predictors:
                frontier = self.frontier(name, budget.unit)
                self.frontiers[name] = frontier
                if frontier.is_within_reach(budget.amount, tolerance=1e-3):
                    self.plans[name] = frontier.plan(budget.amount)

    def frontier(self, name: str, unit: Unit) -> Frontier:
        candidates = self.families[name].candidates
        limit = self.question.max_parameters
        if limit is not None:
            smallest = candidates[0].total_parameters
            if smallest is None:
                raise UserError(f"--max_parameters needs {name}'s sizes. Add a column total_parameters")
            candidates = [model for model in candidates if (model.total_parameters or 0) <= limit]
            if not candidates:
                raise UserError(f"the smallest {name} has {smallest:,.0f} parameters. Raise --max_parameters")
        return Frontier(self.predictors[name], candidates, unit)

    def contrast(self, name: str, other: str) -> Contrast:
        return Contrast(self.predictors[name], self.predictors[other])

    @property
    def lowest(self) -> str | None:
        """The family whose plan has the lowest loss."""
        return min(self.plans, key=lambda name: self.plans[name].val_loss, default=None)

    @property
    def winner(self) -> str | None:
        """That family, if it wins against every other that has a law."""
        lowest = self.lowest
        others = [name for name in self.predictors if name != lowest]
        if lowest is None or not others:
            return None
        return lowest if all(self._wins(lowest, other) for other in others) else None

    def _wins(self, name: str, other: str) -> bool:
        if other not in self.plans:
            return False
        _, interval = self.contrast(name, other).difference(self.plans[name].scale, self.plans[other].scale)
        return verdict_of(interval) == "wins"

    def leverage(self, loss: float) -> float | None:
        """What the baseline's best model needs to get to this loss, over the budget (Tian et al. 2025)."""
        assert self.question.budget is not None
        needed = self.frontiers[self.baseline].budget_for(loss)
        return None if needed is None else needed / self.question.budget.amount
