"""How long a study will take, and how many steps fit into a budget, from a few steps of its arms."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

from moe_lightning.errors import UserError, require
from moe_lightning.launch.launcher import LocalLauncher, RunFailed
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.study.design.arms import Arm, Study
from moe_lightning.study.design.equal_training import equal_steps
from moe_lightning.study.results import FillingSize
from moe_lightning.study.running.runs import StudyRuns, filling_size
from moe_lightning.training.fitting.budget import LONGEST_TRIAL, SHORTEST_TRIAL, TRIAL_SHARE, WARM_UP_STEPS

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


def short_run(study: Study, arm: Arm, launcher: LocalLauncher, steps: int | None = None) -> PlannedRun:
    """The arm's first steps, with two brief validations at which the seconds are recorded."""
    if study.protocol.learning_rates:
        arm = arm.with_rate(min(study.protocol.learning_rates))  # the least likely to diverge
    run = arm.run(study.seeds[0], launcher.scratch / f"arms{steps or ''}" / arm.folder_name)
    config = run.config.with_steps(steps or min(SHORT_RUN_STEPS, run.steps))
    config = config.with_trainer(val_check_interval=0.5, limit_val_batches=1, logger=None)
    monitor = replace(config.monitor, sample_tokens=0, pictures=False)
    checkpoint = replace(config.checkpoint, every_n_train_steps=None, keep_best=False)
    return replace(run, config=replace(config, monitor=monitor, checkpoint=checkpoint))


def late_step_seconds(history: list[dict[str, Any]]) -> float:
    """The seconds of a step between the last two validations, since the first steps allocate and compile."""
    start = {"step": 0, "train_seconds": 0.0}
    before, last = [start, *history][-2:]
    return (last["train_seconds"] - before["train_seconds"]) / (last["step"] - before["step"])


def budget_steps(study: Study, launcher: LocalLauncher, seconds: float) -> int:
    """The baseline's steps, such that the first arm takes `seconds` for as much training."""
    arm = study.arms[0]
    print(f"timing {arm.name}, to see how many steps fit into the budget", file=sys.stderr, flush=True)
    step_seconds = time_a_step(short_run(study, arm, launcher, SHORT_RUN_STEPS), launcher)
    timed_seconds = min(max(TRIAL_SHARE * seconds, SHORTEST_TRIAL), LONGEST_TRIAL)
    steps = 2 * round(timed_seconds / step_seconds)  # only the second half is timed
    if steps > SHORT_RUN_STEPS:
        step_seconds = time_a_step(short_run(study, arm, launcher, steps), launcher)
    fitting = round(seconds / step_seconds)
    require(
        fitting > WARM_UP_STEPS,
        f"a step of {arm.name} takes {step_seconds:.2g} s, so --budget leaves next to none. Raise it",
    )
    return equal_steps(study.baseline, arm, fitting, study.unit)


def time_a_step(run: PlannedRun, launcher: LocalLauncher) -> float:
    try:
        list(launcher.train(lambda: [run]))
    except RunFailed as error:
        raise UserError(f"arm {run.arm} cannot train: {error.reason}") from None
    summary = run.summary
    if summary is None:
        raise UserError(f"arm {run.arm} diverged while it was timed: {run.divergence}. Lower its rates")
    return late_step_seconds(summary["history"])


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
    data = arm.config.to_dict()["data"]
    tokens = data.get("val_tokens") or (data.get("val_bytes") or 0) / (arm.text.bytes_per_token or 1)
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
        if study.is_matched_in_flops(arm):
            seconds = baseline_pace.seconds(study.baseline.steps * arm.flops / study.baseline.flops)
            expected += [(runs.equal_flops(arm, seed), seconds) for seed in study.seeds]
    for multiple in set(study.protocol.budgets) - {1}:
        seconds = baseline_pace.seconds(multiple * study.baseline.steps)
        expected += [(runs.budget(multiple, seed), seconds) for seed in study.seeds]
    return [seconds for run, seconds in expected if run is None or not run.has_ended]
