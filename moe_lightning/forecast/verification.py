"""Writes a forecast's plans down as configs, and later sets what they really gave beside it."""

import copy
import json
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from moe_lightning.errors import UserError
from moe_lightning.forecast.ladder import Ladder
from moe_lightning.forecast.report import DATA
from moe_lightning.forecast.results import FORMAT_VERSION, Forecast
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.runs.atomic import write_text

Runs = dict[str, list[PlannedRun]]  # by family: one for each seed


def as_first_written(results: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Once a plan has begun to train, nothing may change its forecast: not even a later version of ours."""
    if not (folder / "verify").exists():
        return results
    try:
        written = json.loads((folder / DATA).read_text(encoding="utf-8"))
        if written["format_version"] != FORMAT_VERSION:
            raise UserError(
                f"{folder / DATA} has format version {written['format_version']}. Upgrade moe-lightning"
            )
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise UserError(f"{folder / DATA} is lost or damaged. Delete {folder}, and forecast anew") from None
    return written


def write_plans(ladder: Ladder, results: dict[str, Any], folder: Path) -> Runs:
    """Each plan gets its `config`, and its tokens in whole steps."""
    folder.mkdir(parents=True, exist_ok=True)
    runs = {}
    for arm in ladder.study.arms:
        if plan := results["families"][arm.name].get("plan"):
            plan["tokens"] = ladder.at(arm, plan["width"], plan["tokens"]).tokens
            runs[arm.name] = [
                ladder.run(arm, plan["width"], plan["tokens"], seed, folder / "verify")
                for seed in ladder.study.seeds
            ]
            file = folder / f"{arm.definition.folder_name}.yaml"
            write_text(file, yaml.safe_dump(runs[arm.name][0].settings, sort_keys=False, allow_unicode=True))
            plan["config"] = str(file)
    return runs


def with_measurements(forecast: Forecast, results: dict[str, Any], runs: Runs, timed: bool) -> dict[str, Any]:
    """`timed`: whether the runs had the device to themselves, so that their seconds mean something."""
    results = copy.deepcopy(results)
    families, measured = results["families"], {}
    for name, seeds in runs.items():
        plan, summaries = families[name]["plan"], [summary for run in seeds if (summary := run.summary)]
        plan |= {"measured_val_loss": None, "error": None, "is_inside": False, "measured_seconds": None}
        if len(summaries) == len(seeds):
            loss = measured[name] = fmean(each["val_loss"] for each in summaries)
            plan |= {"measured_val_loss": loss, "error": plan["val_loss"] / loss - 1}
            plan["is_inside"] = plan["interval"][0] <= loss <= plan["interval"][1]
            if timed:
                plan["measured_seconds"] = fmean(
                    each["train_seconds"] * each["processes"] for each in summaries
                )
    baseline = results["baseline"]
    for name in measured.keys() - {baseline} if baseline in measured else []:
        difference = measured[name] - measured[baseline]
        families[name]["against_baseline"] |= {
            "measured_difference": difference,
            # The baseline's frontier keeps its slope, and is moved to go through its measured loss.
            "measured_leverage": forecast.leverage(forecast.plans[baseline].val_loss + difference),
        }
    return results | {"measured_lowest": min(measured, key=measured.__getitem__, default=None)}
