"""The ladder that --widths and --tokens give: each family at each width, for each number of tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from moe_lightning.errors import UserError, require
from moe_lightning.forecast.ladder.runs import Ladder, Rung
from moe_lightning.forecast.ladder.scaling import arch_at, nearest
from moe_lightning.forecast.ladder.step_prices import StepPrices
from moe_lightning.forecast.laws.frontier import MAX_COMPUTE_RATIO
from moe_lightning.forecast.laws.law import FEWEST_LEVELS, count_levels
from moe_lightning.forecast.question import Budget
from moe_lightning.report.numbers import format_ratio

WIDTH_SHARES = (1 / 4, 3 / 8, 1 / 2, 3 / 4)  # of the config's width, if only --tokens is given
TOKEN_SHARES = (1 / 4, 1 / 2, 1)  # of the config's tokens, if only --widths is given
MOST_LEVELS = 20


@dataclass(frozen=True)
class Grid:
    """Both lists ascend."""

    widths: list[int]
    tokens: list[int]

    @classmethod
    def checked(cls, ladder: Ladder, widths: list[int] | None, tokens: list[int] | None) -> "Grid":
        baseline = ladder.study.baseline
        default_tokens = [max(1, round(share * baseline.tokens)) for share in TOKEN_SHARES]
        grid = cls(
            choose_levels("--widths", widths, widths_below(ladder.usable_widths, baseline.arch.d_model)),
            choose_levels("--tokens", tokens, default_tokens),
        )
        for arm in ladder.study.arms:
            for width in grid.widths:
                try:
                    arch_at(arm.arch, width)
                except UserError as error:
                    cause = str(error).partition(". ")[0]
                    cure = f"The nearest that works is {nearest(ladder.usable_widths, width)}"
                    raise UserError(f"--widths: at {width}, {cause}. {cure}") from None
            lengths = [ladder.arm_at(arm, grid.widths[0], count).tokens for count in grid.tokens]
            require(
                count_levels(lengths) >= FEWEST_LEVELS,
                f"in whole steps the runs have {lengths} tokens, too few that differ. Raise --tokens",
            )
        return grid

    def rungs(self, ladder: Ladder) -> list[Rung]:
        """The largest come first, so that runs that train side by side end at about the same time."""
        return [
            Rung(name, width, tokens)
            for tokens in reversed(self.tokens)
            for width in reversed(self.widths)
            for name in ladder.arms
        ]


def refuse_out_of_reach(prices: StepPrices, rungs: Sequence[Rung], budget: Budget | None) -> None:
    """Refuse a budget for which it is clear before training that no family can have a plan."""
    if budget is None:
        return
    largest = max(prices.cost(rung, budget.unit) or math.inf for rung in rungs)
    require(
        budget.amount <= MAX_COMPUTE_RATIO * largest,
        f"the budget is {format_ratio(budget.amount / largest)} times this ladder's largest run, and the "
        f"limit is {MAX_COMPUTE_RATIO}. Leave out --widths and --tokens, and the ladder climbs to the budget",
    )


def widths_below(usable: list[int], width: int) -> list[int]:
    """A ladder's widths for a config of this width. One too narrow to be cut so fine gets wider ones."""
    widths = sorted({nearest(usable, share * width) for share in WIDTH_SHARES})
    wider = [each for each in usable if each > widths[-1]]
    return (widths + wider)[: len(WIDTH_SHARES)]


def choose_levels(flag: str, given: list[int] | None, default: list[int]) -> list[int]:
    levels = sorted(set(default if given is None else given))
    require(
        FEWEST_LEVELS <= len(levels) <= MOST_LEVELS and levels[0] > 0,
        f"{flag} needs {FEWEST_LEVELS} to {MOST_LEVELS} different numbers above 0, such as {default}",
    )
    return levels
