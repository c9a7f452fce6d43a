"""The runs of a ladder. It is a study whose arms are the families, each trained at several sizes."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from moe_lightning.errors import require
from moe_lightning.forecast.ladder.scaling import BatchRule, arch_at, depth_at, scaled, usable_widths
from moe_lightning.forecast.laws.frontier import CandidateModel
from moe_lightning.forecast.laws.law import FinishedRun
from moe_lightning.launch.planned import PlannedRun, summaries_of
from moe_lightning.model.accounting import measure
from moe_lightning.runs.folder import RunFolder
from moe_lightning.study.design.arms import Arm, Study
from moe_lightning.study.running.runs import StudyRuns, distinct, seed_run

WIDEST_PLAN = 10  # times the widest rung. Any wider model is out of reach
FURTHER_SEEDS_FROM = 100  # above the ladder's own, so that ladders of two seeds share no run


class Rung(NamedTuple):
    """A size and length at which a family is trained, once for each of the ladder's seeds."""

    family: str
    width: int
    tokens: int
    repeat: int = 0  # above 0, it is one further seed for such a rung


class Ladder(StudyRuns):
    """A family is tuned as any arm is, at the config's own size, and the scaling rule carries that on."""

    def __init__(self, study: Study, root: Path) -> None:
        super().__init__(study, root)
        self.arms = {arm.name: arm for arm in study.arms}
        self.batch_rules = {arm.name: BatchRule(arm) for arm in study.arms}
        self.usable_widths = usable_widths([arm.arch for arm in (study.baseline, *study.arms)])
        self.rungs: list[Rung] = []  # those that have been chosen so far
        # Twins must stay twins, though only the MoE has layers that it cannot do without.
        self._fewest_layers = {
            arm.name: max(depth_at(other.arch, 1) for other in study.arms if same_depth(arm, other))
            for arm in study.arms
        }
        self._scaled: dict[tuple[str, bool, int, float], Arm] = {}
        self._models: dict[tuple[str, int, float | None], CandidateModel] = {}
        self._runs: dict[Rung, list[PlannedRun]] = {}
        self._experts_per_token: dict[str, float] = {}
        for arm in study.arms:
            require(
                arm.uses_our_optimizer and arm.config.lr_scheduler is None,
                "a ladder scales the rates and schedule of model.optim, so it cannot take another optimiser",
            )
            require(not arm.config.init_from, "a ladder trains many sizes, so it cannot start from init_from")

    def add(self, rungs: Iterable[Rung]) -> None:
        self.rungs = list(dict.fromkeys([*self.rungs, *rungs]))

    def rungs_of(self, arm: Arm) -> list[Rung]:
        return [rung for rung in self.rungs if rung.family == arm.name]

    def known(self) -> list[PlannedRun]:
        runs = [run for arm in self.study.arms for run in self.tuning_runs(arm)]
        for rung in self.rungs:
            if self.tuned(self.arms[rung.family]):
                runs += self.runs_at(rung)
        return distinct(runs)

    def arm_at(self, arm: Arm, width: int, tokens: float) -> Arm:
        """The family at that size, with its tuned settings once they are known."""
        tuned = self.tuned(arm)
        key = (arm.name, tuned is not None, width, tokens)
        if key not in self._scaled:
            self._scaled[key] = scaled(tuned or arm, width, tokens, self._fewest_layers[arm.name])
        return self._scaled[key]

    def model_at(self, arm: Arm, width: int) -> CandidateModel:
        """Its size, with as many experts for a token as `measure_routing` last found."""
        experts_per_token = self._experts_per_token.get(arm.name)
        key = (arm.name, width, experts_per_token)
        if key not in self._models:
            arch = arch_at((self.tuned(arm) or arm).arch, width, self._fewest_layers[arm.name])
            size = measure(arch, experts_per_token)
            self._models[key] = CandidateModel(
                size.active_parameters, size.total_parameters, size.flops_per_token, width
            )
        return self._models[key]

    def measure_routing(self) -> None:
        """Some routers choose how many experts a token visits. The largest runs so far say how many."""
        for arm in self.study.arms:
            summaries = summaries_of(self.runs_of(arm))
            if arm.arch.moe is None or not summaries:
                continue
            most = max(map(flops_of, summaries))
            planned = fmean(moe.expected_experts for moe in arm.arch.moe_settings)
            largest = [each for each in summaries if flops_of(each) >= most / 2]
            counts = [each.get("experts_per_token") or planned for each in largest]
            if abs(fmean(counts) - planned) < 1e-3:
                self._experts_per_token.pop(arm.name, None)
            else:
                self._experts_per_token[arm.name] = round(fmean(counts), 3)

    def runs_at(self, rung: Rung) -> list[PlannedRun]:
        arm = self.arms[rung.family]
        if rung in self._runs:
            return self._runs[rung]
        seeds = (
            [max(self.study.seeds) + FURTHER_SEEDS_FROM + rung.repeat] if rung.repeat else self.study.seeds
        )
        sized = self.arm_at(arm, rung.width, rung.tokens)
        folder = self.root / "ladder" / arm.folder_name / f"width-{rung.width}" / f"tokens-{rung.tokens}"
        if holds_another_recipe(folder, sized):
            folder = folder.with_name(f"{folder.name}-batch-{sized.batch_size}-layers-{sized.arch.n_layers}")
        runs = [unwatched(seed_run(sized, seed, folder)) for seed in seeds]
        if self.tuned(arm):
            self._runs[rung] = runs
        return runs

    def passes(self, rung: Rung) -> float:
        """How often it goes over the data. 0 for a stream."""
        corpus_tokens = self.arms[rung.family].text.corpus_tokens
        return rung.tokens / corpus_tokens if corpus_tokens else 0

    def runs_of(self, arm: Arm) -> list[PlannedRun]:
        return [run for rung in self.rungs_of(arm) for run in self.runs_at(rung)]

    def finished_at(self, rung: Rung) -> list[FinishedRun]:
        return [
            FinishedRun(each["active_parameters"], each["tokens"], each["val_loss"], flops_of(each))
            for each in summaries_of(self.runs_at(rung))
        ]

    def finished(self, arm: Arm) -> list[FinishedRun]:
        return [run for rung in self.rungs_of(arm) for run in self.finished_at(rung)]

    def candidates(self, arm: Arm) -> list[CandidateModel]:
        """The models that a plan may choose."""
        trained = {rung.width for rung in self.rungs_of(arm)}
        widths = {width for width in self.usable_widths if width <= WIDEST_PLAN * max(trained)}
        return [self.model_at(arm, width) for width in sorted(widths | trained)]


def same_depth(arm: Arm, other: Arm) -> bool:
    return arm.arch.n_layers == other.arch.n_layers


def flops_of(summary: dict[str, float]) -> float:
    return summary["flops_per_token"] * summary["tokens"]


def unwatched(run: PlannedRun) -> PlannedRun:
    """Only a rung's last loss is needed, so no time is spent on watching it train."""
    config = run.config.with_trainer(val_check_interval=1.0)
    monitor = replace(config.monitor, sample_tokens=0, pictures=False, probe_tokens=0)
    return replace(run, config=replace(config, monitor=monitor))


def holds_another_recipe(folder: Path, sized: Arm) -> bool:
    """Whether its runs were made by another scaling rule, so that they would not be on this one's law."""
    for run in map(RunFolder, folder.glob("seed-*")):
        if run.stored_record() is None:
            continue
        stored = run.read_record().config
        if (stored.trainer.max_steps, stored.arch.n_layers) != (sized.steps, sized.arch.n_layers):
            return True
    return False
