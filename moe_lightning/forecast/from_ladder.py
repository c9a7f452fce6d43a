"""A forecast from a ladder of small runs that are trained here."""

import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from moe_lightning.errors import require, warn
from moe_lightning.forecast.caveats import Evidence
from moe_lightning.forecast.counts import parse_count
from moe_lightning.forecast.gathering import gather
from moe_lightning.forecast.ladder.by_hand import Grid, refuse_out_of_reach
from moe_lightning.forecast.ladder.climbing import Climb
from moe_lightning.forecast.ladder.costs import ladder_cost
from moe_lightning.forecast.ladder.filling import filling_size_of_plan
from moe_lightning.forecast.ladder.forecasting import priced_forecast
from moe_lightning.forecast.ladder.runs import Ladder
from moe_lightning.forecast.ladder.stages import Outline, Stages
from moe_lightning.forecast.ladder.step_prices import StepPrices
from moe_lightning.forecast.ladder.verification import VERIFY_FOLDER, add_measurements, plan_runs, write_plans
from moe_lightning.forecast.laws.families import Forecast
from moe_lightning.forecast.laws.frontier import MAX_COMPUTE_RATIO
from moe_lightning.forecast.question import Question
from moe_lightning.forecast.reporting.files import DATA, FinishedForecast, write_data, write_report
from moe_lightning.forecast.results import AgainstBaseline, ForecastResults, LadderCost, read_forecast
from moe_lightning.launch.launcher import Ready, unfinished
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.runs.comparing import NATS_PER_TOKEN
from moe_lightning.study.design.definition import AUTOMATIC, ArmDefinition
from moe_lightning.study.design.protocol import StudyProtocol
from moe_lightning.study.design.request import StudyRequest
from moe_lightning.study.design.resolving import StudyResolver
from moe_lightning.study.judging.gathering import machines_of
from moe_lightning.study.reporting.table import write_table
from moe_lightning.study.running.folder import StudyFolder, open_study
from moe_lightning.study.running.launchers import make_launcher
from moe_lightning.study.running.manifest import name_suffix
from moe_lightning.study.running.runs import PRICES_FILE
from moe_lightning.study.running.training import saying_how_to_continue, train_runs


@dataclass(frozen=True)
class LadderSettings:
    """The ladder's runs.

    Args:
        reach: The budget over the ladder's largest run, from 2 to 100. Less costs more, and is surer.
            If null, it is from 10 to 100, so that the largest run is about the config's.
        widths: Train these widths, and do not climb. With only --tokens, four from 1/4 to 3/4 of
            model.arch.d_model.
        tokens: Train for these numbers of tokens, and do not climb. With only --widths, 1/4, 1/2 and all of
            the config's.
        experts: Add a family for each of these numbers of experts.
    """

    reach: float | None = None
    widths: list[int] | None = None
    tokens: list[int | float | str] | None = None
    experts: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.reach is not None:
            require(2 <= self.reach <= MAX_COMPUTE_RATIO, f"--reach must be from 2 to {MAX_COMPUTE_RATIO}")
            require(
                not self.is_by_hand, "--reach is for a ladder that climbs. Leave out --widths and --tokens"
            )

    @property
    def is_by_hand(self) -> bool:
        return self.widths is not None or self.tokens is not None

    def token_counts(self) -> list[int] | None:
        if self.tokens is None:
            return None
        counts = [parse_count(str(each), smallest=1) for each in self.tokens]
        require(not any(map(math.isnan, counts)), "--tokens must be counts, as in --tokens=[5e5,1M,2M]")
        return [round(count) for count in counts]


def open_ladder(request: StudyRequest, settings: LadderSettings) -> tuple[Ladder, StudyResolver]:
    """The families are the config and its dense twin, or the arms of a study file."""
    further = [
        ArmDefinition(f"moe_{n}", {"model.arch.moe.num_experts": n}) for n in dict.fromkeys(settings.experts)
    ]
    resolver = StudyResolver(with_families(request, further))
    # Further families, widths, tokens and budgets share the folder, and so the runs that are there.
    study, folder = open_study(resolver, "forecast", [arm.name for arm in further])
    require(
        study.unit == NATS_PER_TOKEN,
        "a forecast's laws are in nats per token, and these arms differ in tokenizer. "
        "Give them one, or set them against each other at one size with compare",
    )
    if request.protocol.seeds is None:  # a law averages over its runs, so one seed is enough
        study = replace(study, protocol=replace(study.protocol, seeds=study.seeds[:1]))
    return Ladder(study, folder.path), resolver


def with_families(request: StudyRequest, further: Sequence[ArmDefinition]) -> StudyRequest:
    """The study whose arms are the ladder's families."""
    for key in ("budgets", "equal_time"):
        if getattr(request.protocol, key) != getattr(StudyProtocol(), key):
            warn(f"{key} has no effect on a forecast")
    arms = request.definition.arms
    if request.definition is AUTOMATIC:
        require(
            request.setup.config.arch.moe,
            "this config is dense, so it has no MoE family. Set --model.arch.moe.num_experts=8",
        )
        arms = [arm for arm in arms if arm.twin != "total"]
    taken = {arm.name for arm in arms}
    for arm in further:
        require(
            arm.name not in taken, f"--experts would add {arm.name}, which is an arm already. Leave it out"
        )
    return replace(
        request,
        definition=replace(request.definition, arms=[*arms, *further]),
        protocol=replace(request.protocol, budgets=[], equal_time=False),
    )


class ForecastJob:
    """A ladder that has been checked, and a question to it. Within `claimed`, call `cost` and `finish`."""

    def __init__(
        self,
        request: StudyRequest,
        settings: LadderSettings,
        question: Question,
        scratch: Path,
        dry_run: bool,
    ) -> None:
        require(question.budget or not settings.reach, "--reach divides the budget. Give a --budget")
        self.request = request
        self.settings = settings
        self.question = question
        self.ladder, resolver = open_ladder(request, settings)
        self.grid = None
        if settings.is_by_hand:
            self.grid = Grid.checked(self.ladder, settings.widths, settings.token_counts())
            self.ladder.add(self.grid.rungs(self.ladder))
        self.folder = self._folder_of_question()
        root = self.ladder.root
        self.launcher = make_launcher(resolver, request.protocol.parallel, root, scratch)
        self.prices = StepPrices(
            self.ladder,
            file=(scratch if dry_run else self.folder) / PRICES_FILE,
            launcher=make_launcher(resolver, 1, root, scratch),  # a plan will have the device to itself
            timing=request.timing,
            devices=resolver.trainers[0].world_size,
            assumed_flops_per_second=question.flops_per_second,
        )
        self.may_time = request.slurm is None or not dry_run  # a dry run sends no jobs to a cluster
        self.stages = Stages(self.ladder, self.prices)
        self.outline: Outline | None = None
        if not question.rests_on_measured_time:
            self._lay_out()  # now, so that what cannot work is refused before the folder is made

    def _folder_of_question(self) -> Path:
        """Each question has a folder of its own, so that no answer is overwritten by another."""
        name = "laws"
        if budget := self.question.budget:
            name = f"{budget.amount:g}-{budget.unit}".replace("+", "")
        layout = vars(self.grid) if self.grid else {"reach": self.settings.reach}
        suffix = name_suffix([self.question, layout, self.ladder.study.seeds, list(self.ladder.arms)])
        return self.ladder.root / f"{name}-{suffix}"

    def _lay_out(self) -> None:
        if self.grid:
            refuse_out_of_reach(self.prices, self.ladder.rungs, self.question.budget)
        else:
            self.outline = self.stages.outline(self.question.budget, self.settings.reach)

    def claimed(self) -> AbstractContextManager[object]:
        """Lock the ladder's folder."""
        return StudyFolder(self.ladder.root).claimed(self.ladder.study)

    def cost(self) -> LadderCost:
        """Time the ladder's steps, and lay it out at their prices."""
        if self.question.rests_on_measured_time and not self.grid:
            require(
                self.may_time,
                "the ladder for a budget in time follows from timed steps, and a dry run sends no jobs to a "
                "cluster. Give --budget in FLOPs, or add --flops_per_second",
            )
            self.stages.time_the_device()
            self._lay_out()
        if self.may_time:
            self.prices.time_ends(self.outline.rungs if self.outline else self.ladder.rungs)
        self._lay_out()
        rungs = self.outline.rungs if self.outline else self.ladder.rungs
        return ladder_cost(self.prices, rungs, self.question.budget, self.outline)

    def finish(self, verify: bool) -> FinishedForecast:
        """Train the ladder and write the forecast. With `verify`, train its plans too."""
        # Once a plan has begun to train, nothing may change its forecast: not even a later release.
        is_final = (self.folder / VERIFY_FOLDER).exists()
        results = read_forecast(self.folder / DATA) if is_final else self._forecast()
        by_family = plan_runs(self.ladder, results, self.folder) if verify or is_final else {}
        runs = [run for seeds in by_family.values() for run in seeds]
        write_report(results, self.folder)
        if verify:
            print(f"the forecast is written down in {self.folder}", file=sys.stderr)
            rungs = [run for run in self.ladder.known() if run.has_finished]
            self._train(lambda: [*rungs, *runs])  # with the rungs, so that their losses compare
        if runs and all(run.has_ended for run in runs):
            add_measurements(results, by_family, ran_alone=self.request.protocol.parallel == 1)
            write_data(results, self.folder)
            write_report(results, self.folder)
        return FinishedForecast(self.folder, results)

    def _forecast(self) -> ForecastResults:
        held_out = None
        if self.outline:
            climb = Climb(self.stages, self.outline, self.question, self.folder, self._train_ladder)
            climb.run()
            held_out = climb.held_out
        else:
            self._train_ladder()
        forecast = priced_forecast(self.ladder, self.prices, self.question, held_out)
        results = gather_ladder(forecast, self.prices, self.outline, self.request.command)
        write_plans(self.ladder, results, self.folder)
        write_data(results, self.folder)
        return results

    def _train_ladder(self) -> None:
        self._train(self.ladder.known)
        if self.ladder.rungs:
            write_table(self.ladder)

    def _train(self, ready: Ready) -> None:
        def what_is_left(_: PlannedRun) -> str:
            return f"{len(unfinished(ready))} to go"

        with saying_how_to_continue("forecast"):
            train_runs(self.launcher, ready, self.ladder.study, self.ladder.root, what_is_left)


def gather_ladder(
    forecast: Forecast, prices: StepPrices, outline: Outline | None, command: str
) -> ForecastResults:
    """The forecast's results, with what only a ladder that was trained here can tell."""
    ladder = prices.ladder
    results = gather(Evidence(forecast, ladder=ladder), command)
    for arm in ladder.study.arms:
        family = results.families[arm.name]
        if best := ladder.best_trial(arm):
            family.tuned = best.settings
        if family.plan and family.plan.width and forecast.question.rests_on_measured_time:
            family.plan.filling_size = filling_size_of_plan(
                ladder, arm, family.plan.width, family.plan.tokens
            )
    withhold_verdicts_on_idle_card(results)
    results.ladder = ladder_cost(prices, ladder.rungs, forecast.question.budget, outline)
    results.data_sha256 = ladder.study.data_sha256
    results.machines = machines_of(ladder.known())
    return results


def withhold_verdicts_on_idle_card(results: ForecastResults) -> None:
    """Where launching kernels sets the time, a plan's tokens tell of its launches and not of its model."""
    idle = results.launch_bound
    if idle:
        results.winner = None
    for name, against in results.comparisons.items():
        if name in idle or results.baseline in idle:
            results.families[name].against_baseline = AgainstBaseline(against.backtest)
