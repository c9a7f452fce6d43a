"""Which runs a study consists of. Some are known only once others have ended.

All of it is worked out from the study's folder, so a study that was killed simply starts again.
"""

import math
from pathlib import Path
from statistics import fmean

from moe_lightning.launch.planned import PlannedRun, Role, summaries_of
from moe_lightning.launch.prices import Price, read_prices
from moe_lightning.runs.comparing import loss_in
from moe_lightning.study.design.arms import Arm, Study, Trial
from moe_lightning.study.results import FillingSize

SAME_COST = 0.02  # if an arm's cost is this close to the baseline's, the baseline need not train again
PRICES_FILE = "clock.json"


class StudyRuns:
    """A run's folder is named for the model that it trains."""

    trains_its_runs = True

    def __init__(self, study: Study, root: Path) -> None:
        self.study = study
        self.root = root
        self.prices_file = root / PRICES_FILE
        self._best_trials: dict[str, Trial] = {}
        self._prices: dict[str, Price] = {}

    def known(self) -> list[PlannedRun]:
        """All runs that are known so far, whether they have ended or not."""
        study = self.study
        runs: list[PlannedRun | None] = [run for arm in study.arms for run in self.tuning_runs(arm)]
        for seed in study.seeds:
            runs += [self.reported(arm, seed) for arm in study.arms]
            runs += [self.equal_time(arm, seed) for arm in study.arms if study.is_timed(arm)]
            runs += [self.equal_flops(arm, seed) for arm in study.arms if study.is_matched_in_flops(arm)]
            runs += [self.budget(multiple, seed) for multiple in study.protocol.budgets]
        return distinct([run for run in runs if run is not None])

    def loss(self, run: PlannedRun) -> float | None:
        """In the study's unit. None unless the run has finished."""
        return loss_in(self.study.unit, run.summary)

    def trial_runs(self, arm: Arm, trial: Trial) -> list[PlannedRun]:
        folder = self.root / "tuning" / arm.folder_name / trial.folder_name
        seeds = self.study.protocol.tuning_seeds or []
        return [trial.arm.run(seed, folder / f"seed-{seed}", "tuning") for seed in seeds]

    def tuning_runs(self, arm: Arm) -> list[PlannedRun]:
        return distinct([run for trial in arm.trials for run in self.trial_runs(arm, trial)])

    def trial_loss(self, arm: Arm, trial: Trial) -> float:
        """A trial in which any seed diverged is infinitely bad."""
        losses = [self.loss(run) for run in self.trial_runs(arm, trial)]
        return fmean(math.inf if loss is None else loss for loss in losses)

    def best_trial(self, arm: Arm) -> Trial | None:
        """None until all of the arm's trials have ended, and for an arm that has none."""
        is_undecided = arm.trials and arm.name not in self._best_trials
        if is_undecided and all(run.has_ended for run in self.tuning_runs(arm)):
            self._best_trials[arm.name] = min(arm.trials, key=lambda trial: self.trial_loss(arm, trial))
        return self._best_trials.get(arm.name)

    def tuned(self, arm: Arm) -> Arm | None:
        """The arm as it is reported, or None while it is being tuned."""
        if not arm.trials:
            return arm
        best = self.best_trial(arm)
        return best.arm if best else None

    def reported(self, arm: Arm, seed: int) -> PlannedRun | None:
        tuned = self.tuned(arm)
        if tuned is None:
            return None
        return seed_run(tuned, seed, self.root / "arms" / arm.folder_name)

    def reported_runs(self, arm: Arm) -> list[PlannedRun]:
        return [run for seed in self.study.seeds if (run := self.reported(arm, seed))]

    def budget(self, multiple: float, seed: int) -> PlannedRun | None:
        """The baseline, with a whole learning-rate schedule of that multiple of its steps."""
        baseline = self.tuned(self.study.baseline)
        if baseline is None:
            return None
        steps = max(1, round(multiple * baseline.steps))
        if steps == baseline.steps:
            return self.reported(self.study.baseline, seed)
        folder = self.root / "budgets" / baseline.folder_name / f"steps-{steps}"
        return seed_run(baseline.with_steps(steps), seed, folder, "budget")

    def runs_to_price(self) -> dict[str, PlannedRun]:
        """A finished run of each arm that has one, the baseline's first. Empty if nothing is to be timed."""
        study = self.study
        chosen = {}
        for arm in (study.baseline, *study.arms):
            finished = [run for run in self.reported_runs(arm) if run.has_finished]
            if finished:
                chosen[arm.name] = finished[0]
        return chosen if study.protocol.equal_time and study.baseline.name in chosen else {}

    def price(self, arm_name: str) -> Price | None:
        if self.study.protocol.equal_time and arm_name not in self._prices:
            self._prices = read_prices(self.prices_file)
        return self._prices.get(arm_name)

    def has_diverged(self, arm: Arm) -> bool:
        """Whether a run of it or of the baseline has, so that there can be no verdict on it."""
        runs = self.reported_runs(arm) + self.reported_runs(self.study.baseline)
        return any(run.divergence for run in runs)

    def is_launch_bound(self, arm: Arm) -> bool:
        """Whether its steps or the baseline's leave the card idle, which rules out a verdict on time."""
        return filling_size(self.reported_runs(arm) + self.reported_runs(self.study.baseline)) is not None

    def equal_time(self, arm: Arm, seed: int) -> PlannedRun | None:
        """The baseline, with as many steps as fit into the time that `arm` takes."""
        price = self.price(arm.name)
        tuned = self.tuned(arm)
        baseline = self.tuned(self.study.baseline)
        if price is None or tuned is None or baseline is None:
            return None
        if self.has_diverged(arm) or self.is_launch_bound(arm):
            return None
        return self._at_equal_cost(price.ratio * tuned.steps / baseline.steps, seed)

    def equal_flops(self, arm: Arm, seed: int) -> PlannedRun | None:
        """The baseline, with as many steps as take the FLOPs that `arm` is planned to take."""
        tuned = self.tuned(arm)
        baseline = self.tuned(self.study.baseline)
        if tuned is None or baseline is None:
            return None
        return self._at_equal_cost(tuned.flops / baseline.flops, seed)

    def _at_equal_cost(self, multiple: float, seed: int) -> PlannedRun | None:
        return self.budget(1 if abs(multiple - 1) <= SAME_COST else multiple, seed)


def seed_run(arm: Arm, seed: int, folder: Path, role: Role = "reported") -> PlannedRun:
    """The arm's run for one of the study's seeds, to which the arm adds its offset."""
    seed += arm.definition.seed_offset
    return arm.run(seed, folder / f"seed-{seed}", role)


def filling_size(runs: list[PlannedRun]) -> FillingSize | None:
    """None unless launching kernels set the time of one of these runs. On a CPU it never does."""
    idle = [summary for summary in summaries_of(runs) if summary.get("launch_bound")]
    if not idle:
        return None
    return FillingSize(
        batch_size=max(summary["filling_batch_size"] for summary in idle),
        width=max(summary["filling_width"] for summary in idle),
    )


def distinct(runs: list[PlannedRun]) -> list[PlannedRun]:
    """Several trials or arms may share a run."""
    return list({run.path: run for run in runs}.values())
