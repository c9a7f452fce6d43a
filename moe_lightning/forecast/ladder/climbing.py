"""Climbs toward a budget in stages of compute, along each family's best sizes.

Each choice follows from the runs before it, so a climb that was stopped makes the same choices again, finds
those runs finished, and goes on.
"""

import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from moe_lightning.errors import UserError
from moe_lightning.forecast.ladder.forecasting import forecast_of
from moe_lightning.forecast.ladder.runs import Rung
from moe_lightning.forecast.ladder.scaling import nearest
from moe_lightning.forecast.ladder.stages import STAGE_STEP, WIDTH_STEP, Outline, Stages
from moe_lightning.forecast.laws.families import Forecast
from moe_lightning.forecast.laws.frontier import ANY_RATIO, MOST_PASSES
from moe_lightning.forecast.laws.intervals import HeldOutRun
from moe_lightning.forecast.laws.law import mean_run, why_too_few
from moe_lightning.forecast.question import Question
from moe_lightning.report.plain_data import from_plain, write_json
from moe_lightning.study.design.arms import Arm

WORTH_A_RUN = 0.005  # an untried ratio of tokens to parameters is tried if it promises this share of the loss
WORTH_A_SEED = 0.02  # a further seed must take this share off the variance of the answer
MOST_FURTHER_SEEDS = 4


@dataclass(frozen=True)
class RungForecast:
    family: str
    width: int
    tokens: int
    val_loss: float
    compute_ratio: float  # over the family's largest run until then


@dataclass(frozen=True)
class StageForecast:
    """stage-N.json, which is written before the stage trains."""

    flops: float
    runs: list[RungForecast]
    format_version: int = 1


class Climb:
    def __init__(
        self, stages: Stages, outline: Outline, question: Question, folder: Path, train: Callable[[], None]
    ) -> None:
        """`train` trains the ladder's runs that have not ended."""
        self.stages = stages
        self.ladder = stages.ladder
        self.outline = outline
        self.question = question
        self.folder = folder
        self.train = train
        self.held_out: list[HeldOutRun] = []
        self._rungs: dict[float, list[Rung]] = {}  # by stage

    def run(self) -> None:
        self.train()  # the tuning, if there is any
        for number, flops in enumerate(self.outline.stages, 1):
            self._climb_stage(number, flops)
        if self.question.budget and self._forecast(Question()):
            self._try_wanted_ratios()
            self._bracket_last_stage()
            self._spend_seeds()

    def _forecast(self, question: Question) -> Forecast | None:
        """None until some family has enough runs."""
        if all(why_too_few(self.ladder.finished(arm)) for arm in self.ladder.study.arms):
            return None
        return forecast_of(self.ladder, self.stages.prices, question, self.held_out)

    def _climb_stage(self, number: int, flops: float) -> None:
        self.ladder.measure_routing()
        forecast = self._forecast(Question())
        is_last = flops == self.outline.stages[-1]
        rungs = []
        for arm in self.ladder.study.arms:
            width = self._expected_best(arm, flops, forecast)
            rungs += (
                [self.stages.rung(arm, width, flops)] if is_last else self.stages.around(arm, width, flops)
            )
        print(f"stage {number} of {len(self.outline.stages)}: runs of {flops:.2g} FLOPs", file=sys.stderr)
        written = self._write_down(number, flops, rungs, forecast) if forecast else []
        self._train(flops, rungs)
        for each in written:
            rung = Rung(each.family, each.width, each.tokens)
            if rung in rungs and (runs := self.ladder.finished_at(rung)):
                self.held_out.append(
                    HeldOutRun(each.family, mean_run(runs), each.val_loss, each.compute_ratio)
                )
        while not is_last and (further := self._affordable(self._unbracketed(flops))):
            self._train(flops, further)

    def _train(self, flops: float, rungs: Sequence[Rung]) -> None:
        self._rungs.setdefault(flops, []).extend(rungs)
        self.ladder.add(rungs)
        self.train()

    def _losses(self, arm: Arm, flops: float) -> dict[int, float]:
        """By width. A run that diverged is infinitely bad."""
        return {
            rung.width: fmean([run.val_loss for run in self.ladder.finished_at(rung)] or [math.inf])
            for rung in self._rungs[flops]
            if rung.family == arm.name
        }

    def _expected_best(self, arm: Arm, flops: float, forecast: Forecast | None) -> int:
        """The law's best width, if that is near where the last stage's best leads."""
        if not self._rungs:
            return self.stages.first_guess(arm, flops)
        losses = self._losses(arm, max(self._rungs))
        # Half of the growth goes into the size, which follows the square of the width.
        wanted = min(losses, key=lambda width: losses[width]) * STAGE_STEP**0.25
        if forecast and arm.name in forecast.fit.names:
            by_law = forecast.frontier(arm.name, "flops").plan(flops, ANY_RATIO).model.width or wanted
            wanted = min(max(by_law, wanted / WIDTH_STEP), wanted * WIDTH_STEP)
        return nearest(self.stages.widths, wanted)

    def _write_down(
        self, number: int, flops: float, rungs: Sequence[Rung], forecast: Forecast
    ) -> list[RungForecast]:
        """What a stage's file holds is never changed."""
        file = self.folder / f"stage-{number}.json"
        if not file.exists():
            runs = []
            for rung in rungs:
                if rung.family in forecast.fit.names:
                    arm = self.ladder.arms[rung.family]
                    parameters = self.ladder.model_at(arm, rung.width).active_parameters
                    loss = forecast.predictor.loss(arm.name, (parameters, rung.tokens))
                    largest = max(run.flops for run in forecast.families[arm.name].runs)
                    runs.append(RungForecast(arm.name, rung.width, rung.tokens, loss, flops / largest))
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(file, StageForecast(flops, runs))
        try:
            return from_plain(StageForecast, json.loads(file.read_bytes())).runs
        except ValueError:
            raise UserError(f"{file} is damaged. Delete it, and repeat the command") from None

    def _unbracketed(self, flops: float) -> list[Rung]:
        """The runs that each family lacks on either side of its best run of the stage."""
        widths = self.stages.widths
        further = []
        for arm in self.ladder.study.arms:
            losses = self._losses(arm, flops)
            best = min(losses, key=lambda width: losses[width])
            at = widths.index(best)
            beside = [width for width in widths[max(0, at - 1) : at + 2] if width not in losses]
            if losses[best] < math.inf:
                further += [self.stages.rung(arm, width, flops) for width in beside]
        return further

    def _affordable(self, rungs: Sequence[Rung]) -> list[Rung]:
        """Those that are steady, stay within the data, and fit beside the stages that are still to come."""
        allowance = self.outline.allowance
        to_come = self.stages.expected([flops for flops in self.outline.stages if flops not in self._rungs])
        spare = allowance.amount - self.stages.cost([*self.ladder.rungs, *to_come], allowance.unit)
        chosen = []
        for rung in rungs:
            cost = self.stages.cost([rung], allowance.unit)
            passes = self.ladder.passes(rung)
            is_new = rung not in self.ladder.rungs
            if is_new and cost <= spare and passes <= MOST_PASSES and self.stages.is_steady(rung):
                chosen.append(rung)
                spare -= cost
        return chosen

    def _try_wanted_ratios(self) -> None:
        """A plan keeps to the ratios that were tried. A limit on its size or on its time may want another."""
        forecast = self._forecast(self.question)
        assert forecast is not None
        for name, plan in forecast.plans.items():
            wanted = forecast.frontiers[name].plan(forecast.budget, ANY_RATIO)
            if wanted.val_loss > plan.val_loss * (1 - WORTH_A_RUN):
                continue
            rungs = [
                Rung(name, model.width, round(wanted.ratio * model.active_parameters))
                for model in reversed(forecast.families[name].candidates)
                if model.width in self.stages.widths
                and wanted.ratio * model.active_parameters * model.flops_per_token <= self.outline.stages[-1]
            ]
            self.ladder.add(self._affordable(rungs)[:1])
        self.train()

    def _bracket_last_stage(self) -> None:
        """For all families or for none, so that none has the better ladder."""
        last = self.outline.stages[-1]
        further = self._unbracketed(last)
        if self._affordable(further) == further:
            self._train(last, further)

    def _spend_seeds(self) -> None:
        for _ in range(MOST_FURTHER_SEEDS):
            forecast = self._forecast(self.question)
            assert forecast is not None
            repeats = [rung._replace(repeat=rung.repeat + 1) for rung in self.ladder.rungs]
            gains = {rung: self._gain(rung, forecast) for rung in repeats if self._affordable([rung])}
            best = max(gains, key=lambda rung: gains[rung], default=None)
            if best is None or gains[best] < WORTH_A_SEED:
                return
            self.ladder.add([best])
            self.train()

    def _gain(self, rung: Rung, forecast: Forecast) -> float:
        """The share that the seed would take off the variances of the plans' losses and their differences."""
        runs = self.ladder.finished_at(rung._replace(repeat=0))
        if not runs or rung.family not in forecast.plans:
            return 0.0
        fit = forecast.fit
        losses = {name: fit.gradient(name, plan.scale) for name, plan in forecast.plans.items()}
        gradients = list(losses.values())
        if forecast.baseline in losses:
            baseline = losses.pop(forecast.baseline)
            gradients += [gradient - baseline for gradient in losses.values()]
        gain = sum(fit.gain_of_a_seed(rung.family, runs[0].scale, gradient) for gradient in gradients)
        return gain / sum(map(fit.variance, gradients))
