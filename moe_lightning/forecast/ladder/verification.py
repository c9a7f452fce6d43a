"""Writes a forecast's plans down as configs, and later sets what they really gave beside it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import yaml

from moe_lightning.forecast.ladder.runs import Ladder
from moe_lightning.forecast.results import ForecastResults, PlanResults
from moe_lightning.launch.planned import PlannedRun, summaries_of
from moe_lightning.runs.atomic import write_text
from moe_lightning.study.running.runs import seed_run
from moe_lightning.training.fitting.setup import RunSetup

VERIFY_FOLDER = "verify"


def write_plans(ladder: Ladder, results: ForecastResults, folder: Path) -> None:
    """Give each plan its `config`, its depth, and its tokens in whole steps."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, plan in results.plans.items():
        assert plan.width is not None
        sized = ladder.arm_at(ladder.arms[name], plan.width, plan.tokens)
        plan.tokens = sized.tokens
        plan.layers = sized.arch.n_layers
        config = seed_run(sized, ladder.study.seeds[0], folder).config
        file = folder / f"{sized.folder_name}.yaml"
        write_text(file, yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True))
        plan.config = str(file)


def plan_runs(ladder: Ladder, results: ForecastResults, folder: Path) -> dict[str, list[PlannedRun]]:
    """The runs that verify each plan. They come from its file, so a later scaling rule cannot change them."""
    runs = {}
    for name, plan in results.plans.items():
        arm = ladder.arms[name]
        plan.config = str(folder / f"{arm.folder_name}.yaml")  # the folder may have moved
        planned = replace(arm, config=RunSetup.from_argv(["--config", plan.config]).config)
        parent = folder / VERIFY_FOLDER / arm.folder_name / f"width-{plan.width}" / f"tokens-{plan.tokens}"
        runs[name] = [seed_run(planned, seed, parent) for seed in ladder.study.seeds]
    return runs


def add_measurements(
    results: ForecastResults, runs: Mapping[str, Sequence[PlannedRun]], ran_alone: bool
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
            if against.leverage:
                against.measured_leverage = measured_leverage(results, difference)


def measured_leverage(results: ForecastResults, difference: float) -> float | None:
    """The baseline's frontier keeps its slope, and is moved to go through its measured loss."""
    assert results.budget is not None
    ((unit, budget),) = results.budget.items()
    points = results.families[results.baseline].frontiers.get(unit, [])[::-1]  # so that the losses ascend
    loss = results.plans[results.baseline].val_loss + difference
    if not points or not points[0].val_loss <= loss <= points[-1].val_loss:
        return None
    ln_needed = np.interp(loss, [each.val_loss for each in points], np.log([each.budget for each in points]))
    return float(np.exp(ln_needed)) / budget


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
