"""What a forecast finds. These types are forecast.json and `--json`: a field's name is its key.

A figure that does not exist, such as a plan without a budget, is None.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_lightning.errors import UserError
from moe_lightning.forecast.laws.law import FinishedRun, Law
from moe_lightning.forecast.question import Unit
from moe_lightning.report.plain_data import from_plain
from moe_lightning.report.verdicts import Verdict
from moe_lightning.study.results import FillingSize, Interval, Machine

FORMAT_VERSION = 1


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
    leverage: float | None = None
    leverage_interval: tuple[float | None, float | None] | None = None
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
    # The rest is known only for families from a config.
    widths: list[int] | None = None
    flags: str | None = None
    passes: float | None = None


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
    """One run of a ladder."""

    family: str
    width: int
    active_parameters: int
    total_parameters: int
    tokens: int
    batch_size: int
    flops: int
    seconds: float | None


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
    ladder_needed: LadderNeeded | None
    share_of_budget: float | None


@dataclass(kw_only=True)
class ForecastResults:
    format_version: int = FORMAT_VERSION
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
    damaged = UserError(f"{file} is lost or damaged. Delete {file.parent}, and forecast anew")
    try:
        stored = json.loads(file.read_text(encoding="utf-8"))
        version = stored["format_version"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise damaged from None
    if version != FORMAT_VERSION:
        raise UserError(f"{file} has format version {version}. Upgrade moe-lightning")
    try:
        return from_plain(ForecastResults, stored)
    except ValueError:
        raise damaged from None
