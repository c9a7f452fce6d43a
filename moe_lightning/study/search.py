"""The settings that a study tunes, and the trials that every arm gets."""

import inspect
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from moe_lightning.class_paths import find_class
from moe_lightning.errors import UserError, require
from moe_lightning.model.routers import BUILT_IN_ROUTERS, Router

MAX_TRIALS = 1024
RANGE_KEYS = {"min", "max", "log"}
ROUTER = "model.arch.moe.router"


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


@dataclass(frozen=True)
class Range:
    min: float
    max: float
    log: bool = False

    def at(self, share: float) -> float:
        """A whole number if both ends are written as such. Any other is rounded, to be easy to quote."""
        whole = isinstance(self.min, int) and isinstance(self.max, int)
        low, high = self.min, self.max + whole
        value = low * (high / low) ** share if self.log else low + share * (high - low)
        if whole:
            return min(math.floor(value), self.max)
        digits = 2 - math.floor(math.log10(min(value, high - low) if self.log else high - low))
        return min(max(round(value, digits), low), high)


Space = Range | list[Any]


@dataclass(frozen=True)
class Search:
    spaces: dict[str, Space]  # by dotted setting
    trials: int
    try_config: bool = False  # one more trial, of each arm's own values

    def points(self) -> dict[str, dict[str, Any]]:
        """By trial. Every combination of lists if there are trials enough, or else scrambled Sobol points."""
        own: dict[str, dict[str, Any]] = {"config": {}} if self.try_config else {}
        lists = [space for space in self.spaces.values() if isinstance(space, list)]
        if len(lists) == len(self.spaces) and math.prod(map(len, lists)) == self.trials:
            rows: list[Any] = list(itertools.product(*lists))
        else:
            from scipy.stats import qmc  # takes a second

            with warnings.catch_warnings(action="ignore"):  # it prefers a power of 2
                shares = qmc.Sobol(len(self.spaces), seed=0).random(self.trials).tolist()
            rows = [list(map(value_at, self.spaces.values(), row)) for row in shares]
        return own | {f"trial-{n}": dict(zip(self.spaces, row, strict=True)) for n, row in enumerate(rows, 1)}

    def describe(self) -> dict[str, Any]:
        spaces = {
            key: vars(space) if isinstance(space, Range) else space for key, space in self.spaces.items()
        }
        return {"settings": spaces, "trials": self.points()}


def value_at(space: Space, share: float) -> Any:
    return space.at(share) if isinstance(space, Range) else space[int(share * len(space))]


def parse_search(given: Any) -> Search:
    require(isinstance(given, dict), "search must hold `trials: N`, and settings with a range or a list each")
    rest = dict(given)
    trials, try_config = rest.pop("trials", None), rest.pop("try_config", False)
    require(isinstance(try_config, bool), "search.try_config must be true or false")
    spaces = dict(parse_spaces(rest))
    require(
        spaces, "search names no setting. Add one, such as model.optim.lr: {min: 0.001, max: 0.1, log: true}"
    )
    grid = math.prod(len(space) if isinstance(space, list) else math.inf for space in spaces.values())
    trials = grid if trials is None else trials
    require(
        type(trials) is int and 1 <= trials <= MAX_TRIALS,
        f"search.trials must be a number from 1 to {MAX_TRIALS:,}: the trials that each arm gets",
    )
    require(trials <= grid, f"search.trials is {trials}, but the lists have {grid} combinations. Lower it")
    return Search(dict(sorted(spaces.items())), int(trials), try_config)


def parse_spaces(given: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Space]]:
    for name, value in given.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and value and RANGE_KEYS.isdisjoint(value):
            yield from parse_spaces(value, f"{key}.")
        elif isinstance(value, list):
            distinct = len(set(map(repr, value))) == len(value) > 1
            require(distinct, f"search: {key} must list two or more values, each once")
            yield key, value
        elif isinstance(value, dict) and {"min", "max"} <= value.keys() <= RANGE_KEYS:
            space = Range(**value)
            ordered = is_number(space.min) and is_number(space.max) and space.min < space.max
            require(ordered, f"search: the min of {key} must be a number below its max")
            require(isinstance(space.log, bool), f"search: the log of {key} must be true or false")
            require(space.min > 0 or not space.log, f"search: with log, the min of {key} must be above 0")
            yield key, space
        else:
            raise UserError(f"search: {key} needs a list, or a range as {{min: A, max: B, log: true}}")


ABSENT = object()


def setting_of(config: Mapping[str, Any], key: str) -> Any:
    """Its value in a complete `fit` config, or ABSENT if that has no such setting, or no use for it."""
    moe, optim = config["model"]["arch"]["moe"], config["model"].get("optim", {})
    if key.startswith("model.optim.muon_") and optim.get("name") != "muon":
        return ABSENT
    if moe is None and key.startswith(("model.balancers.", "model.optim.router_lr")):
        return ABSENT
    value: Any = config
    for name in key.split("."):
        if not isinstance(value, Mapping):
            return ABSENT
        value = value[name] if name in value else (value.get("init_args") or {}).get(name, ABSENT)
    if value is ABSENT and moe and key.startswith(f"{ROUTER}.init_args."):  # a config omits their defaults
        router = find_class(moe["router"]["class_path"], Router, BUILT_IN_ROUTERS)
        parameter = inspect.signature(router).parameters.get(key.rpartition(".")[2])
        return ABSENT if parameter is None else parameter.default
    return value
