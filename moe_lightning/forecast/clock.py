"""The device seconds of a token, for each family at each width, from steps that are priced in turns."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from moe_lightning.forecast.ladder import Ladder
from moe_lightning.forecast.plans import Family, Question
from moe_lightning.forecast.results import Forecast
from moe_lightning.launch.runner import Launcher, price_steps
from moe_lightning.launch.turns import Timing
from moe_lightning.study.arms import Arm

WARM_UP_STEPS = 16  # these models are untrained, and their routing needs some to settle
TURN_SECONDS = 0.1


class Clock:
    """Between the widths that it has priced it interpolates, and beyond them time follows the FLOPs."""

    def __init__(
        self,
        ladder: Ladder,
        file: Path,
        launcher: Launcher,
        timing: Timing,
        devices: int,
        assumed: float | None,
    ) -> None:
        """`devices` are those of one run. `assumed` is in FLOPs a second, and replaces all timing."""
        self.ladder, self.file, self.launcher, self.devices, self.assumed = (
            ladder,
            file,
            launcher,
            devices,
            assumed,
        )
        self.timing = replace(timing, warm_up_steps=WARM_UP_STEPS, turn_seconds=TURN_SECONDS)
        self._known: dict[str, dict[int, float]] = {arm.name: {} for arm in ladder.study.arms}  # by width

    def price(self, wanted: Sequence[tuple[Arm, int, int]]) -> None:
        """Each is a family, a width, and the tokens of a run, which decide its batch."""
        ladder, runs, arms = self.ladder, {}, {}
        if self.assumed:
            return
        for arm, width, tokens in (
            (ladder.study.baseline, ladder.rungs.widths[-1], ladder.rungs.tokens[-1]),
            *wanted,
        ):
            sized = ladder.at(arm, width, tokens)
            name = f"{arm.name} at width {width} and batch {sized.values['data']['batch_size']}"
            runs[name], arms[name] = ladder.rung(arm, width, tokens, ladder.study.seeds[0]), sized
        prices = price_steps(self.launcher, runs, self.file, self.timing)
        for index, (name, sized) in enumerate(arms.items()):
            known, width = self._known[sized.name], sized.arch.d_model
            if index or width not in known:  # the reference is there for the ratios, and replaces nothing
                known[width] = prices[name].seconds * self.devices / sized.tokens_per_step

    def price_ladder(self) -> None:
        widths, tokens = self.ladder.rungs.widths, self.ladder.rungs.tokens[-1]
        self.price(
            [(arm, width, tokens) for arm in self.ladder.study.arms for width in (widths[0], widths[-1])]
        )

    def seconds_per_token(self, arm: Arm, width: int) -> float | None:
        flops, known = self.ladder.size(arm, width).flops_per_token, sorted(self._known[arm.name].items())
        if self.assumed or not known:
            return self.assumed and flops / self.assumed
        costs = [(self.ladder.size(arm, each).flops_per_token, seconds) for each, seconds in known]
        return float(np.exp(np.interp(np.log(flops), *np.log(costs).T))) * max(1, flops / costs[-1][0])

    def family(self, arm: Arm) -> Family:
        family = self.ladder.family(arm)
        sizes = [
            size._replace(seconds_per_token=self.seconds_per_token(arm, size.width)) for size in family.sizes
        ]
        return replace(family, sizes=sizes)

    def forecast(self, question: Question) -> Forecast:
        """A price may move a plan to another width, which is then priced too."""
        study, priced = self.ladder.study, set[tuple[str, int]]()
        while True:
            forecast = Forecast(list(map(self.family, study.arms)), study.baseline.name, question)
            plans = [(arm, forecast.plans[arm.name]) for arm in study.arms if arm.name in forecast.plans]
            wanted = [
                (arm, plan.size.width, round(plan.tokens))
                for arm, plan in plans
                if (arm.name, plan.size.width) not in priced
            ]
            if not wanted:
                return forecast
            self.price(wanted)
            priced |= {(arm.name, width) for arm, width, _ in wanted}
