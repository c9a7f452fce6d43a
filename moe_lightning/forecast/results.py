"""What a forecast finds. These types are forecast.json and `--json`: a field's name is its key.

A figure that does not exist, such as a plan without a budget, is None.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_lightning.errors import UserError
from moe_lightning.forecast.laws.frontier import Limit
from moe_lightning.forecast.laws.law import FinishedRun, Law
from moe_lightning.forecast.question import Unit
from moe_lightning.report.plain_data import from_plain
from moe_lightning.report.verdicts import Verdict
from moe_lightning.runs import migrate
from moe_lightning.study.results import FillingSize, Interval, Machine


@dataclass(frozen=True)
class PredictedRun(FinishedRun):
    predicted: float


@dataclass(frozen=True)
class LossBacktest:
    compute_ratio: float  # the largest held-out run over the largest kept one
    mean_error: float
    worst_error: float
    runs: list[PredictedRun]


@dataclass(frozen=True)
class FrontierPoint:
    """The best model's loss for a budget."""

    budget: float
    val_loss: float
    interval: Interval


@dataclass(frozen=True)
class PredictedDifference:
    active_parameters: float
    tokens: float
    difference: float
    predicted: float


@dataclass(frozen=True)
class DifferenceBacktest:
    mean_error: float
    worst_error: float
    runs: list[PredictedDifference]


@dataclass
class PlanResults:
    active_parameters: int
    total_parameters: int | None
    width: int | None
    tokens: int
    passes: float | None
    flops: float
    seconds: float | None
    compute_ratio: float  # over the family's largest run
    val_loss: float
    interval: Interval
    # The smallest and the largest model whose loss is within 1% of the plan's, at a ratio that was tried.
    parameter_range: tuple[int, int] | None = None
    width_range: tuple[int, int] | None = None
    held_back_by: Limit | None = None  # why it does not spend the budget
    layers: int | None = None
    config: str | None = None  # the file that trains it, if the family comes from a config
    filling_size: FillingSize | None = None  # under a budget in time, if its steps leave the card idle
    # The rest is filled in once the plan has been trained.
    measured_val_loss: float | None = None
    error: float | None = None
    is_inside: bool | None = None
    measured_seconds: float | None = None


@dataclass
class AgainstBaseline:
    backtest: DifferenceBacktest | None
    # The rest needs a plan for both families.
    difference: float | None = None
    interval: Interval | None = None
    verdict: Verdict | None = None
    leverage: float | None = None  # None too if the runs do not fix it, as is the crossing
    leverage_interval: Interval | None = None
    crossing: float | None = None  # the budget at which the better family changes
    lower_above_crossing: str | None = None
    measured_difference: float | None = None
    measured_leverage: float | None = None


@dataclass(frozen=True, kw_only=True)
class LadderNeeded:
    """A ladder that would bring a budget within reach, and what it would cost."""

    compute_ratio: float  # of the budget, over the largest run that there is
    active_parameters: list[int]
    tokens: list[int]
    flops: float | None = None
    seconds: float | None = None


@dataclass
class FamilyResults:
    runs: list[FinishedRun]
    law: Law | None = None
    fit_error: float | None = None
    backtest: LossBacktest | None = None
    plan: PlanResults | None = None
    ladder_needed: LadderNeeded | None = None
    against_baseline: AgainstBaseline | None = None
    tuned: dict[str, Any] | None = None  # the settings of its best trial
    frontiers: dict[Unit, list[FrontierPoint]] = field(default_factory=dict)
    corpus_tokens: int | None = None
    run_seconds: list[float] | None = None  # for each of `runs`, at the prices of its steps


@dataclass(frozen=True)
class Prediction:
    family: str
    active_parameters: float
    tokens: float
    compute_ratio: float
    val_loss: float
    interval: Interval


@dataclass(frozen=True)
class RungCost:
    """A size and length of a ladder, and what one run of it costs."""

    family: str
    width: int
    active_parameters: int
    total_parameters: int
    tokens: int
    batch_size: int
    flops: int
    seconds: float | None
    layers: int | None = None
    seeds: int = 1


@dataclass(frozen=True)
class LadderCost:
    """What `--dry_run` prints."""

    rungs: list[RungCost]
    seeds: list[int]
    runs: int
    tuning_runs: int
    runs_left: int
    flops: int
    seconds: float | None
    share_of_budget: float | None
    stages: list[float] | None = None  # the FLOPs of each stage's runs, if it climbs
    most_share_of_budget: float | None = None  # that a climb may spend, with the runs that it adds


@dataclass(kw_only=True)
class ForecastResults:
    format_version: int = migrate.FORECAST_VERSION
    version: str
    budget: dict[Unit, float] | None  # one amount, under its unit
    max_parameters: float | None
    flops_per_second: float | None
    baseline: str
    families: dict[str, FamilyResults]
    lowest: str | None = None
    winner: str | None = None
    measured_lowest: str | None = None
    predictions: list[Prediction] | None = None
    caveats: list[str]
    command: str
    # The rest is known only for a ladder that was trained here.
    ladder: LadderCost | None = None
    data_sha256: str | None = None
    machines: list[Machine] = field(default_factory=list)

    @property
    def plans(self) -> dict[str, PlanResults]:
        return {name: family.plan for name, family in self.families.items() if family.plan}

    @property
    def comparisons(self) -> dict[str, AgainstBaseline]:
        return {name: each.against_baseline for name, each in self.families.items() if each.against_baseline}

    @property
    def launch_bound(self) -> dict[str, FillingSize]:
        """The families whose plans leave the card idle, so that time decides nothing about them."""
        return {name: plan.filling_size for name, plan in self.plans.items() if plan.filling_size}

    @property
    def is_verified(self) -> bool:
        return any(plan.is_inside is not None for plan in self.plans.values())


def read_forecast(file: Path) -> ForecastResults:
    try:
        stored = json.loads(file.read_text(encoding="utf-8"))
        return from_plain(ForecastResults, migrate.forecast(stored, file))
    except UserError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{file} is lost or damaged. Delete {file.parent}, and forecast anew") from None
