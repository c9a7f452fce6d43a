"""The runs of a ladder. It is a study whose arms are the families, each trained at every rung."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from moe_lightning.errors import UserError, require
from moe_lightning.forecast.ladder.scaling import arch_at, scaled, usable_widths
from moe_lightning.forecast.laws.families import FamilyRuns
from moe_lightning.forecast.laws.frontier import MAX_COMPUTE_RATIO, CandidateModel
from moe_lightning.forecast.laws.law import FEWEST_LEVELS, FinishedRun, count_levels
from moe_lightning.forecast.question import Question
from moe_lightning.launch.planned import PlannedRun, summaries_of
from moe_lightning.study.design.arms import Arm, ArmSize, Study
from moe_lightning.study.running.manifest import name_suffix
from moe_lightning.study.running.runs import StudyRuns, seed_run

WIDTH_SHARES = (1 / 4, 3 / 8, 1 / 2, 3 / 4)  # of the config's width
TOKEN_SHARES = (1 / 4, 1 / 2, 1)
MOST_LEVELS = 20


def nearest(widths: Sequence[int], wanted: float) -> int:
    return min(widths, key=lambda width: abs(math.log(width / wanted)))


@dataclass(frozen=True)
class Rungs:
    """Each width is trained for each number of tokens. Both lists ascend."""

    widths: list[int]
    tokens: list[int]

    def flags(self) -> str:
        return f"'--widths={self.widths}' '--tokens={self.tokens}'".replace(", ", ",")


def widths_below(usable: Sequence[int], width: float) -> list[int]:
    """A ladder's widths for a config of this width. One too narrow to be cut so fine gets wider ones."""
    widths = sorted({nearest(usable, share * width) for share in WIDTH_SHARES})
    wider = [each for each in usable if each > widths[-1]]
    return (widths + wider)[: len(WIDTH_SHARES)]


def tokens_up_to(longest: float) -> list[int]:
    return [max(1, round(share * longest)) for share in TOKEN_SHARES]


def choose_levels(flag: str, given: list[int] | None, default: list[int]) -> list[int]:
    levels = sorted(set(default if given is None else given))
    require(
        FEWEST_LEVELS <= len(levels) <= MOST_LEVELS and levels[0] > 0,
        f"{flag} needs {FEWEST_LEVELS} to {MOST_LEVELS} different numbers above 0, such as {default}",
    )
    return levels


class Ladder(StudyRuns):
    """A family is tuned as any arm is, at the config's own size, and the scaling rule carries that on."""

    def __init__(self, study: Study, root: Path, widths: list[int] | None, tokens: list[int] | None) -> None:
        super().__init__(study, root)
        baseline = study.baseline
        self.usable_widths = usable_widths([arm.arch for arm in (baseline, *study.arms)])
        self.rungs = Rungs(
            choose_levels("--widths", widths, widths_below(self.usable_widths, baseline.arch.d_model)),
            choose_levels("--tokens", tokens, tokens_up_to(baseline.tokens)),
        )
        self._scaled: dict[tuple[str, bool, int, float], Arm] = {}
        for arm in study.arms:
            self._check(arm)

    def _check(self, arm: Arm) -> None:
        require(
            arm.uses_our_optimizer and arm.config.lr_scheduler is None,
            "a ladder scales the rates and schedule of model.optim, so it cannot take another optimiser's",
        )
        require(not arm.config.init_from, "a ladder trains many sizes, so it cannot start from init_from")
        for width in self.rungs.widths:
            try:
                arch_at(arm.arch, width)
            except UserError as error:
                cause = str(error).partition(". ")[0]
                cure = f"The nearest that works is {nearest(self.usable_widths, width)}"
                raise UserError(f"--widths: at {width}, {cause}. {cure}") from None
        lengths = [self.arm_at(arm, self.rungs.widths[0], tokens).tokens for tokens in self.rungs.tokens]
        require(
            count_levels(lengths) >= FEWEST_LEVELS,
            f"in whole steps the ladder's runs have {lengths} tokens, too few that differ. Raise --tokens",
        )

    def known(self) -> list[PlannedRun]:
        runs = [run for arm in self.study.arms for run in self.tuning_runs(arm)]
        by_family = [self.rungs_of(arm) for arm in self.study.arms if self.tuned(arm)]
        for same_rung in zip(*by_family, strict=True):
            runs += same_rung
        return runs

    def folder_for(self, question: Question) -> Path:
        """Each question has a folder of its own, so that no answer is overwritten by another."""
        name = "laws"
        if question.budget:
            name = f"{question.budget.amount:g}-{question.budget.unit}".replace("+", "")
        families = [arm.name for arm in self.study.arms]
        return self.root / f"{name}-{name_suffix([question, vars(self.rungs), self.study.seeds, families])}"

    def arm_at(self, arm: Arm, width: int, tokens: float) -> Arm:
        """The family at that size, with its tuned settings once they are known."""
        tuned = self.tuned(arm)
        key = (arm.name, tuned is not None, width, tokens)
        if key not in self._scaled:
            self._scaled[key] = scaled(tuned or arm, width, tokens)
        return self._scaled[key]

    def size_at(self, arm: Arm, width: int) -> ArmSize:
        return self.arm_at(arm, width, self.rungs.tokens[-1]).size

    def run_at(self, arm: Arm, width: int, tokens: int, seed: int, parent: Path) -> PlannedRun:
        folder = parent / arm.folder_name / f"width-{width}" / f"tokens-{tokens}"
        return seed_run(self.arm_at(arm, width, tokens), seed, folder)

    def rung(self, arm: Arm, width: int, tokens: int, seed: int) -> PlannedRun:
        """Only a rung's last loss is needed, so no time is spent on watching it train."""
        run = self.run_at(arm, width, tokens, seed, self.root / "ladder")
        config = run.config.with_trainer(val_check_interval=1.0)
        monitor = replace(config.monitor, sample_tokens=0, pictures=False, probe_tokens=0)
        return replace(run, config=replace(config, monitor=monitor))

    def rungs_of(self, arm: Arm) -> list[PlannedRun]:
        """The largest come first, so that runs that train side by side end at about the same time."""
        return [
            self.rung(arm, width, tokens, seed)
            for seed in self.study.seeds
            for tokens in reversed(self.rungs.tokens)
            for width in reversed(self.rungs.widths)
        ]

    def family(self, arm: Arm) -> FamilyRuns:
        """Its finished runs, and the widths that a plan may have: none so wide as to be out of reach."""
        runs = []
        for summary in summaries_of(self.rungs_of(arm)):
            flops = summary["flops_per_token"] * summary["tokens"]
            runs.append(
                FinishedRun(summary["active_parameters"], summary["tokens"], summary["val_loss"], flops)
            )
        widest = self.rungs.widths[-1] * math.sqrt(MAX_COMPUTE_RATIO)
        widths = {width for width in self.usable_widths if width <= widest} | set(self.rungs.widths)
        candidates = [
            CandidateModel(**vars(self.size_at(arm, width)), width=width) for width in sorted(widths)
        ]
        return FamilyRuns(arm.name, runs, candidates, arm.text.corpus_tokens)

    def grown(self, factor: float) -> Rungs:
        """A ladder whose largest run has about that many times the FLOPs, half of the growth in its size."""
        baseline = self.study.baseline
        widest = self.rungs.widths[-1]
        # FLOPs follow the square of the width, so the width gets the fourth root.
        widths = widths_below(self.usable_widths, widest * factor**0.25 / WIDTH_SHARES[-1])
        growth = (
            self.size_at(baseline, widths[-1]).flops_per_token
            / self.size_at(baseline, widest).flops_per_token
        )
        longest = self.rungs.tokens[-1] * factor / growth
        return Rungs(widths, tokens_up_to(float(f"{longest:.2g}")))
