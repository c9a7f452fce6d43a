"""Measures calls in this process: their time and their peak memory."""

import os
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import TypeVar

import torch

from moe_lightning.launch.timer import time_in_turns, time_when_idle

# A call that is this many times as slow as the first one gets only a few rounds, which are enough to show it.
FAR_BEHIND = 2.5
FEW_ROUNDS = 3

Name = TypeVar("Name")


def seconds_for(run: Callable[[], object], device: torch.device) -> float:
    start = time_when_idle(device)
    run()
    return time_when_idle(device) - start


def time_calls(
    calls: Mapping[Name, Callable[[], object]], rounds: int, device: torch.device
) -> dict[Name, list[float]]:
    """The seconds of each call in each round. The calls take turns."""
    turns = {name: partial(seconds_for, call, device) for name, call in calls.items()}
    return time_in_turns(turns, rounds, has_enough=_is_far_behind)


def _is_far_behind(name: Name, seconds: Mapping[Name, list[float]]) -> bool:
    if len(seconds[name]) != FEW_ROUNDS:
        return False
    first = next(iter(seconds.values()))
    return min(seconds[name]) > FAR_BEHIND * statistics.median(first)


def quartiles(values: list[float]) -> list[float]:
    """The lower quartile, the median and the upper quartile."""
    if len(values) == 1:
        return values * 3
    return statistics.quantiles(values, n=4, method="inclusive")


def peak_bytes(run: Callable[[], object], device: torch.device) -> int | None:
    """The most memory that tensors took during one call, above what they took before it.

    It is None on a device for which torch cannot measure that.
    """
    if device.type == "cpu":
        return _peak_cpu_bytes(run)
    if device.type != "cuda":
        run()
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def _peak_cpu_bytes(run: Callable[[], object]) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler would announce each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        # Only allocations are recorded, because recording every operator of a decoding run takes seconds.
        torch.autograd._enable_record_function(False)
        try:
            run()
        finally:
            torch.autograd._enable_record_function(True)
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: (event.start_ns(), event.nbytes()))
    changes = [event.nbytes() for event in events]  # negative where memory is freed
    return max(accumulate(changes, initial=0))
