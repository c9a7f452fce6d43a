"""The interleaved timer, which studies, forecasts and `bench` share, and the statistics of its rounds.

A machine's speed drifts, so things that are compared are never timed one after another. They take turns. In
a round each has one turn, and only times from the same round are divided by each other.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import TypeVar

import torch

CONFIDENCE = 0.95

Name = TypeVar("Name")


def time_when_idle(device: torch.device) -> float:
    """Wait until `device` has done all the work that is queued on it, and read the clock."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def time_in_turns(
    turns: Mapping[Name, Callable[[], float]],
    max_rounds: int,
    has_enough: Callable[[Name, Mapping[Name, list[float]]], bool],
) -> dict[Name, list[float]]:
    """Call each of `turns` once a round, and return the seconds that each reported, round by round.

    Every second round goes in reverse order, so that nothing gains from its place in the order. After a
    round, `has_enough` gets a name and all seconds so far, and says whether that one needs no more turns.
    """
    seconds: dict[Name, list[float]] = {name: [] for name in turns}
    remaining = list(turns)
    for round_index in range(max_rounds):
        order = remaining if round_index % 2 == 0 else remaining[::-1]
        for name in order:
            seconds[name].append(turns[name]())
        remaining = [name for name in remaining if not has_enough(name, seconds)]
    return seconds


def ratios_by_round(seconds: Sequence[float], reference: Sequence[float]) -> list[float]:
    """The ratio of the two in each round in which both had a turn."""
    return [own / other for own, other in zip(seconds, reference, strict=False)]


def median_ratio(seconds: Sequence[float], reference: Sequence[float]) -> float:
    """How many times as long as the reference a turn takes. Neither drift nor one slow turn moves it."""
    return median(ratios_by_round(seconds, reference))


def faster_half(seconds: Sequence[float], reference: Sequence[float]) -> tuple[list[float], list[float]]:
    """The seconds of both in the faster half of the rounds.

    Other work on the machine can only slow a round down, and it may slow two models unequally.
    """
    rounds = sorted(zip(seconds, reference, strict=True), key=math.prod)
    kept = rounds[: math.ceil(len(rounds) / 2)]
    return [own for own, _ in kept], [other for _, other in kept]


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The sign test's confidence interval for the median, which holds whatever the distribution.

    With fewer than six values no interval has 95% confidence, and their whole range is returned.
    """
    ordered = sorted(values)
    tail = (1 - CONFIDENCE) / 2
    left_out = 0  # at each end
    while _chance_of_at_most(left_out + 1, len(values)) <= tail:
        left_out += 1
    return ordered[left_out], ordered[-1 - left_out]


def _chance_of_at_most(heads: int, tosses: int) -> float:
    """The binomial distribution function of a fair coin."""
    return sum(math.comb(tosses, count) for count in range(heads + 1)) / 2**tosses
