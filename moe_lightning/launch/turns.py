"""Times runs in turns. Each is a real `fit`, with its own loader and strategy, that waits for its turn."""

import copy
import socket
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from moe_lightning.errors import UserError
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.prices import price
from moe_lightning.launch.processes import Pool, failure
from moe_lightning.runs.folder import RunFolder

MIN_ROUNDS, MAX_ROUNDS = 24, 96
PRECISION = 0.02  # rounds are added until every interval is this close to its ratio
PREFETCHED = 2  # batches that each of a loader's workers has ready after a wait


@dataclass(frozen=True)
class Timing:
    """How steps are timed.

    Args:
        turn_seconds: The longest that a turn is, unless one step is longer.
        warm_up_steps: Steps before the first turn. An untrained run needs some, for its routing.
        at_once: Runs that are in memory together, the reference included. With 1 they cannot take turns.
    """

    turn_seconds: float = 0.5
    warm_up_steps: int = 3
    at_once: int = 4


class Player:
    """One run, from the side that gives out the turns."""

    def __init__(self, name: str, run: PlannedRun, timing: Timing, pool: Pool, stack: ExitStack) -> None:
        self.name, self.timing, self.pool, self.stack = name, timing, pool, stack
        self.settling = 1 + PREFETCHED * run.settings["data"].get("num_workers", 0)
        self.steps = self.most_steps = max(
            1, run.steps // MAX_ROUNDS
        )  # so that timing is no longer than a run
        self.server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.processes: list[socket.socket] = []
        self.folder = Path(tempfile.mkdtemp(dir=pool.scratch))
        pool.start(self._config(run), self.folder)

    def _config(self, run: PlannedRun) -> dict[str, Any]:
        """A finished run goes on from its end, in another folder, with the routing that it learned."""
        config, port = copy.deepcopy(run.settings), self.server.getsockname()[1]
        trainer, trained = config["trainer"], run.summary is not None
        needed = self.timing.warm_up_steps + (MAX_ROUNDS + 2) * (self.settling + self.most_steps)
        trainer["max_steps"] = trainer["val_check_interval"] = run.steps * trained + needed
        own = trainer["callbacks"] if isinstance(trainer["callbacks"], list) else [trainer["callbacks"]]
        ours = {"class_path": "moe_lightning.launch.take_turns.TakeTurns", "init_args": {"port": port}}
        trainer |= {"callbacks": [*filter(None, own), ours], "max_time": None}
        trainer["logger"] = False if trainer["logger"] is False else None  # nothing goes to the user's own
        config["monitor"] |= {"sample_tokens": 0, "pictures": False, "probe_tokens": 0}
        config["checkpoint"] = {"every_n_train_steps": None, "keep_best": False}
        config["ckpt_path"] = str(RunFolder(run.path).last.absolute()) if trained else None
        return config | {"run_dir": str(self.folder)}

    def join(self) -> None:
        """Each of its processes calls, and says how many there are."""
        expected = 1
        while len(self.processes) < expected:
            self._await(self.server)
            self.processes.append(self.stack.enter_context(self.server.accept()[0]))
            expected = int(self._answer(self.processes[-1]))

    def warm_up(self) -> None:
        seconds = self.turn(self.timing.warm_up_steps)
        self.steps = min(self.most_steps, max(1, round(self.timing.turn_seconds / seconds)))

    def turn(self, before: int = 0) -> float:
        """The seconds of a step. The first steps are not timed: they refill caches, and empty the loader."""
        steps = 1 if before else self.steps
        for process in self.processes:
            process.sendall(f"{before + self.settling} {steps}\n".encode())
        return max(self._answer(process) for process in self.processes) / steps

    def _answer(self, process: socket.socket) -> float:
        line = b""
        while not line.endswith(b"\n"):
            self._await(process)
            if not (more := process.recv(64)):
                raise RunEnded
            line += more
        return float(line)

    def _await(self, source: socket.socket) -> None:
        if source not in wait([source, *self.pool.sentinels]):
            raise RunEnded


class RunEnded(Exception):
    """One of the runs has ended, which only a failure makes it do."""


def is_precise(rounds: Mapping[str, list[float]]) -> bool:
    reference, *others = rounds.values()
    prices = [price(seconds, reference) for seconds in others]
    return all(abs(end / each.ratio - 1) <= PRECISION for each in prices for end in each.interval)


def take_turns(
    runs: Mapping[str, PlannedRun], timing: Timing, pool: Pool
) -> tuple[dict[str, list[float]], Path]:
    """The seconds of each run's step in each round, and the folder that the first was timed in."""
    rounds: dict[str, list[float]] = {name: [] for name in runs}
    most = min(MAX_ROUNDS, max(MIN_ROUNDS, *(run.steps for run in runs.values())))
    with pool.stopping(), ExitStack() as stack:
        players = [Player(name, run, timing, pool, stack) for name, run in runs.items()]
        try:
            for player in players:
                player.join()
            for player in players:
                player.warm_up()
            for number in range(1, most + 1):
                for player in players if number % 2 else reversed(players):
                    rounds[player.name].append(player.turn())
                if number % MIN_ROUNDS == 0 and is_precise(rounds):
                    break
        except (RunEnded, ConnectionError):
            folder, status = pool.next_ended()
            name = next(player.name for player in players if player.folder == folder)
            cure = "\nIf the models do not fit in memory together, lower --timed_at_once" * (len(runs) > 1)
            raise UserError(f"the steps of {name} cannot be timed: {failure(folder, status)}{cure}") from None
    return rounds, players[0].folder
