"""The device seconds of a run of any size, from steps that are timed in turns.

A step has a fixed cost, for Python and for launching kernels, and a cost for each FLOP. On a card the fixed
cost is nearly all that a small model pays, so a wider one comes almost free.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import nnls

from moe_lightning.forecast.ladder.runs import Ladder, Rung
from moe_lightning.forecast.laws.frontier import RunCost
from moe_lightning.forecast.question import Unit
from moe_lightning.launch.launcher import Launcher, price_steps
from moe_lightning.launch.turns import Timing
from moe_lightning.study.design.arms import Arm

WARM_UP_STEPS = 16  # these models are untrained, and their routing needs some steps to settle
TURN_SECONDS = 0.1


class StepSeconds:
    """The seconds of a step, by its FLOPs. It goes through those that were timed."""

    def __init__(self, timed: dict[float, float]) -> None:
        flops, seconds = np.array(sorted(timed.items())).T
        columns = np.column_stack([flops / flops[-1], np.ones_like(flops)])
        (of_largest, self.fixed), _ = nnls(columns / seconds[:, None], np.ones_like(seconds))
        self.per_flop = of_largest / flops[-1]
        self._ln_flops = np.log(flops)
        self._corrections = seconds / (self.fixed + self.per_flop * flops)

    def __call__(self, flops: Any) -> Any:
        correction = np.interp(np.log(flops), self._ln_flops, self._corrections)
        return correction * (self.fixed + self.per_flop * flops)


class StepPrices:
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
        self._reference: Rung | None = None  # a file of prices has one, beside which all others are timed
        self._timed: dict[Rung, float] = {}  # the device seconds of a step

    def time(self, sizes: Sequence[Rung]) -> None:
        if self.assumed_flops_per_second or not sizes:
            return
        self._reference = self._reference or sizes[0]
        runs = {self._name(size): self.ladder.runs_at(size)[0] for size in (self._reference, *sizes)}
        prices = price_steps(self.launcher, runs, self.file, self.timing)
        for size in sizes:
            self._timed[size] = prices[self._name(size)].seconds * self.devices

    def time_ends(self, rungs: Sequence[Rung]) -> None:
        """Time each family's largest and smallest step."""
        ends = []
        for name in self.ladder.arms:
            own = [rung for rung in rungs if rung.family == name]
            ends += [max(own, key=self._step_flops), min(own, key=self._step_flops)]
        self.time(ends)

    def has_timed(self, size: Rung) -> bool:
        """Whether it has timed that family at that width, with a batch of about that size."""
        alike = [rung for rung in self._timed if (rung.family, rung.width) == (size.family, size.width)]
        is_close = [0.8 < self._step_flops(rung) / self._step_flops(size) < 1.25 for rung in alike]
        return bool(self.assumed_flops_per_second) or any(is_close)

    def _step_flops(self, size: Rung) -> float:
        arm = self.ladder.arms[size.family]
        tokens_per_step = self.ladder.batch_rules[size.family].tokens_per_step(size.tokens)
        return self.ladder.model_at(arm, size.width).flops_per_token * tokens_per_step

    def _name(self, size: Rung) -> str:
        sized = self.ladder.arm_at(self.ladder.arms[size.family], size.width, size.tokens)
        return f"{size.family} at width {size.width} and batch {sized.batch_size}"

    def run_seconds(self, arm: Arm) -> RunCost | None:
        """None until the family has been timed."""
        if speed := self.assumed_flops_per_second:
            return lambda flops_per_token, tokens: flops_per_token * tokens / speed
        timed = {
            self._step_flops(size): each for size, each in self._timed.items() if size.family == arm.name
        }
        if not timed:
            return None
        step_seconds = StepSeconds(timed)

        def seconds(flops_per_token: Any, tokens: Any) -> Any:
            tokens_per_step = self.ladder.batch_rules[arm.name].tokens_per_step(tokens)
            return tokens / tokens_per_step * step_seconds(flops_per_token * tokens_per_step)

        return seconds

    def cost(self, rung: Rung, unit: Unit) -> float | None:
        """Of one run. None for seconds before anything has been timed."""
        arm = self.ladder.arms[rung.family]
        cost = np.multiply if unit == "flops" else self.run_seconds(arm)
        if cost is None:
            return None
        tokens = self.ladder.arm_at(arm, rung.width, rung.tokens).tokens
        return float(cost(float(self.ladder.model_at(arm, rung.width).flops_per_token), tokens))
