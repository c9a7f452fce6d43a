"""A forecast from a ladder of small runs that are trained here."""

import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from moe_lightning.errors import UserError, require, warn
from moe_lightning.forecast.caveats import Evidence
from moe_lightning.forecast.counts import parse_count
from moe_lightning.forecast.gathering import gather
from moe_lightning.forecast.ladder.costs import ladder_cost, ladder_needed, out_of_reach
from moe_lightning.forecast.ladder.filling import filling_size_of_plan
from moe_lightning.forecast.ladder.runs import Ladder
from moe_lightning.forecast.ladder.token_prices import TokenPrices
from moe_lightning.forecast.ladder.verification import VERIFY_FOLDER, add_measurements, write_plans
from moe_lightning.forecast.laws.families import Forecast
from moe_lightning.forecast.question import Question
from moe_lightning.forecast.reporting.files import DATA, FinishedForecast, write_data, write_report
from moe_lightning.forecast.reporting.sections import no_plan_sentence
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
from moe_lightning.study.running.runs import PRICES_FILE
from moe_lightning.study.running.training import saying_how_to_continue, train_runs


@dataclass(frozen=True)
class LadderSettings:
    """The ladder's runs.

    Args:
        widths: The widths to train. If null, four from 1/4 to 3/4 of model.arch.d_model.
        tokens: The numbers of tokens to train for. If null, 1/4, 1/2 and all of the config's.
        experts: Add a family for each of these numbers of experts.
    """

    widths: list[int] | None = None
    tokens: list[int | float | str] | None = None
    experts: list[int] = field(default_factory=list)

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
    return Ladder(study, folder.path, settings.widths, settings.token_counts()), resolver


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
        self.request = request
        self.question = question
        self.dry_run = dry_run
        self.ladder, resolver = open_ladder(request, settings)
        self.folder = self.ladder.folder_for(question)
        root = self.ladder.root
        self.launcher = make_launcher(resolver, request.protocol.parallel, root, scratch)
        self.prices = TokenPrices(
            self.ladder,
            file=(scratch if dry_run else self.folder) / PRICES_FILE,
            launcher=make_launcher(resolver, 1, root, scratch),  # a plan will have the device to itself
            timing=request.timing,
            devices=resolver.trainers[0].world_size,
            assumed_flops_per_second=question.flops_per_second,
        )

    def claimed(self) -> AbstractContextManager[object]:
        """Lock the ladder's folder. A budget that is out of reach is refused before the folder is made."""
        self._refuse_out_of_reach()
        return StudyFolder(self.ladder.root).claimed(self.ladder.study)

    def cost(self) -> LadderCost:
        """This times the ladder's steps, unless that would send jobs to a cluster for a dry run."""
        if self.request.slurm is None or not self.dry_run:
            self.prices.time_ladder()
        return ladder_cost(self.prices, self.question.budget)

    def finish(self, verify: bool) -> FinishedForecast:
        """Train the ladder and write the forecast. With `verify`, train its plans too."""
        self._refuse_out_of_reach()  # again, since a budget in time can be judged only with the prices
        self._train(self.ladder.known)
        write_table(self.ladder)
        forecast = self.prices.forecast(self.question)

        # Once a plan has begun to train, nothing may change its forecast: not even a later release.
        is_final = (self.folder / VERIFY_FOLDER).exists()
        if is_final:
            results = read_forecast(self.folder / DATA)
        else:
            results = gather_ladder(forecast, self.prices, self.request.command)
        plan_runs = write_plans(self.ladder, results, self.folder)
        if not is_final:
            write_data(results, self.folder)
        write_report(forecast, results, self.folder)

        runs = [run for seeds in plan_runs.values() for run in seeds]
        if verify:
            print(f"the forecast is written down in {self.folder}", file=sys.stderr)
            self._train(lambda: [*self.ladder.known(), *runs])  # with the rungs, so that their losses compare
        if runs and all(run.has_ended for run in runs):
            add_measurements(results, forecast, plan_runs, ran_alone=self.request.protocol.parallel == 1)
            write_data(results, self.folder)
            write_report(forecast, results, self.folder)
        return FinishedForecast(self.folder, results)

    def _refuse_out_of_reach(self) -> None:
        if needed := out_of_reach(self.prices, self.question.budget):
            raise UserError(no_plan_sentence("any family", needed))

    def _train(self, ready: Ready) -> None:
        def what_is_left(_: PlannedRun) -> str:
            return f"{len(unfinished(ready))} to go"

        with saying_how_to_continue("forecast"):
            train_runs(self.launcher, ready, self.ladder.study, self.ladder.root, what_is_left)


def gather_ladder(forecast: Forecast, prices: TokenPrices, command: str) -> ForecastResults:
    """The forecast's results, with what only a ladder that was trained here can tell."""
    ladder = prices.ladder
    results = gather(Evidence(forecast, ladder=ladder), command)
    for arm in ladder.study.arms:
        family = results.families[arm.name]
        if best := ladder.best_trial(arm):
            family.tuned = best.settings
        if family.ladder_needed:
            family.ladder_needed = ladder_needed(prices, family.ladder_needed.compute_ratio)
        if family.plan and family.plan.width and forecast.question.rests_on_measured_time:
            family.plan.filling_size = filling_size_of_plan(
                ladder, arm, family.plan.width, family.plan.tokens
            )
    withhold_verdicts_on_idle_card(results)
    results.ladder = ladder_cost(prices, forecast.question.budget)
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
