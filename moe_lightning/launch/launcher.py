"""What a launcher does, and the launcher for this machine. `slurm/` has the one for a cluster.

Studies and forecasts train and time all their runs through a launcher:

    for run in launcher.train(lambda: runs):
        print(run.path, "has ended")
    prices = price_steps(launcher, {"dense": dense_run, "moe": moe_run}, folder / "clock.json")
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Protocol

from moe_lightning.devices.cards import is_exclusive
from moe_lightning.errors import UserError
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.prices import Price, read_prices, store_prices
from moe_lightning.launch.processes import LOG, STOP_SECONDS, Pool, Slot, Train, failure_reason
from moe_lightning.launch.provenance import check_inputs
from moe_lightning.launch.turns import Timing, time_runs

# It returns the runs that can be trained now. It is called again whenever a run has ended, because a result
# may decide what is trained next.
Ready = Callable[[], Iterable[PlannedRun]]

DEFAULT_TIMING = Timing()


class Launcher(Protocol):
    def train(self, ready: Ready) -> Iterator[PlannedRun]:
        """Train or continue each run that is `ready` and has not ended, and yield it when it ends."""

    def time(self, runs: Mapping[str, PlannedRun], file: Path, timing: Timing) -> None:
        """Time the steps of `runs`, and add their prices to `file`. The first run is the reference."""


def unfinished(ready: Ready) -> list[PlannedRun]:
    """The runs that are ready and have not ended. Several arms may share a run, which is listed once."""
    by_folder = {run.path: run for run in ready() if not run.has_ended}
    return list(by_folder.values())


def can_share_a_device(runs: Iterable[PlannedRun]) -> bool:
    """A GPU in exclusive mode admits only one process at a time."""
    return all(run.config.trainer.accelerator == "cpu" for run in runs) or not is_exclusive()


class RunFailed(UserError):
    """A run's process has ended, and the run has neither finished nor diverged."""

    def __init__(self, run: PlannedRun, reason: str, log: Path) -> None:
        super().__init__(
            f"arm {run.arm}, seed {run.seed}, did not finish: {reason}\n"
            f"See {log}. The same command continues the study"
        )
        self.run = run
        self.reason = reason


class LocalLauncher:
    """Trains in processes on this machine. The arguments are those of `Pool`."""

    def __init__(
        self, train: Train, slots: list[Slot], scratch: Path, forks: bool, stop_seconds: float = STOP_SECONDS
    ) -> None:
        self._train = train
        self.slots = slots
        self.scratch = scratch
        self.forks = forks
        self.stop_seconds = stop_seconds
        self.seconds: dict[Path, float] = {}  # how long each run's process took, by the run's folder

    def train(self, ready: Ready) -> Iterator[PlannedRun]:
        running: dict[Path, PlannedRun] = {}
        started_at: dict[Path, float] = {}
        with self._pool(self.slots) as pool:
            while True:
                for run in unfinished(ready):
                    if pool.has_free_slot and run.path not in running:
                        check_inputs(run.inputs)
                        pool.start(run.config_in_folder.to_dict(), run.path)
                        running[run.path] = run
                        started_at[run.path] = time.monotonic()
                if not running:
                    return
                folder, status = pool.wait_for_one()
                self.seconds[folder] = time.monotonic() - started_at[folder]
                run = running.pop(folder)
                if not run.has_ended:
                    raise RunFailed(run, failure_reason(folder, status), folder / LOG)
                yield run

    def time(self, runs: Mapping[str, PlannedRun], file: Path, timing: Timing) -> None:
        for run in runs.values():
            check_inputs(run.inputs)
        in_turns = timing.at_once > 1 and can_share_a_device(runs.values())
        groups = [runs] if in_turns else [{name: run} for name, run in runs.items()]
        rounds: dict[str, list[float]] = {}
        for group in groups:
            # All get the same slot, so that they are timed on the same device and with the same threads.
            with self._pool([self.slots[0]] * len(group)) as pool:
                seconds, machine = time_runs(group, timing, pool)
            rounds |= seconds
        store_prices(file, rounds, machine | {"in_turns": in_turns})

    def _pool(self, slots: list[Slot]) -> closing[Pool]:
        return closing(Pool(self._train, slots, self.scratch, self.forks, self.stop_seconds))


def price_steps(
    launcher: Launcher, runs: Mapping[str, PlannedRun], file: Path, timing: Timing = DEFAULT_TIMING
) -> dict[str, Price]:
    """The price of each run's step beside the first run's. A price that `file` holds is not timed again.

    A run that has finished is timed from its last checkpoint, and any other from its initial weights.
    Nothing is written to the runs' folders.
    """
    reference, *others = runs
    known = read_prices(file)
    missing = [name for name in others if name not in known]
    group_size = max(1, timing.at_once - 1)  # the reference joins every group
    groups = [missing[start : start + group_size] for start in range(0, len(missing), group_size)]
    if not groups and reference not in known:
        groups.append([])
    for group in groups:
        names = [reference, *group]
        print(f"timing the steps of {', '.join(names)}", file=sys.stderr, flush=True)
        launcher.time({name: runs[name] for name in names}, file, timing)
    return {name: price for name, price in read_prices(file).items() if name in runs}
