"""Which runs a study consists of. Some are known only once others have ended.

It is all worked out from the study's folder, so a killed study just starts again.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.prices import Price, read_prices
from moe_lightning.study.arms import Arm, Study, Trial

SAME_TIME = 0.02  # if an arm's time is this close to the baseline's, no equal-time run is needed


class Schedule:
    """Runs are named for the model that they train. Steps at equal time follow from the arms' prices."""

    clock = "priced"

    def __init__(self, study: Study, root: Path) -> None:
        self.study = study
        self.root = root
        self.clock_file = root / "clock.json"
        self._best: dict[str, Trial] = {}
        self._prices: dict[str, Price] = {}

    def tuning(self, arm: Arm, trial: Trial) -> list[PlannedRun]:
        folder = self.root / "tuning" / arm.definition.folder_name / trial.folder
        return [
            trial.arm.run(seed, folder / f"seed-{seed}", "tuning")
            for seed in self.study.protocol.tuning_seeds or []
        ]

    def tuning_loss(self, arm: Arm, trial: Trial) -> float:
        """A trial in which any seed diverged is infinitely bad."""
        return fmean(math.inf if run.loss is None else run.loss for run in self.tuning(arm, trial))

    def best_trial(self, arm: Arm) -> Trial | None:
        """None until all of its trials have ended."""
        runs = (run for trial in arm.trials for run in self.tuning(arm, trial))
        if arm.trials and arm.name not in self._best and all(run.has_ended for run in runs):
            self._best[arm.name] = min(arm.trials, key=lambda trial: self.tuning_loss(arm, trial))
        return self._best.get(arm.name)

    def tuned(self, arm: Arm) -> Arm | None:
        """The arm as it is reported, or None while it is being tuned."""
        best = self.best_trial(arm)
        return best.arm if best else None if arm.trials else arm

    def _run(self, arm: Arm, seed: int, folder: Path, role: str) -> PlannedRun:
        seed += arm.definition.seed_offset
        return arm.run(seed, folder / f"seed-{seed}", role)

    def reported(self, arm: Arm, seed: int) -> PlannedRun | None:
        if (tuned := self.tuned(arm)) is None:
            return None
        return self._run(tuned, seed, self.root / "arms" / arm.definition.folder_name, "reported")

    def reported_runs(self, arm: Arm) -> list[PlannedRun]:
        return [run for seed in self.study.seeds if (run := self.reported(arm, seed))]

    def _budget_folder(self, steps: int) -> Path:
        return self.root / "budgets" / self.study.baseline.definition.folder_name / f"steps-{steps}"

    def budget(self, multiple: float, seed: int) -> PlannedRun | None:
        """The baseline, with a whole schedule of that multiple of its steps."""
        if (baseline := self.tuned(self.study.baseline)) is None:
            return None
        steps = max(1, round(multiple * baseline.steps))
        if steps == baseline.steps:
            return self.reported(self.study.baseline, seed)
        return self._run(baseline.with_steps(steps), seed, self._budget_folder(steps), "budget")

    def runs_to_price(self) -> dict[str, PlannedRun]:
        """A finished run of each arm that has one, the baseline's first."""
        study = self.study
        finished = {
            arm.name: next((run for run in self.reported_runs(arm) if run.summary), None)
            for arm in (study.baseline, *study.arms)
        }
        if not (study.protocol.equal_time and finished[study.baseline.name]):
            return {}
        return {name: run for name, run in finished.items() if run}

    def price(self, arm: Arm) -> Price | None:
        if arm.name not in self._prices:
            self._prices = read_prices(self.clock_file)
        return self._prices.get(arm.name)

    def has_diverged(self, arm: Arm) -> bool:
        """Whether it or the baseline has, so that there can be no verdict on it."""
        return any(run.divergence for each in (arm, self.study.baseline) for run in self.reported_runs(each))

    def equal_time(self, arm: Arm, seed: int) -> PlannedRun | None:
        """The baseline, with as many steps as fit into the time of `arm`'s."""
        price, ours, theirs = self.price(arm), self.tuned(arm), self.tuned(self.study.baseline)
        if not (price and ours and theirs) or self.has_diverged(arm):
            return None
        multiple = price.ratio * ours.steps / theirs.steps
        return self.budget(1 if abs(multiple - 1) <= SAME_TIME else multiple, seed)

    def runs(self) -> list[PlannedRun]:
        """All that are known so far, whether they have ended or not."""
        return [run for run in self._runs() if run]

    def _runs(self) -> Iterator[PlannedRun | None]:
        study = self.study
        for arm in study.arms:
            for trial in arm.trials:
                yield from self.tuning(arm, trial)
        for seed in study.seeds:
            yield from (self.reported(arm, seed) for arm in study.arms)
            yield from (self.equal_time(arm, seed) for arm in study.arms if study.is_timed(arm))
            yield from (self.budget(multiple, seed) for multiple in study.protocol.budgets)


class WholeRunSchedule(Schedule):
    """That of a study of format version 1, which takes each seed's times from its own runs."""

    clock = "whole runs"

    def _budget_folder(self, steps: int) -> Path:
        return self.root / "budgets" / f"steps-{steps}"

    def runs_to_price(self) -> dict[str, PlannedRun]:
        return {}

    def equal_time(self, arm: Arm, seed: int) -> PlannedRun | None:
        baseline = self.tuned(self.study.baseline)
        ours, theirs = self.reported(arm, seed), self.reported(self.study.baseline, seed)
        if not (baseline and ours and theirs and (budget := ours.summary) and (pace := theirs.summary)):
            return None
        ratio = budget["train_seconds"] / pace["train_seconds"]
        if abs(ratio - 1) <= SAME_TIME:
            return theirs
        longer = baseline.with_steps(max(1, round(pace["steps"] * ratio)))
        return self._run(longer, seed, self.root / "equal_time" / arm.definition.folder_name, "budget")
