"""Leads a study from the user's request to its report, for the command line and for Python alike."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from moe_lightning.calling import called_from_python
from moe_lightning.launch.launcher import LocalLauncher, price_steps
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.report.numbers import format_duration
from moe_lightning.report.plain_data import to_plain
from moe_lightning.report.terminal import print_sections
from moe_lightning.runs.command_line import ConfigNames, python_arguments
from moe_lightning.study.design.request import StudyRequest, read_request
from moe_lightning.study.design.resolving import AsBegun, StudyResolver
from moe_lightning.study.judging.existing import open_existing
from moe_lightning.study.judging.gathering import gather
from moe_lightning.study.judging.outline import plan_study
from moe_lightning.study.reporting.files import PAGE, write_report
from moe_lightning.study.reporting.sections import plan_sections
from moe_lightning.study.reporting.table import write_table
from moe_lightning.study.results import StudyPlan, StudyResults
from moe_lightning.study.running.estimates import Pace, budget_steps, measure_paces, seconds_left
from moe_lightning.study.running.folder import StudyFolder, open_study
from moe_lightning.study.running.launchers import make_launcher
from moe_lightning.study.running.runs import StudyRuns
from moe_lightning.study.running.training import saying_how_to_continue, scratch_folder, train_runs
from moe_lightning.study.why.explaining import explain_study


@dataclass(frozen=True, repr=False)
class FinishedStudy:
    folder: Path
    typed_results: StudyResults

    @cached_property
    def results(self) -> dict[str, Any]:
        """What results.json holds."""
        return to_plain(self.typed_results)

    @property
    def report(self) -> Path:
        return self.folder / PAGE

    def __repr__(self) -> str:
        return f"FinishedStudy(folder={str(self.folder)!r})"


def compare(config: ConfigNames = None, settings: Mapping[str, Any] | None = None) -> FinishedStudy:
    """Run a study as `moe-lightning compare` does, or continue it. Its plan and progress go to stderr.

    `config` is the name or the file of a `fit` config or of a study, or a list of them. `settings` have the
    keys of the flags, as in {"trainer.max_steps": 200, "seeds": [0, 1, 2]}.
    """
    with called_from_python(), scratch_folder() as scratch:
        job = StudyJob(read_request(python_arguments("compare", config, settings, studies=True)), scratch)
        print_sections(plan_sections(job.plan()), sys.stderr)
        return job.finish()


class StudyJob:
    """A study that has been checked, with its folder and its launcher. Only `finish` writes to the folder."""

    def __init__(self, request: StudyRequest, scratch: Path) -> None:
        self.request = request
        resolver = StudyResolver(request)
        self.study, self.folder = open_study(resolver, "compare")
        self.launcher = make_launcher(resolver, self.study.protocol.parallel, self.folder.path, scratch)
        if request.budget_seconds and self.study.budget_steps is None:
            assert isinstance(self.launcher, LocalLauncher)
            steps = budget_steps(self.study, self.launcher, request.budget_seconds)
            self.study = resolver.resolve(AsBegun(budget_steps=steps))
        self.runs = StudyRuns(self.study, self.folder.path)
        # The speed of a cluster's login node says nothing, so only a local study has an estimate of time.
        self.slots = len(self.launcher.slots) if isinstance(self.launcher, LocalLauncher) else None
        self.paces = {arm.name: Pace() for arm in self.study.arms}

    def plan(self) -> StudyPlan:
        """On this machine, this tries a few steps of each arm."""
        job = None
        if isinstance(self.launcher, LocalLauncher):
            self.paces = measure_paces(self.runs, self.launcher)
        else:
            job = self.launcher.config.describe()
        return plan_study(self.runs, self.paces, self.slots, job)

    def finish(self) -> FinishedStudy:
        """Train what is missing, time the steps, and write the report."""
        with self.folder.claimed(self.study) as manifest:
            print(file=sys.stderr)
            with saying_how_to_continue("study"):
                self._train()
                if to_price := self.runs.runs_to_price():
                    price_steps(self.launcher, to_price, self.runs.prices_file, self.request.timing)
                    self._train()  # the prices decide the baseline's runs at equal time
                why = explain_study(self.runs)
            results = gather(self.runs, self.request.command, manifest)
            return write_results(self.runs, replace(results, why=why))

    def _train(self) -> None:
        train_runs(self.launcher, self.runs.known, self.study, self.folder.path, self._what_is_left)

    def _what_is_left(self, ended: PlannedRun) -> str:
        if summary := ended.summary:  # a whole run gives a better estimate than its first steps
            self.paces[ended.arm].step_seconds = summary["train_seconds"] / ended.steps
        left = seconds_left(self.runs, self.paces)
        if left and self.slots:
            return f"{len(left)} to go, about {format_duration(sum(left) / self.slots)}"
        return f"{len(left)} to go"


def judge_runs(
    words: Sequence[str], run_dir: str | None, command: str, baseline: str | None, allow: Sequence[str]
) -> FinishedStudy:
    """Judge runs that exist, and train nothing. Each word is a GLOB or NAME=GLOB."""
    runs = open_existing(words, run_dir, baseline, allow)
    results = gather(runs, command)
    with StudyFolder(runs.root).locked():
        return write_results(runs, results)


def write_results(runs: StudyRuns, results: StudyResults) -> FinishedStudy:
    write_report(results, runs.root)
    write_table(runs)
    return FinishedStudy(runs.root, results)
