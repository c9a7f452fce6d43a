"""The seeds, rates and budgets that all arms of a study share."""

import dataclasses
import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, field

from moe_lightning.errors import require

DEFAULT_SEED_COUNT = 3
FIRST_TUNING_SEED = 1000
SEED_LIMIT = 2**32


@dataclass(frozen=True)
class StudyProtocol:
    """The seeds, rates and budgets that all arms share.

    Args:
        seeds: The seeds that are reported. If null, they are seed_everything and the two after it.
        learning_rates: Each arm tries these rates and keeps its best. They set muon_lr for an arm that uses
            Muon, and lr for any other.
        tuning_seeds: The seeds on which rates or trials are judged. If null, one seed that is not reported.
        budgets: Also train the baseline for these multiples of its steps, to find how much training it needs
            to reach each arm's loss.
        equal_time: Also train the baseline for as long as each arm takes. If false, arms are compared at
            equal tokens only.
        parallel: How many runs train at once on each GPU, or on the CPU with one thread each.
    """

    seeds: list[int] | None = None
    learning_rates: list[float] = field(default_factory=list)
    tuning_seeds: list[int] | None = None
    budgets: list[float] = field(default_factory=list)
    equal_time: bool = True
    parallel: int = 1

    def __post_init__(self) -> None:
        check_seeds("seeds", self.seeds)
        check_positive("learning_rates", self.learning_rates)
        check_seeds("tuning_seeds", self.tuning_seeds)
        check_positive("budgets", self.budgets)
        require(self.parallel >= 1, f"parallel must be at least 1, not {self.parallel}")

    def with_seeds(self, first: int, offsets: Collection[int], searches: bool = False) -> "StudyProtocol":
        """Fill in the default seeds. `offsets` are the numbers that the arms add to their seeds."""
        seeds = self.seeds or list(range(first, first + DEFAULT_SEED_COUNT))
        reported = {seed + offset for seed in seeds for offset in offsets}
        require(max(reported) < SEED_LIMIT, "a seed, with its arm's seed_offset, must be below 2**32")
        require(
            not (searches and self.learning_rates),
            "learning_rates and search would both tune the arms. List the rates under search",
        )
        tuning_seeds = None
        if self.learning_rates or searches:
            unused = next(seed for seed in itertools.count(FIRST_TUNING_SEED) if seed not in reported)
            tuning_seeds = self.tuning_seeds or [unused]
            require(
                reported.isdisjoint(tuning_seeds),
                "tuning_seeds and seeds overlap, so the best trial would be judged on the runs that chose "
                "it. Use other tuning_seeds",
            )
        return dataclasses.replace(
            self, seeds=seeds, tuning_seeds=tuning_seeds, learning_rates=sorted(self.learning_rates)
        )


PROTOCOL_KEYS = tuple(each.name for each in dataclasses.fields(StudyProtocol))


def check_distinct(name: str, values: Collection[float]) -> None:
    require(len(set(values)) == len(values), f"{name} has a value twice. Name each once")


def check_seeds(name: str, seeds: list[int] | None) -> None:
    if seeds is None:
        return
    check_distinct(name, seeds)
    require(seeds, f"{name} is empty. Name some, such as --{name}=[0,1,2]")
    require(all(0 <= seed < SEED_LIMIT for seed in seeds), f"{name} must be from 0 to 2**32 - 1")


def check_positive(name: str, values: list[float]) -> None:
    check_distinct(name, values)
    require(all(0 < value < math.inf for value in values), f"{name} must all be above 0")
