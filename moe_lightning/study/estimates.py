"""How long a study will take, from a few steps of each arm. No result depends on it."""

import copy
import sys
from dataclasses import replace
from typing import NamedTuple

from moe_lightning.errors import UserError
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.runner import LocalLauncher, RunFailed
from moe_lightning.study.arms import Arm
from moe_lightning.study.schedule import Schedule
from moe_lightning.training.lightning.trainer import validation_interval

TRIAL_STEPS = 12
FORWARD_SHARE = 1 / 3  # of a training step's work


class Pace(NamedTuple):
    """An estimate of how long an arm's runs take."""

    step_seconds: float = 0.0
    other_seconds: float = 0.0  # in each run: starting and validating

    def seconds(self, steps: float) -> float:
        return steps * self.step_seconds + self.other_seconds


def first_steps(run: PlannedRun) -> PlannedRun:
    """With two brief validations, at which the seconds are recorded."""
    values = copy.deepcopy(run.settings)
    values["trainer"] |= {"val_check_interval": 0.5, "limit_val_batches": 1, "logger": None}
    values["trainer"]["max_steps"] = min(TRIAL_STEPS, run.steps)
    values["monitor"] |= {"sample_tokens": 0, "pictures": False}
    values["checkpoint"] |= {"every_n_train_steps": None, "keep_best": False}
    return replace(run, settings=values)


def measure_paces(schedule: Schedule, launcher: LocalLauncher) -> dict[str, Pace]:
    """Each arm's speed: that of a finished run, or else of a few steps, which also show that it trains."""
    study, short_runs, starts = schedule.study, [], []
    step_seconds = {
        run.family: summary["train_seconds"] / summary["steps"]
        for run in schedule.runs()
        if (summary := run.summary)
    }
    for arm in study.arms:
        if arm.name not in step_seconds:
            calm = arm.with_rate(min(study.protocol.learning_rates)) if study.protocol.learning_rates else arm
            short_runs.append(
                first_steps(calm.run(study.seeds[0], launcher.scratch / "arms" / arm.definition.folder_name))
            )
    if short_runs:
        print(f"trying {TRIAL_STEPS} steps of each arm, for the plan", file=sys.stderr, flush=True)
    try:
        for run in launcher.train(lambda: short_runs):
            if summary := run.summary:
                # Time only the second half: the first steps allocate and compile.
                first, last = [{"step": 0, "train_seconds": 0.0}, *summary["history"]][-2:]
                each = (last["train_seconds"] - first["train_seconds"]) / (last["step"] - first["step"])
                step_seconds[run.family] = each
                starts.append(launcher.seconds[run.path] - each * summary["steps"])
    except RunFailed as error:  # its folder is temporary, so we cannot point to its log
        raise UserError(f"arm {error.run.family} cannot train: {error.reason}") from None
    unknown = max(step_seconds.values(), default=0.0)  # for an arm that diverges at once
    paces = {}
    for arm in study.arms:
        each = step_seconds.get(arm.name, unknown)
        paces[arm.name] = Pace(each, min(starts, default=0.0) + each * validation_steps(arm))
    return paces


def validation_steps(arm: Arm) -> float:
    """The cost of a run's validations, in training steps."""
    validations = -(-arm.steps // validation_interval(arm.values["trainer"]))
    return FORWARD_SHARE * validations * (arm.values["data"]["val_tokens"] or 0) / arm.tokens_per_step


def work_left(schedule: Schedule, paces: dict[str, Pace]) -> list[float]:
    """The expected seconds of each run that has yet to end."""
    study, left = schedule.study, []
    baseline = paces[study.baseline.name]

    def add(run: PlannedRun | None, seconds: float) -> None:
        if run is None or not run.has_ended:
            left.append(seconds)

    for arm in study.arms:
        pace = paces[arm.name]
        for run in {run.path: run for trial in arm.trials for run in schedule.tuning(arm, trial)}.values():
            add(run, pace.seconds(arm.steps))
        for seed in study.seeds:
            add(schedule.reported(arm, seed), pace.seconds(arm.steps))
            if study.is_timed(arm) and not schedule.has_diverged(arm):
                add(schedule.equal_time(arm, seed), arm.steps * pace.step_seconds + baseline.other_seconds)
    for multiple in set(study.protocol.budgets) - {1}:
        for seed in study.seeds:
            add(schedule.budget(multiple, seed), baseline.seconds(multiple * study.baseline.steps))
    return left
