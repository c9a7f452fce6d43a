"""Brings the manifests, folders and results of earlier releases' studies up to date."""

import json
import re
import shutil
from pathlib import Path

from moe_lightning.config.layers import lookup
from moe_lightning.errors import warn
from moe_lightning.runs.migrate.runs import Plain, _record, _stored_config, require_readable

STUDY_MANIFEST_VERSION = 3
STUDY_RESULTS_VERSION = 3

_REPORTS_OF_RELEASE_1 = "release-0.1.0"
# What releases 0.1.0 and 0.2.0 gave to the kept settings that they had. Any other value was the user's.
_EARLIER_DEFAULTS = {"data.loss_on": "all", "data.document_mask": False, "trainer.precision": None}


def study_manifest(manifest: Plain, path: Path) -> Plain:
    """Versions 1 and 2 of study.json held each arm's settings, and not its record or what the user gave."""
    version = manifest["format_version"]
    require_readable(version, STUDY_MANIFEST_VERSION, path)
    if version == STUDY_MANIFEST_VERSION:
        return manifest
    arms = {}
    for name, settings in manifest["arms"].items():
        config = {key: value for key, value in settings.items() if key != "seed_offset"}
        record = _record(_stored_config(config), None, manifest["data_sha256"], None)
        chosen = [key for key, old in _EARLIER_DEFAULTS.items() if lookup(config, key, old) != old]
        arms[name] = {
            "record": {**record, "origin": None},
            "seed_offset": settings["seed_offset"],
            "given": None,
            "chosen": chosen,
            "inputs": manifest.get("inputs", {}).get(name),
        }
    return {
        "format_version": STUDY_MANIFEST_VERSION,
        "baseline": manifest["baseline"],
        "learning_rates": manifest["learning_rates"],
        "tuning_seeds": manifest["tuning_seeds"],
        "equal_time": manifest["equal_time"],
        "search": manifest.get("search"),
        "arms": arms,
        "inputs_recorded": version > 1,
        "machines": manifest.get("machines", []),  # since version 2, each run lists its own
    }


def study_folder(folder: Path) -> None:
    """Make the folder of a version-1 study ready to go on. Call this under its lock, before writing to it.

    That version named no arm in the folders under budgets/, and took its times from whole runs.
    """
    file = folder / "study.json"
    if not file.exists():
        return
    manifest = json.loads(file.read_bytes())
    if manifest["format_version"] != 1:
        return
    baseline_budgets = folder / "budgets" / re.sub(r"[^\w.-]|^\.", "_", manifest["baseline"])
    for budget in sorted(folder.glob("budgets/steps-*")):
        baseline_budgets.mkdir(exist_ok=True)
        budget.rename(baseline_budgets / budget.name)
    if not manifest["equal_time"]:
        return
    kept = folder / _REPORTS_OF_RELEASE_1
    for report in [*folder.glob("results.*"), *folder.glob("plot.*"), *folder.glob("report.html")]:
        kept.mkdir(exist_ok=True)
        shutil.copy2(report, kept)
    reports = f", and its earlier report is kept in {kept}" if kept.exists() else ""
    warn(
        f"the study in {folder} took its times from whole runs. Its steps are now timed in turns, and the "
        f"baseline trains again for equal time. All its runs stay{reports}"
    )


def study_results(results: Plain, path: Path) -> Plain:
    """Version 1 of results.json had no prices and no search. Before version 3, all was in nats per token."""
    require_readable(results["format_version"], STUDY_RESULTS_VERSION, path)
    missing: Plain = {
        "clock": "whole runs",
        "search": None,
        "leak": None,
        "moe_lightning": "0.1.0",
        "inputs": [],
        "inputs_recorded": False,
        "decisive_caveats": [],
    }
    arms = {name: _arm_results(arm, results["learning_rates"]) for name, arm in results["arms"].items()}
    return {**missing, **results, "format_version": STUDY_RESULTS_VERSION, "arms": arms}


def _arm_results(arm: Plain, learning_rates: list[float]) -> Plain:
    missing: Plain = {
        "top_k": None,
        "planned_experts_per_token": None,
        "experts_per_token": None,
        "best_trial": f"lr-{arm['learning_rate']}" if learning_rates else None,
        "price": None,
        "causality_unchecked": False,
        "kernels": [],
        "backends": [],
        "precisions": [],
        "uncounted": [],
        "flops_per_second": None,
        "utilization": None,
        "filling_size": None,
        "bypassed_fast_paths": {},
        "against_total_twin": None,
    }
    tuning = [{"trial": f"lr-{trial['learning_rate']}", "settings": {}, **trial} for trial in arm["tuning"]]
    arm = {**missing, **arm, "tuning": tuning}
    if arm["at_equal_time"]:
        arm["at_equal_time"] = {"steps": None, **arm["at_equal_time"]}
    return arm
