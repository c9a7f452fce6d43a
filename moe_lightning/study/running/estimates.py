"""How long a study will take, from a few steps of each arm. No result depends on it."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

from moe_lightning.errors import UserError
from moe_lightning.launch.launcher import LocalLauncher, RunFailed
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.study.design.arms import Arm, Study
from moe_lightning.study.results import FillingSize
from moe_lightning.study.running.runs import StudyRuns, filling_size

SHORT_RUN_STEPS = 12
FORWARD_SHARE = 1 / 3  # of a training step's work


@dataclass
class Pace:
    """An estimate of how long an arm's runs take."""

    step_seconds: float = 0.0
    other_seconds: float = 0.0  # in each run, for starting and validating
    filling_size: FillingSize | None = None  # None unless its steps leave the card idle

    def seconds(self, steps: float) -> float:
        return steps * self.step_seconds + self.other_seconds


def short_run(study: Study, arm: Arm, launcher: LocalLauncher) -> PlannedRun:
    """The arm's first steps, with two brief validations at which the seconds are recorded."""
    if study.protocol.learning_rates:
        arm = arm.with_rate(min(study.protocol.learning_rates))  # the least likely to diverge
    run = arm.run(study.seeds[0], launcher.scratch / "arms" / arm.folder_name)
    config = run.config.with_steps(min(SHORT_RUN_STEPS, run.steps))
    config = config.with_trainer(val_check_interval=0.5, limit_val_batches=1, logger=None)
    monitor = replace(config.monitor, sample_tokens=0, pictures=False)
    checkpoint = replace(config.checkpoint, every_n_train_steps=None, keep_best=False)
    return replace(run, config=replace(config, monitor=monitor, checkpoint=checkpoint))


def late_step_seconds(history: list[dict[str, Any]]) -> float:
    """The seconds of a step between the last two validations, since the first steps allocate and compile."""
    start = {"step": 0, "train_seconds": 0.0}
    before, last = [start, *history][-2:]
    return (last["train_seconds"] - before["train_seconds"]) / (last["step"] - before["step"])


def measure_paces(runs: StudyRuns, launcher: LocalLauncher) -> dict[str, Pace]:
    """Each arm's speed: that of a finished run, or else of a few steps, which also show that it trains."""
    study = runs.study
    step_seconds = {}
    for run in runs.known():
        if summary := run.summary:
            step_seconds[run.arm] = summary["train_seconds"] / summary["steps"]

    short_runs = [short_run(study, arm, launcher) for arm in study.arms if arm.name not in step_seconds]
    if short_runs:
        print(f"trying {SHORT_RUN_STEPS} steps of each arm, for the plan", file=sys.stderr, flush=True)
    start_seconds = []
    try:
        for run in launcher.train(lambda: short_runs):
            if summary := run.summary:
                step_seconds[run.arm] = late_step_seconds(summary["history"])
                start_seconds.append(launcher.seconds[run.path] - step_seconds[run.arm] * summary["steps"])
    except RunFailed as error:  # its folder is temporary, so the message cannot point to its log
        raise UserError(f"arm {error.run.arm} cannot train: {error.reason}") from None

    slowest = max(step_seconds.values(), default=0.0)  # for an arm that diverges at once
    paces = {}
    for arm in study.arms:
        seconds = step_seconds.get(arm.name, slowest)
        other_seconds = min(start_seconds, default=0.0) + seconds * validation_steps(arm)
        tried = runs.reported_runs(arm) + [run for run in short_runs if run.arm == arm.name]
        paces[arm.name] = Pace(seconds, other_seconds, filling_size(tried))
    return paces


def validation_steps(arm: Arm) -> float:
    """The cost of a run's validations, in training steps."""
    validations = math.ceil(arm.steps / arm.config.trainer.validation_interval)
    tokens = arm.config.to_dict()["data"].get("val_tokens") or 0
    return FORWARD_SHARE * validations * tokens / arm.tokens_per_step


def seconds_left(runs: StudyRuns, paces: dict[str, Pace]) -> list[float]:
    """The expected seconds of each run that has yet to end."""
    study = runs.study
    baseline_pace = paces[study.baseline.name]
    expected: list[tuple[PlannedRun | None, float]] = []  # None is a run that is not known yet
    for arm in study.arms:
        pace = paces[arm.name]
        expected += [(run, pace.seconds(arm.steps)) for run in runs.tuning_runs(arm)]
        expected += [(runs.reported(arm, seed), pace.seconds(arm.steps)) for seed in study.seeds]
        is_launch_bound = pace.filling_size or baseline_pace.filling_size
        if study.is_timed(arm) and not runs.has_diverged(arm) and not is_launch_bound:
            seconds = arm.steps * pace.step_seconds + baseline_pace.other_seconds
            expected += [(runs.equal_time(arm, seed), seconds) for seed in study.seeds]
    for multiple in set(study.protocol.budgets) - {1}:
        seconds = baseline_pace.seconds(multiple * study.baseline.steps)
        expected += [(runs.budget(multiple, seed), seconds) for seed in study.seeds]
    return [seconds for run, seconds in expected if run is None or not run.has_ended]
