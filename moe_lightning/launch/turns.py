"""Times the steps of runs in turns. Each run is a real `fit`, with its own loader and strategy."""

import socket
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from multiprocessing import connection
from pathlib import Path
from typing import Any

from moe_lightning.config.callbacks import CheckpointConfig
from moe_lightning.config.run_config import RunConfig
from moe_lightning.devices.out_of_memory import BUSY_CARD
from moe_lightning.errors import UserError
from moe_lightning.launch.planned import PlannedRun, read_machines
from moe_lightning.launch.prices import price
from moe_lightning.launch.processes import Pool, failure_reason
from moe_lightning.launch.take_turns import LOOPBACK, TakeTurns
from moe_lightning.launch.timer import time_in_turns
from moe_lightning.runs.folder import RunFolder

MIN_ROUNDS = 24  # precision is checked after each this many rounds
MAX_ROUNDS = 96
STEP_SHARE = 0.25  # of a run's own steps, which all its turns together take at most if MIN_ROUNDS allows
PRECISION = 0.02  # rounds are added until both ends of every interval are this close to its ratio
PREFETCHED_BATCHES = 2  # how many batches each of a loader's workers has ready after a wait


@dataclass(frozen=True)
class Timing:
    """How steps are timed.

    Args:
        turn_seconds: How long a turn may take. A turn always has at least one step.
        warm_up_steps: Steps before the first turn. An untrained run needs some for its routing to settle.
        at_once: How many runs are in memory together, the reference included. With 1 they are timed one
            after another.
    """

    turn_seconds: float = 0.5
    warm_up_steps: int = 3
    at_once: int = 4


class RunEnded(Exception):
    """A run has ended while it was being timed, which means that it has failed."""


class TimedRun:
    """The timer's side of one run: it starts the run, and talks to the `TakeTurns` in each process."""

    def __init__(self, run: PlannedRun, timing: Timing, pool: Pool) -> None:
        self.run = run
        self.timing = timing
        self.pool = pool
        self.folder = Path(tempfile.mkdtemp(dir=pool.scratch))
        # A turn begins with steps that refill the caches, and use up what the loader has prefetched.
        self.untimed_steps = 1 + PREFETCHED_BATCHES * run.config.to_dict()["data"].get("num_workers", 0)
        # Many short turns say more than a few long ones, since the machine drifts less within a round.
        steps = int(STEP_SHARE * run.steps)
        self.timed_steps = max(1, steps // MAX_ROUNDS - self.untimed_steps)
        self.affordable_rounds = steps // (self.untimed_steps + self.timed_steps)
        self.server = socket.create_server((LOOPBACK, 0))
        self.connections: list[socket.socket] = []

    def start(self) -> None:
        self.pool.start(self._config().to_dict(), self.folder)

    def _config(self) -> RunConfig:
        """The run's config, in a scratch folder and with nothing but steps to take.

        A finished run goes on from its last checkpoint, so that it is timed with the routing that it learned.
        """
        config = self.run.config
        ckpt_path = None
        max_steps = self.timing.warm_up_steps + (MAX_ROUNDS + 2) * (self.untimed_steps + self.timed_steps)
        if self.run.has_finished:
            ckpt_path = str(RunFolder(self.run.path).last.absolute())
            max_steps += self.run.steps

        callbacks = config.trainer.callbacks or []
        if not isinstance(callbacks, list):
            callbacks = [callbacks]
        take_turns = {
            "class_path": f"{TakeTurns.__module__}.{TakeTurns.__name__}",
            "init_args": {"port": self.server.getsockname()[1]},
        }
        config = config.with_steps(max_steps).with_trainer(
            val_check_interval=max_steps,
            max_time=None,
            logger=False if config.trainer.logger is False else None,  # nothing may go to the user's loggers
            callbacks=[*callbacks, take_turns],
        )
        return replace(
            config,
            run_dir=str(self.folder),
            ckpt_path=ckpt_path,
            monitor=replace(config.monitor, sample_tokens=0, pictures=False, probe_tokens=0),
            checkpoint=CheckpointConfig(every_n_train_steps=None, keep_best=False),
        )

    def accept_connections(self) -> None:
        """Wait until all of the run's processes have connected. Each says how many there are."""
        processes = 1
        while len(self.connections) < processes:
            self._wait_until_readable(self.server)
            process, _ = self.server.accept()
            self.connections.append(process)
            processes = int(self._read_answer(process))

    def warm_up(self) -> None:
        """Take the warm-up steps, and find out how many steps fit into a turn."""
        seconds = self._take_steps(self.timing.warm_up_steps + self.untimed_steps, timed=1)
        fitting = max(1, round(self.timing.turn_seconds / seconds))
        self.timed_steps = min(self.timed_steps, fitting)

    def take_turn(self) -> float:
        """Take one turn, and return the seconds of a step."""
        return self._take_steps(self.untimed_steps, self.timed_steps) / self.timed_steps

    def close(self) -> None:
        """Close the connections, which ends the run."""
        for process in self.connections:
            process.close()
        self.server.close()

    def _take_steps(self, untimed: int, timed: int) -> float:
        """Return the seconds of the timed steps in the slowest process."""
        for process in self.connections:
            process.sendall(f"{untimed} {timed}\n".encode())
        return max(self._read_answer(process) for process in self.connections)

    def _read_answer(self, process: socket.socket) -> float:
        line = b""
        while not line.endswith(b"\n"):
            self._wait_until_readable(process)
            received = process.recv(64)
            if not received:
                raise RunEnded
            line += received
        return float(line)

    def _wait_until_readable(self, source: socket.socket) -> None:
        ready = connection.wait([source, *self.pool.sentinels])
        if source not in ready:
            raise RunEnded


def time_runs(
    runs: Mapping[str, PlannedRun], timing: Timing, pool: Pool
) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """Return the seconds of each run's step in each round, and a description of the machine."""
    timed_runs: dict[str, TimedRun] = {}
    with ExitStack() as stack:
        for name, run in runs.items():
            timed_runs[name] = stack.enter_context(closing(TimedRun(run, timing, pool)))
            timed_runs[name].start()
        affordable = max(timed.affordable_rounds for timed in timed_runs.values())
        max_rounds = min(MAX_ROUNDS, max(MIN_ROUNDS, affordable))
        try:
            for timed in timed_runs.values():
                timed.accept_connections()
            for timed in timed_runs.values():
                timed.warm_up()
            turns = {name: timed.take_turn for name, timed in timed_runs.items()}
            seconds = time_in_turns(turns, max_rounds, has_enough=_all_are_precise)
        except (RunEnded, ConnectionError):
            raise _explain_failure(timed_runs, pool) from None
    reference = next(iter(timed_runs.values()))
    return seconds, read_machines(reference.folder)[0]


def _all_are_precise(_: str, seconds: Mapping[str, list[float]]) -> bool:
    """The answer is the same for every run, so that all of them have a turn in every round."""
    reference, *others = seconds.values()
    if len(reference) % MIN_ROUNDS != 0:
        return False
    for other in others:
        measured = price(other, reference)
        if any(abs(end / measured.ratio - 1) > PRECISION for end in measured.interval):
            return False
    return True


def _explain_failure(timed_runs: Mapping[str, TimedRun], pool: Pool) -> UserError:
    folder, status = pool.wait_for_one()
    name = next(name for name, timed in timed_runs.items() if timed.folder == folder)
    reason = failure_reason(folder, status)
    message = f"the steps of {name} cannot be timed: {reason}"
    if len(timed_runs) > 1 and BUSY_CARD in reason:
        message += "\nWith --timed_at_once=1 the models are timed one after another"
    elif len(timed_runs) > 1:
        message += "\nIf the models do not fit in memory together, lower --timed_at_once"
    return UserError(message)
