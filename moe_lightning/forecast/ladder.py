"""A study whose arms are families: each is trained at several widths, for several numbers of tokens."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from moe_lightning.data.cache import fingerprint
from moe_lightning.errors import UserError, require
from moe_lightning.forecast.law import FEWEST_LEVELS, Point, levels
from moe_lightning.forecast.plans import REACH, Family, Question, Size
from moe_lightning.forecast.scaling import arch_at, scaled, usable_widths
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.study.arms import Arm, Study
from moe_lightning.study.schedule import Schedule

WIDTH_SHARES = 1 / 4, 3 / 8, 1 / 2, 3 / 4  # of the config's
TOKEN_SHARES = 1 / 4, 1 / 2, 1
MOST_LEVELS = 20


def nearest(widths: Sequence[int], wanted: float) -> int:
    return min(widths, key=lambda width: abs(math.log(width / wanted)))


@dataclass(frozen=True)
class Rungs:
    widths: list[int]
    tokens: list[int]

    @classmethod
    def around(cls, usable: Sequence[int], width: float, tokens: float) -> "Rungs":
        """The ladder for a config of this width and length."""
        widths = {nearest(usable, share * width) for share in WIDTH_SHARES}
        spare = [each for each in usable if each > max(widths)]  # for a config too narrow to be cut so fine
        return cls(
            [*sorted(widths), *spare][: len(WIDTH_SHARES)],
            [max(1, round(share * tokens)) for share in TOKEN_SHARES],
        )

    def flags(self) -> str:
        return f"'--widths={self.widths}' '--tokens={self.tokens}'".replace(", ", ",")


class Ladder(Schedule):
    """A family is tuned as any arm is, at the config's own size, and the scaling rule carries that on."""

    def __init__(self, study: Study, root: Path, widths: list[int] | None, tokens: list[int] | None) -> None:
        super().__init__(study, root)
        baseline = study.baseline
        self.usable = usable_widths([arm.arch for arm in (baseline, *study.arms)])
        own = Rungs.around(self.usable, baseline.arch.d_model, baseline.tokens)
        self.rungs = Rungs(
            sorted(set(own.widths if widths is None else widths)),
            sorted(set(own.tokens if tokens is None else tokens)),
        )
        self._scaled: dict[tuple[int, int, float], Arm] = {}
        for name, values in vars(self.rungs).items():
            require(
                FEWEST_LEVELS <= len(values) <= MOST_LEVELS and values[0] > 0,
                f"--{name} needs {FEWEST_LEVELS} to {MOST_LEVELS} different numbers above 0, "
                f"such as {getattr(own, name)}",
            )
        for arm in study.arms:
            self._check(arm)

    def _check(self, arm: Arm) -> None:
        require(
            not (arm.values["optimizer"] or arm.values["lr_scheduler"]) and "optim" in arm.values["model"],
            "a ladder scales the rates and schedule of model.optim, so it cannot take another optimiser's",
        )
        require(not arm.values["init_from"], "a ladder trains many sizes, so it cannot start from init_from")
        for width in self.rungs.widths:
            try:
                arch_at(arm.arch, width)
            except UserError as error:
                cause, cure = str(error).partition(". ")[0], nearest(self.usable, width)
                raise UserError(f"--widths: at {width}, {cause}. The nearest that works is {cure}") from None
        lengths = [self.at(arm, self.rungs.widths[0], tokens).tokens for tokens in self.rungs.tokens]
        require(
            levels(lengths) >= FEWEST_LEVELS,
            f"in whole steps the ladder's runs have {lengths} tokens, too few that differ. Raise --tokens",
        )

    def folder_for(self, question: Question) -> Path:
        """One for each answer, so that none is ever overwritten by another."""
        budget, names = question.budget, [arm.name for arm in self.study.arms]
        name = f"{budget.amount:g}-{budget.unit}".replace("+", "") if budget else "laws"
        return self.root / f"{name}-{fingerprint([question, vars(self.rungs), self.study.seeds, names])[:8]}"

    def at(self, arm: Arm, width: int, tokens: float) -> Arm:
        """The family at that size: with its tuned settings, once they are known."""
        source = self.tuned(arm) or arm
        if (key := (id(source), width, tokens)) not in self._scaled:
            self._scaled[key] = scaled(source, width, tokens)
        return self._scaled[key]

    def run(self, arm: Arm, width: int, tokens: int, seed: int, folder: Path) -> PlannedRun:
        place = folder / arm.definition.folder_name / f"width-{width}" / f"tokens-{tokens}"
        return self._run(self.at(arm, width, tokens), seed, place, "reported")

    def rung(self, arm: Arm, width: int, tokens: int, seed: int) -> PlannedRun:
        """Only its last loss is needed, so nothing is spent on watching it."""
        run = self.run(arm, width, tokens, seed, self.root / "ladder")
        settings = copy.deepcopy(run.settings)
        settings["trainer"]["val_check_interval"] = 1.0
        settings["monitor"] |= {"sample_tokens": 0, "pictures": False, "probe_tokens": 0}
        return replace(run, settings=settings)

    def rungs_of(self, arm: Arm) -> list[PlannedRun]:
        """The largest first, so that runs side by side end together."""
        return [
            self.rung(arm, width, tokens, seed)
            for seed in self.study.seeds
            for tokens in reversed(self.rungs.tokens)
            for width in reversed(self.rungs.widths)
        ]

    def _runs(self) -> Iterator[PlannedRun]:
        for arm in self.study.arms:
            for trial in arm.trials:
                yield from self.tuning(arm, trial)
        for runs in zip(*(self.rungs_of(arm) for arm in self.study.arms if self.tuned(arm)), strict=True):
            yield from runs

    def size(self, arm: Arm, width: int) -> Size:
        size = self.at(arm, width, self.rungs.tokens[-1]).size
        return Size(size["active_parameters"], size["total_parameters"], size["flops_per_token"], None, width)

    def family(self, arm: Arm) -> Family:
        """Its finished runs, and the widths that a plan may have: none so wide as to be out of reach."""
        points = [
            Point(
                each["active_parameters"],
                each["tokens"],
                each["val_loss"],
                each["flops_per_token"] * each["tokens"],
            )
            for run in self.rungs_of(arm)
            if (each := run.summary)
        ]
        widths = {width for width in self.usable if width <= self.rungs.widths[-1] * REACH**0.5}
        sizes = [self.size(arm, width) for width in sorted(widths | set(self.rungs.widths))]
        return Family(arm.name, points, sizes, self.study.corpus_tokens)

    def grown(self, factor: float) -> Rungs:
        """A ladder whose largest run has about that many times the FLOPs, half of the growth in its size."""
        arm, width = self.study.baseline, self.rungs.widths[-1]
        widths = Rungs.around(self.usable, width * factor**0.25 / WIDTH_SHARES[-1], 1).widths
        growth = self.size(arm, widths[-1]).flops_per_token / self.size(arm, width).flops_per_token
        longest = float(f"{self.rungs.tokens[-1] * factor / growth:.2g}")
        return Rungs(widths, [round(share * longest) for share in TOKEN_SHARES])
