"""A scaling law, L = E + (A/N^α + B/D^β)^k, and the runs that it is fitted to.

With k = 1 it is the law of Hoffmann et al. 2022. The further exponent lets the loss fall slowly with compute
and still rise quickly beside the best size.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Scale = tuple[float, float]  # a run's active parameters and its tokens

FEWEST_RUNS = 6
FEWEST_LEVELS = 3  # of size and of tokens, because two points say nothing of a curve's bend
SAME_LEVEL = 0.02  # counts whose logarithms are this close are one level
REPEATS_THAT_COUNT = 15.4  # endless repeats are worth this many passes of new text (Muennighoff et al. 2023)


@dataclass(frozen=True)
class FinishedRun:
    """A run that had its whole learning-rate schedule."""

    active_parameters: float
    tokens: float
    val_loss: float
    flops: float

    @property
    def scale(self) -> Scale:
        return self.active_parameters, self.tokens


@dataclass(frozen=True)
class Law:
    E: float
    A: float
    alpha: float
    B: float
    beta: float
    k: float = 1.0

    def loss(self, parameters: ArrayLike, tokens: ArrayLike) -> Any:
        terms = self.A * np.power(parameters, -self.alpha) + self.B * np.power(tokens, -self.beta)
        return self.E + terms**self.k


def fresh_tokens(tokens: ArrayLike, corpus_tokens: float | None) -> Any:
    """What so many tokens are worth in new ones, since each pass teaches less than the last."""
    if not corpus_tokens:
        return np.asarray(tokens, dtype=float)
    repeats = np.maximum(0, np.divide(tokens, corpus_tokens) - 1)
    worth = -REPEATS_THAT_COUNT * np.expm1(-repeats / REPEATS_THAT_COUNT)
    return np.minimum(tokens, corpus_tokens) + corpus_tokens * worth


class Point(NamedTuple):
    """The mean of a family's runs of one size and length. They share the law's error there."""

    run: FinishedRun
    seeds: int


def points_of(runs: Sequence[FinishedRun]) -> list[Point]:
    """Rows that agree in their loss too are one run that was listed again."""
    sizes = level_numbers([run.active_parameters for run in runs])
    lengths = level_numbers([run.tokens for run in runs])
    alike = defaultdict(set)
    for run, size, length in zip(runs, sizes, lengths, strict=True):
        alike[size, length].add(run)
    return [Point(mean_run(list(alike[levels])), len(alike[levels])) for levels in sorted(alike)]


def mean_run(runs: Sequence[FinishedRun]) -> FinishedRun:
    return FinishedRun(
        active_parameters=fmean(run.active_parameters for run in runs),
        tokens=fmean(run.tokens for run in runs),
        val_loss=fmean(run.val_loss for run in runs),
        flops=fmean(run.flops for run in runs),
    )


def level_numbers(values: Sequence[float], width: float = SAME_LEVEL) -> list[int]:
    """Each value's level, from 0 upwards. A level ends `width` above the logarithm of its lowest value."""
    numbers = {}
    level = -1
    lowest = 0.0
    for value in sorted(set(values)):
        if value > lowest * math.exp(width):
            level += 1
            lowest = value
        numbers[value] = level
    return [numbers[value] for value in values]


def count_levels(values: Sequence[float]) -> int:
    """How many of the values differ noticeably."""
    return len(set(level_numbers(values)))


def why_too_few(runs: Sequence[FinishedRun]) -> str | None:
    """Why these runs cannot fix a law, if they cannot."""
    sizes = level_numbers([run.active_parameters for run in runs])
    lengths = level_numbers([run.tokens for run in runs])
    different = len(set(zip(sizes, lengths, strict=True)))
    if different >= FEWEST_RUNS and min(max(sizes), max(lengths)) + 1 >= FEWEST_LEVELS:
        return None
    return (
        f"it has {different} different run(s), of {len(set(sizes))} size(s) and {len(set(lengths))} token "
        f"count(s), and a law needs {FEWEST_RUNS}, of {FEWEST_LEVELS} sizes and {FEWEST_LEVELS} token counts"
    )
