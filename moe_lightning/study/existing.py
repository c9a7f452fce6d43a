"""Runs that were trained elsewhere, as the arms of a study: `compare --runs NAME=GLOB ...`."""

import glob
import json
import math
import os
import statistics
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from moe_lightning.data.cache import fingerprint
from moe_lightning.errors import UserError, require
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.runs.added_settings import without_added_defaults
from moe_lightning.runs.folder import RunFolder
from moe_lightning.study.arms import Arm, Study
from moe_lightning.study.definition import ArmDefinition, Protocol, check_name
from moe_lightning.study.folder import STUDY_FILES
from moe_lightning.study.schedule import Schedule
from moe_lightning.training.resuming import FREE_DATA, LOCATION, describe_change, differences

SIZE = ("total_parameters", "active_parameters", "flops_per_token", "vocab_size")
TRAINING = ("model", "optimizer", "lr_scheduler", "init_from")
TRAINER = ("precision", "gradient_clip_val", "gradient_clip_algorithm")


class ExistingRuns(Schedule):
    clock = "none"

    def __init__(self, study: Study, root: Path, groups: dict[str, list[PlannedRun]]) -> None:
        super().__init__(study, root)
        self.groups = groups

    def reported_runs(self, arm: Arm) -> list[PlannedRun]:
        return self.groups[arm.name]

    def runs(self) -> list[PlannedRun]:
        return [run for runs in self.groups.values() for run in runs]


def summary_of(run: PlannedRun) -> dict[str, Any]:
    return run.summary or {}


def open_run(name: str, path: Path) -> PlannedRun:
    folder = RunFolder(path)
    require(folder.config.exists(), f"{path} is not a run of `fit`. Narrow the pattern of {name}")
    require(
        folder.summary.exists(),
        f"{path} has not finished, and if it diverged, skipping it favours {name}. Continue or move it",
    )
    try:
        run = PlannedRun(name, yaml.safe_load(folder.config.read_bytes()), path)
        summary = summary_of(run)
        loss, _ = (
            summary["val_loss"],
            (run.seed, run.steps, [summary[key] for key in (*SIZE, "tokens", "history")]),
        )
    except (yaml.YAMLError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{path} has no readable config.yaml and summary.json. Narrow the pattern of {name}"
        ) from None
    require(loss is not None and math.isfinite(loss), f"{path} has no validation loss to compare")
    require(
        summary["steps"] == run.steps,
        f"{path} stopped at step {summary['steps']} of {run.steps}. Continue or move it",
    )
    return run


def open_group(word: str) -> list[PlannedRun]:
    name, _, pattern = word.partition("=")
    require(pattern, f"--runs takes NAME=GLOB, in quotes, as in 'dense=runs/dense-*', and not {word!r}")
    check_name(name)
    pattern = os.path.expanduser(pattern)
    paths = [pattern] if os.path.isdir(pattern) else glob.glob(pattern, recursive=True)
    runs = sorted(
        (open_run(name, Path(path)) for path in sorted(paths) if os.path.isdir(path)),
        key=lambda run: run.seed,
    )
    require(runs, f"{pattern} matches no folder. Name run folders, as in '{name}=runs/{name}-*'")

    def recipe(run: PlannedRun) -> dict[str, Any]:
        settings, summary = without_added_defaults(run.settings), summary_of(run)
        return {
            **{key: settings.get(key) for key in TRAINING},
            "trainer": {key: settings["trainer"].get(key) for key in TRAINER},
            **{key: summary.get(key) for key in ("steps", "tokens", "data_sha256")},
        }

    for before, run in pairwise(runs):
        require(
            before.seed != run.seed,
            f"{before.path} and {run.path} both have seed {run.seed}. Keep one in {name}",
        )
        for change in (*differences(recipe(before), recipe(run)), *differences(recipe(run), recipe(before))):
            raise UserError(
                f"the runs of {name} must differ only in their seeds, but between {before.path} and "
                f"{run.path} {describe_change(*change)}. Give them a NAME each"
            )
    return runs


def check_validation(runs: list[PlannedRun]) -> None:
    """Older runs have no digest of their validation tokens. For them the text and its settings must agree."""
    has_digests = all(summary_of(run).get("val_sha256") for run in runs)

    def scored(run: PlannedRun) -> dict[str, Any]:
        summary = summary_of(run)
        if has_digests:
            return {key: summary.get(key) for key in ("val_tokens", "val_sha256")}
        require(
            summary.get("data_sha256"),
            f"nothing shows which tokens {run.path} was scored on. Train the runs with `compare --config`",
        )
        data = without_added_defaults(run.settings)["data"]
        free = (*FREE_DATA, "reading_rules", *(() if isinstance(data["source"], dict) else LOCATION))
        return {
            **{key: summary.get(key) for key in ("val_tokens", "data_sha256", "vocab_size")},
            "context_length": run.settings["model"]["arch"]["context_length"],
            "init_from": run.settings["init_from"],  # it brings its tokenizer
            **{f"data.{key}": value for key, value in data.items() if key not in free},
        }

    first = scored(runs[0])
    for run in runs:
        for key, _ in sorted({*map(hashable, first.items())} ^ {*map(hashable, scored(run).items())}):
            raise UserError(
                f"{runs[0].path} and {run.path} were scored on other validation tokens (their {key} "
                "differs), so their losses do not compare. Use one text, tokenizer and context length"
            )


def hashable(item: tuple[str, Any]) -> tuple[str, str]:
    return item[0], json.dumps(item[1], sort_keys=True)


def open_runs(words: list[str], run_dir: str | None) -> ExistingRuns:
    listed = list(map(open_group, words))
    groups = {runs[0].family: runs for runs in listed}
    require(len(groups) == len(listed) > 1, "--runs needs two or more NAME=GLOB, each with a name of its own")
    runs = [run for group in listed for run in group]
    owners: dict[Path, str] = {}
    for run in runs:
        owner = owners.setdefault(run.path.resolve(), run.family)
        require(owner == run.family, f"{run.path} is in both {owner} and {run.family}. Narrow their patterns")
    check_validation(runs)
    arms = []
    for name, group in groups.items():
        run, summaries = group[0], list(map(summary_of, group))
        size = {key: round(statistics.mean(each[key] for each in summaries)) for key in SIZE}
        arms.append(Arm(ArmDefinition(name), run.settings, size, summaries[0]["tokens"] // run.steps))
    first, protocol = summary_of(runs[0]), Protocol([run.seed for run in listed[0]], equal_time=False)
    title = f"{', '.join(list(groups)[1:])} against {arms[0].name}"
    study = Study(title, arms, arms[0], protocol, first.get("data_sha256"), first.get("corpus_tokens"))
    root = Path(run_dir or f"runs/judged-{fingerprint(words)[:8]}").expanduser()
    taken = (root / name for name in (*STUDY_FILES, "study.json", "config.yaml"))
    require(
        not root.is_file() and (is_judgement(root) or not any(file.exists() for file in taken)),
        f"{root} holds other results. Choose another --run_dir",
    )
    return ExistingRuns(study, root, groups)


def is_judgement(folder: Path) -> bool:
    try:
        return json.loads((folder / "results.json").read_bytes())["clock"] == ExistingRuns.clock
    except (OSError, ValueError, KeyError, TypeError):
        return False
