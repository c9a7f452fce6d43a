"""The device seconds of a token, for each family at each width, from steps that are timed in turns."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_lightning.forecast.ladder.runs import Ladder
from moe_lightning.forecast.laws.families import FamilyRuns, Forecast
from moe_lightning.forecast.question import Question
from moe_lightning.launch.launcher import Launcher, price_steps
from moe_lightning.launch.turns import Timing
from moe_lightning.study.design.arms import Arm

WARM_UP_STEPS = 16  # these models are untrained, and their routing needs some steps to settle
TURN_SECONDS = 0.1


class SizeToTime(NamedTuple):
    arm: Arm
    width: int
    tokens: int  # of the whole run, which decide its batch size


class TokenPrices:
    """Between the widths that were timed it interpolates, and beyond them time follows the FLOPs."""

    def __init__(
        self,
        ladder: Ladder,
        file: Path,
        launcher: Launcher,
        timing: Timing,
        devices: int,
        assumed_flops_per_second: float | None,
    ) -> None:
        """`devices` are those of one run. With an assumed speed, nothing is timed."""
        self.ladder = ladder
        self.file = file
        self.launcher = launcher
        self.timing = replace(timing, warm_up_steps=WARM_UP_STEPS, turn_seconds=TURN_SECONDS)
        self.devices = devices
        self.assumed_flops_per_second = assumed_flops_per_second
        self._timed: dict[str, dict[int, float]] = {arm.name: {} for arm in ladder.study.arms}  # by width

    def time_ladder(self) -> None:
        """Time each family at the ladder's smallest and largest width."""
        rungs = self.ladder.rungs
        widths = (rungs.widths[0], rungs.widths[-1])
        self._time(
            [SizeToTime(arm, width, rungs.tokens[-1]) for arm in self.ladder.study.arms for width in widths]
        )

    def _time(self, sizes: Sequence[SizeToTime]) -> None:
        if self.assumed_flops_per_second:
            return
        ladder = self.ladder
        # A file of prices has one reference, beside which all others are timed.
        reference = SizeToTime(ladder.study.baseline, ladder.rungs.widths[-1], ladder.rungs.tokens[-1])
        runs = {self._name(size): ladder.rung(*size, ladder.study.seeds[0]) for size in (reference, *sizes)}
        prices = price_steps(self.launcher, runs, self.file, self.timing)
        for size in sizes:
            device_seconds = prices[self._name(size)].seconds * self.devices
            self._timed[size.arm.name][size.width] = device_seconds / ladder.arm_at(*size).tokens_per_step

    def _name(self, size: SizeToTime) -> str:
        return f"{size.arm.name} at width {size.width} and batch {self.ladder.arm_at(*size).batch_size}"

    def seconds_per_token(self, arm: Arm, width: int) -> float | None:
        """None until the family has been timed."""
        flops = self.ladder.size_at(arm, width).flops_per_token
        if self.assumed_flops_per_second:
            return flops / self.assumed_flops_per_second
        timed = self._timed[arm.name]
        if not timed:
            return None
        timed_flops = [self.ladder.size_at(arm, each).flops_per_token for each in sorted(timed)]
        timed_seconds = [timed[each] for each in sorted(timed)]
        interpolated = np.exp(np.interp(np.log(flops), np.log(timed_flops), np.log(timed_seconds)))
        return float(interpolated) * max(1, flops / timed_flops[-1])

    def priced_family(self, arm: Arm) -> FamilyRuns:
        family = self.ladder.family(arm)
        candidates = []
        for model in family.candidates:
            assert model.width is not None
            candidates.append(replace(model, seconds_per_token=self.seconds_per_token(arm, model.width)))
        return replace(family, candidates=candidates)

    def forecast(self, question: Question) -> Forecast:
        """Forecast, and time each plan. Its price may move a plan to another width, which is timed too."""
        study = self.ladder.study
        timed: set[tuple[str, int]] = set()
        while True:
            families = [self.priced_family(arm) for arm in study.arms]
            forecast = Forecast(families, study.baseline.name, question)
            untimed = []
            for arm in study.arms:
                plan = forecast.plans.get(arm.name)
                if plan and plan.model.width and (arm.name, plan.model.width) not in timed:
                    untimed.append(SizeToTime(arm, plan.model.width, round(plan.tokens)))
                    timed.add((arm.name, plan.model.width))
            if not untimed:
                return forecast
            self._time(untimed)
