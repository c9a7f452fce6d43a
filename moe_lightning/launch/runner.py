"""Trains and times planned runs, whatever their sizes and lengths. `slurm.py` does the same on a cluster.

for run in launcher.train(lambda: runs): ...      # the function is asked again whenever a run has ended
prices = price_steps(launcher, {"dense": a, "moe": b}, folder / "clock.json")
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from moe_lightning.errors import UserError
from moe_lightning.launch.planned import PlannedRun, read_machines
from moe_lightning.launch.prices import Price, read_prices, store_prices
from moe_lightning.launch.processes import LOG, Pool, Slot, failure
from moe_lightning.launch.provenance import check_inputs
from moe_lightning.launch.turns import Timing, take_turns

Ready = Callable[[], Iterable[PlannedRun]]


class Launcher(Protocol):
    def train(self, ready: Ready) -> Iterator[PlannedRun]:
        """Train or continue what is `ready` and has not ended, and yield each run as it ends."""

    def time(self, runs: Mapping[str, PlannedRun], file: Path, timing: Timing) -> None:
        """Add the prices of `runs` to `file`. The first is the reference."""


def unfinished(ready: Ready) -> list[PlannedRun]:
    return list({run.path: run for run in ready() if not run.has_ended}.values())


class RunFailed(UserError):
    def __init__(self, run: PlannedRun, reason: str, log: Path) -> None:
        super().__init__(
            f"arm {run.family}, seed {run.seed}, did not finish: {reason}\n"
            f"See {log}. The same command continues the study"
        )
        self.run, self.reason = run, reason


@dataclass(frozen=True)
class LocalLauncher:
    entry: str  # see Pool
    slots: list[Slot]
    scratch: Path
    forks: bool
    seconds: dict[Path, float] = field(default_factory=dict)  # that each run's process took

    def train(self, ready: Ready) -> Iterator[PlannedRun]:
        pool = Pool(self.entry, self.slots, self.scratch, self.forks)
        started: dict[Path, tuple[PlannedRun, float]] = {}
        with pool.stopping():
            while True:
                for run in unfinished(ready):
                    if pool.has_room and run.path not in started:
                        check_inputs(run.inputs)
                        pool.start(run.config(), run.path)
                        started[run.path] = run, time.monotonic()
                if not started:
                    return
                path, status = pool.next_ended()
                run, since = started.pop(path)
                self.seconds[path] = time.monotonic() - since
                if not run.has_ended:
                    raise RunFailed(run, failure(path, status), path / LOG)
                yield run

    def time(self, runs: Mapping[str, PlannedRun], file: Path, timing: Timing) -> None:
        """All take turns on the device, and with the threads, of one run."""
        for run in runs.values():
            check_inputs(run.inputs)
        pool = Pool(self.entry, self.slots[:1] * len(runs), self.scratch, self.forks)
        rounds: dict[str, list[float]] = {}
        for group in [runs] if timing.at_once > 1 else [{name: run} for name, run in runs.items()]:
            timed, folder = take_turns(group, timing, pool)
            rounds |= timed
        store_prices(file, rounds, read_machines(folder)[0] | {"in_turns": timing.at_once > 1})


def price_steps(
    launcher: Launcher,
    runs: Mapping[str, PlannedRun],
    file: Path,
    timing: Timing = Timing(),  # noqa: B008
) -> dict[str, Price]:
    """The price of each run's step, as a ratio to the first's. What `file` holds is not timed again.

    A run that has finished is timed from its last checkpoint, and any other from its initial weights.
    Neither's folder is written to.
    """
    (reference, *others), known = runs, read_prices(file)
    missing, size = [name for name in others if name not in known], max(1, timing.at_once - 1)
    groups = [missing[start : start + size] for start in range(0, len(missing), size)]
    for group in groups or [[]] * (reference not in known):
        print(f"timing the steps of {', '.join([reference, *group])}", file=sys.stderr, flush=True)
        launcher.time({name: runs[name] for name in (reference, *group)}, file, timing)
    return {name: each for name, each in read_prices(file).items() if name in runs}


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1g} s" if seconds < 1 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"
