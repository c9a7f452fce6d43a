"""The settings that a study tunes, and the trials that every arm gets."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from scipy.stats import qmc

from moe_lightning.errors import UserError, require

MAX_TRIALS = 1024
RANGE_KEYS = {"min", "max", "log"}
EDGE_SHARE = 0.1  # a best value in this outer share of its range counts as being at the edge
OWN_VALUES_TRIAL = "config"


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True)
class Range:
    min: int | float
    max: int | float
    log: bool = False

    def value_at(self, share: float) -> float:
        """A whole number if both ends are written as such. Any other is rounded, to be easy to quote."""
        if isinstance(self.min, int) and isinstance(self.max, int):
            return min(math.floor(self._between(self.max + 1, share)), self.max)
        value = self._between(self.max, share)
        magnitude = self.max - self.min
        if self.log:
            magnitude = min(magnitude, value)
        rounded = round(value, 2 - math.floor(math.log10(magnitude)))
        return min(max(rounded, self.min), self.max)

    def _between(self, end: float, share: float) -> float:
        if self.log:
            return self.min * (end / self.min) ** share
        return self.min + share * (end - self.min)

    def share_of(self, value: float) -> float:
        """How far `value` is along the range, from 0 to 1. An arm's own value may lie outside."""
        if not self.log:
            return (value - self.min) / (self.max - self.min)
        if value <= 0:
            return -math.inf
        return math.log(value / self.min) / math.log(self.max / self.min)


Space = Range | list[Any]


@dataclass(frozen=True)
class Search:
    settings: dict[str, Space]  # by dotted name
    trials: dict[str, dict[str, Any]]  # the values that were drawn, by the trial's name

    def asks_the_same_as(self, other: "Search") -> bool:
        """Whether a user who wrote one could have got the other, since SciPy's points may change."""
        return self.settings == other.settings and list(self.trials) == list(other.trials)


def parse_search(given: Any) -> Search:
    require(isinstance(given, dict), "search must hold `trials: N`, and settings with a range or a list each")
    rest = dict(given)
    count = rest.pop("trials", None)
    try_config = rest.pop("try_config", False)
    require(isinstance(try_config, bool), "search.try_config must be true or false")
    spaces = dict(sorted(dict(parse_spaces(rest)).items()))
    require(
        spaces, "search names no setting. Add one, such as model.optim.lr: {min: 0.001, max: 0.1, log: true}"
    )
    combinations = math.prod(len(space) if isinstance(space, list) else math.inf for space in spaces.values())
    if count is None:
        count = combinations
    require(
        type(count) is int and 1 <= count <= MAX_TRIALS,
        f"search.trials must be a number from 1 to {MAX_TRIALS:,}: the trials that each arm gets",
    )
    require(
        count <= combinations,
        f"search.trials is {count}, but the lists have {combinations} combinations. Lower it",
    )

    trials: dict[str, dict[str, Any]] = {}
    if try_config:
        trials[OWN_VALUES_TRIAL] = {}
    for number, values in enumerate(draw_values(list(spaces.values()), int(count)), 1):
        trials[f"trial-{number}"] = dict(zip(spaces, values, strict=True))
    return Search(spaces, trials)


def parse_spaces(given: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Space]]:
    for name, value in given.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and value and RANGE_KEYS.isdisjoint(value):
            yield from parse_spaces(value, f"{key}.")
        elif isinstance(value, list):
            distinct = set(map(repr, value))
            require(len(distinct) == len(value) > 1, f"search: {key} must list two or more values, each once")
            yield key, value
        elif isinstance(value, dict) and {"min", "max"} <= value.keys() <= RANGE_KEYS:
            yield key, parse_range(key, value)
        else:
            raise UserError(f"search: {key} needs a list, or a range as {{min: A, max: B, log: true}}")


def parse_range(key: str, given: Mapping[str, Any]) -> Range:
    space = Range(**given)
    is_ordered = is_number(space.min) and is_number(space.max) and space.min < space.max
    require(is_ordered, f"search: the min of {key} must be a number below its max")
    require(isinstance(space.log, bool), f"search: the log of {key} must be true or false")
    require(space.min > 0 or not space.log, f"search: with log, the min of {key} must be above 0")
    return space


def draw_values(spaces: Sequence[Space], count: int) -> list[Sequence[Any]]:
    """Every combination of the lists if there are that many trials, and otherwise scrambled Sobol points."""
    lists = [space for space in spaces if isinstance(space, list)]
    if len(lists) == len(spaces) and math.prod(map(len, lists)) == count:
        return list(itertools.product(*lists))
    # SciPy warns of a number of points that is no power of 2, so draw the next power and keep the first.
    points = qmc.Sobol(len(spaces), seed=0).random_base2(math.ceil(math.log2(count)))
    return [list(map(value_at, spaces, shares)) for shares in points[:count].tolist()]


def value_at(space: Space, share: float) -> Any:
    if isinstance(space, Range):
        return space.value_at(share)
    return space[int(share * len(space))]


def edge_of(best: Any, space: Space | None, tried: Sequence[Any]) -> Literal["lowest", "highest"] | None:
    """The end that `best` is at, if nothing beyond it was tried or it is in the outer part of its range."""
    if not all(map(is_number, tried)) or len(set(tried)) < 2:
        return None
    share = space.share_of(best) if isinstance(space, Range) else 0.5
    if best == min(tried) or share < EDGE_SHARE:
        return None if best == 0 else "lowest"  # few settings can go below zero
    if best == max(tried) or share > 1 - EDGE_SHARE:
        return "highest"
    return None
