"""From the words after `--runs` to groups of finished runs that differ only in their seeds."""

import glob
import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from moe_lightning.errors import UserError, require, warn
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.runs.comparing import seed_groups
from moe_lightning.runs.contrasts import short_labels
from moe_lightning.runs.folder import RunFolder
from moe_lightning.study.design.arms import SIZE_KEYS
from moe_lightning.study.design.definition import MAX_NAME_LENGTH, check_arm_name
from moe_lightning.study.running.comparable import check_one_recipe

Groups = dict[str, list[PlannedRun]]  # by name, each in the order of its seeds

SEED_IN_A_NAME = re.compile(r"(^|[-_.])(seed[-_=]?|s)?\d+$")


def open_groups(words: Sequence[str], baseline: str | None) -> Groups:
    """A word is NAME=GLOB, or a GLOB whose runs are grouped by their settings. The baseline comes first."""
    patterns = [word for word in words if "=" not in word or folders_of(word)]
    named = [open_named_group(word) for word in words if word not in patterns]
    groups = {runs[0].arm: runs for runs in named}
    require(len(groups) == len(named), "--runs has a NAME twice. Give each group its own")
    owners: dict[Path, str] = {}
    for run in (run for runs in named for run in runs):
        owner = owners.setdefault(run.path.resolve(), run.arm)
        require(owner == run.arm, f"{run.path} is in both {owner} and {run.arm}. Narrow their patterns")

    found = by_recipe([path for path in run_folders(patterns) if path.resolve() not in owners])
    for name, runs in zip(names_of(found, taken=set(groups)), found, strict=True):
        groups[name] = [replace(run, arm=name) for run in runs]
    require(
        len(groups) > 1,
        "--runs needs two or more groups of finished runs that differ in more than their seeds, "
        f"and found {len(groups)}. `moe-lightning runs` lists what there is",
    )
    if baseline is None:
        dense = [name for name, runs in groups.items() if runs[0].config.arch.moe is None]
        baseline = dense[0] if dense and not named else next(iter(groups))
    require(baseline in groups, f"--baseline must be one of the groups: {', '.join(map(repr, groups))}")
    return {baseline: groups[baseline], **groups}


def folders_of(pattern: str) -> list[Path]:
    pattern = os.path.expanduser(pattern)
    paths = [pattern] if os.path.isdir(pattern) else sorted(glob.glob(pattern, recursive=True))
    return [Path(path) for path in paths if os.path.isdir(path)]


def open_named_group(word: str) -> list[PlannedRun]:
    name, _, pattern = word.partition("=")
    check_arm_name(name)
    paths = folders_of(pattern) if pattern else []
    require(paths, f"{pattern} matches no folder. Name run folders, as in '{name}=runs/{name}-*'")
    runs = []
    for path in paths:
        require(
            RunFolder(path).stored_record(), f"{path} is not a run of `fit`. Narrow the pattern of {name}"
        )
        runs.append(PlannedRun(name, RunFolder(path).read_record().config, path))
        if fault := why_unfit(runs[-1]):
            raise UserError(
                f"{fault}. If it diverged, leaving it out would favour {name}. Continue or move it"
            )
    runs.sort(key=lambda run: run.seed)
    for before, run in pairwise(runs):
        require(
            before.seed != run.seed,
            f"{before.path} and {run.path} both have seed {run.seed}. Keep one in {name}",
        )
    check_one_recipe(runs, "Give them a NAME each, or give none and they are grouped by their settings")
    return runs


def why_unfit(run: PlannedRun) -> str | None:
    """Why the run has no final loss to compare, if it has none."""
    summary = run.summary
    if summary is None:
        return f"{run.path} has not finished"
    if not summary.keys() >= {*SIZE_KEYS, "steps", "tokens", "val_loss", "history", "device"}:
        return f"{run.path} has no summary of a `fit`"
    if summary["val_loss"] is None or not math.isfinite(summary["val_loss"]):
        return f"{run.path} has no validation loss to compare"
    if summary["steps"] != run.steps:
        return f"{run.path} stopped at step {summary['steps']} of {run.steps}"
    return None


def run_folders(patterns: Sequence[str]) -> list[Path]:
    """Each once. Whatever else a pattern matches, such as a study or an earlier report, is passed over."""
    found: dict[Path, Path] = {}
    for pattern in patterns:
        is_there = folders_of(pattern) or os.path.exists(pattern)  # a shell may have matched a file
        require(is_there, f"{pattern} matches no folder. Name run folders, as in --runs 'runs/*'")
        for path in folders_of(pattern):
            if RunFolder(path).stored_record():
                found.setdefault(path.resolve(), path)
    return list(found.values())


def by_recipe(paths: Sequence[Path]) -> list[list[PlannedRun]]:
    """The runs have no arm yet."""
    records = [RunFolder(path).read_record() for path in paths]
    groups = []
    for positions in seed_groups(records):
        runs = [PlannedRun("", records[each].config, paths[each]) for each in positions]
        if finished := one_for_each_seed(runs):
            groups.append(finished)
    return groups


def one_for_each_seed(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """A seed that is counted twice would narrow the interval, and one that is left out may have diverged."""
    by_seed: dict[int, PlannedRun] = {}
    unfit = []
    for run in runs:
        if fault := why_unfit(run):
            unfit.append((run, fault))
        elif by_seed.setdefault(run.seed, run) is not run:
            warn(f"{run.path} repeats {by_seed[run.seed].path}, with the same seed, so it is left out")
    for run, fault in unfit:
        require(
            run.seed in by_seed or not by_seed,
            f"{fault}. If it diverged, leaving it out would favour its other seeds. Continue or move it",
        )
        warn(f"{fault}, so it is left out")
    return [by_seed[seed] for seed in sorted(by_seed)]


def names_of(groups: Sequence[Sequence[PlannedRun]], taken: set[str]) -> list[str]:
    """What the folders are called, if that tells the groups apart. Otherwise the settings that do."""
    stems = [{stem_of(run.path) for run in runs} for runs in groups]
    choices = [
        [own.pop() if len(own) == 1 else "" for own in stems],
        short_labels([runs[0].read_record() for runs in groups]),
        [after_first_run(runs) for runs in groups],
    ]
    for names in choices:
        are_readable = all(0 < len(name.strip()) <= MAX_NAME_LENGTH and name.isprintable() for name in names)
        if are_readable and len(set(names) - taken) == len(groups):
            return names
    numbered = (f"group {number}" for number in range(1, len(groups) + len(taken) + 1))
    return [name for name in numbered if name not in taken][: len(groups)]


def after_first_run(runs: Sequence[PlannedRun]) -> str:
    """With the count, so that the mean of several is not taken for the first one's loss."""
    name = runs[0].path.name
    return name if len(runs) == 1 else f"{name} ({len(runs)} runs)"


def stem_of(path: Path) -> str:
    """Of `moe-3` and of `moe/seed-3` alike, `moe`."""
    folder = path.absolute()
    return SEED_IN_A_NAME.sub("", folder.name) or folder.parent.name
