"""Runs that were trained elsewhere, as the arms of a study: `compare --runs NAME=GLOB ...`."""

import glob
import math
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from moe_lightning.errors import UserError, require
from moe_lightning.launch.planned import PlannedRun, summaries_of
from moe_lightning.runs.folder import RunFolder
from moe_lightning.study.design.arms import SIZE_KEYS, Arm, ArmText, Study, leak_in, measured_size
from moe_lightning.study.design.definition import ArmDefinition, check_arm_name
from moe_lightning.study.design.protocol import StudyProtocol
from moe_lightning.study.results import read_results
from moe_lightning.study.running.comparable import check_losses_compare, check_one_recipe
from moe_lightning.study.running.folder import RUNS, StudyFolder
from moe_lightning.study.running.manifest import name_suffix
from moe_lightning.study.running.runs import StudyRuns


class ExistingRuns(StudyRuns):
    trains_its_runs = False

    def __init__(self, study: Study, root: Path, groups: dict[str, list[PlannedRun]]) -> None:
        super().__init__(study, root)
        self.groups = groups

    def known(self) -> list[PlannedRun]:
        return [run for runs in self.groups.values() for run in runs]

    def reported_runs(self, arm: Arm) -> list[PlannedRun]:
        return self.groups[arm.name]


def open_existing(words: Sequence[str], run_dir: str | None) -> ExistingRuns:
    """Each word is NAME=GLOB, and the first is the baseline. The report will go into `run_dir`."""
    listed = [open_group(word) for word in words]
    groups = {runs[0].arm: runs for runs in listed}
    require(len(groups) == len(listed) > 1, "--runs needs two or more NAME=GLOB, each with a name of its own")
    all_runs = [run for runs in listed for run in runs]
    owners: dict[Path, str] = {}
    for run in all_runs:
        owner = owners.setdefault(run.path.resolve(), run.arm)
        require(owner == run.arm, f"{run.path} is in both {owner} and {run.arm}. Narrow their patterns")
    check_losses_compare(all_runs)

    baseline, *others = [arm_of(runs) for runs in listed]
    summary = summaries_of(listed[0])[0]
    records = {name: runs[0].read_record() for name, runs in groups.items()}
    study = Study(
        title=f"{', '.join(arm.name for arm in others)} against {baseline.name}",
        arms=[baseline, *others],
        baseline=baseline,
        protocol=StudyProtocol([run.seed for run in listed[0]], equal_time=False),
        data_sha256=summary.get("data_sha256"),
        corpus_tokens=summary.get("corpus_tokens"),
        leak=leak_in(records),
        records=records,
    )
    folder = StudyFolder(run_dir or RUNS / f"judged-{name_suffix(words)}")
    require(
        not folder.is_taken or holds_judged_runs(folder.path),
        f"{folder.path} holds other results. Choose another --run_dir",
    )
    return ExistingRuns(study, folder.path, groups)


def open_group(word: str) -> list[PlannedRun]:
    name, _, pattern = word.partition("=")
    require(pattern, f"--runs takes NAME=GLOB, in quotes, as in 'dense=runs/dense-*', and not {word!r}")
    check_arm_name(name)
    pattern = os.path.expanduser(pattern)
    paths = [pattern] if os.path.isdir(pattern) else sorted(glob.glob(pattern, recursive=True))
    runs = [open_run(name, Path(path)) for path in paths if os.path.isdir(path)]
    require(runs, f"{pattern} matches no folder. Name run folders, as in '{name}=runs/{name}-*'")
    runs.sort(key=lambda run: run.seed)
    for before, run in pairwise(runs):
        require(
            before.seed != run.seed,
            f"{before.path} and {run.path} both have seed {run.seed}. Keep one in {name}",
        )
    check_one_recipe(runs, "Give them a NAME each")
    return runs


def open_run(name: str, path: Path) -> PlannedRun:
    folder = RunFolder(path)
    require(folder.stored_record(), f"{path} is not a run of `fit`. Narrow the pattern of {name}")
    require(
        folder.summary.exists(),
        f"{path} has not finished. If it diverged, leaving it out would favour {name}. Continue or move it",
    )
    run = PlannedRun(name, folder.read_record().config, path)
    summary = folder.read_summary()
    if not summary.keys() >= {*SIZE_KEYS, "steps", "tokens", "val_loss", "history", "device"}:
        raise UserError(f"{folder.summary} is not the summary of a `fit`. Narrow the pattern of {name}")
    loss = summary["val_loss"]
    require(loss is not None and math.isfinite(loss), f"{path} has no validation loss to compare")
    require(
        summary["steps"] == run.steps,
        f"{path} stopped at step {summary['steps']} of {run.steps}. Continue or move it",
    )
    return run


def arm_of(runs: Sequence[PlannedRun]) -> Arm:
    first = runs[0]
    summaries = summaries_of(runs)
    size = measured_size(runs)
    assert size is not None  # every run has finished
    text = ArmText(summaries[0].get("corpus_tokens"), first.read_record().training.bytes_per_token)
    definition = ArmDefinition(first.arm, equal_time=False)
    return Arm(definition, first.config, size, summaries[0]["tokens"] // first.steps, text=text)


def holds_judged_runs(folder: Path) -> bool:
    """Whether its results came from an earlier `--runs`, and so cost nothing to make again."""
    try:
        return not read_results(folder / "results.json").trains_its_runs
    except (OSError, ValueError, KeyError, TypeError):
        return False
