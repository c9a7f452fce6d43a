"""Writes a forecast's plans down as configs, and later sets what they really gave beside it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

import yaml

from moe_lightning.forecast.ladder.runs import Ladder
from moe_lightning.forecast.laws.families import Forecast
from moe_lightning.forecast.results import ForecastResults, PlanResults
from moe_lightning.launch.planned import PlannedRun, summaries_of
from moe_lightning.runs.atomic import write_text

VERIFY_FOLDER = "verify"


def write_plans(ladder: Ladder, results: ForecastResults, folder: Path) -> dict[str, list[PlannedRun]]:
    """Give each plan its `config`, and its tokens in whole steps. Returns the runs that would verify it."""
    folder.mkdir(parents=True, exist_ok=True)
    runs = {}
    for arm in ladder.study.arms:
        plan = results.plans.get(arm.name)
        if plan is None:
            continue
        assert plan.width is not None
        plan.tokens = ladder.arm_at(arm, plan.width, plan.tokens).tokens
        runs[arm.name] = [
            ladder.run_at(arm, plan.width, plan.tokens, seed, folder / VERIFY_FOLDER)
            for seed in ladder.study.seeds
        ]
        file = folder / f"{arm.folder_name}.yaml"
        write_text(
            file, yaml.safe_dump(runs[arm.name][0].config.to_dict(), sort_keys=False, allow_unicode=True)
        )
        plan.config = str(file)
    return runs


def add_measurements(
    results: ForecastResults, forecast: Forecast, runs: Mapping[str, Sequence[PlannedRun]], ran_alone: bool
) -> None:
    """The runs' seconds mean something only if each had its device to itself."""
    losses = {}
    for name, plan in results.plans.items():
        measure_plan(plan, runs[name], ran_alone)
        if plan.measured_val_loss is not None:
            losses[name] = plan.measured_val_loss
    results.measured_lowest = min(losses, key=lambda name: losses[name], default=None)

    baseline = results.baseline
    for name, against in results.comparisons.items():
        if name in losses and baseline in losses and against.verdict:
            difference = losses[name] - losses[baseline]
            against.measured_difference = difference
            # The baseline's frontier keeps its slope, and is moved to go through its measured loss.
            against.measured_leverage = forecast.leverage(results.plans[baseline].val_loss + difference)


def measure_plan(plan: PlanResults, seeds: Sequence[PlannedRun], ran_alone: bool) -> None:
    summaries = summaries_of(seeds)
    if len(summaries) < len(seeds):  # a run diverged
        plan.is_inside = False
        return
    loss = fmean(summary["val_loss"] for summary in summaries)
    low, high = plan.interval
    plan.measured_val_loss = loss
    plan.error = plan.val_loss / loss - 1
    plan.is_inside = low <= loss <= high
    if ran_alone:
        plan.measured_seconds = fmean(
            summary["train_seconds"] * summary["processes"] for summary in summaries
        )
