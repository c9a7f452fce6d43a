"""A run that is to be trained. How far it has got is read from its folder, so nothing else is saved."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from moe_lightning.config.run_config import RunConfig
from moe_lightning.runs.folder import RunFolder
from moe_lightning.runs.record import RunRecord

MACHINES = "machines.json"

# A run is reported as its arm's result, or is the baseline at another length, or is a trial of a search.
Role = Literal["reported", "budget", "tuning"]


@dataclass(frozen=True)
class PlannedRun:
    arm: str  # the name of the arm whose model it trains
    config: RunConfig
    path: Path
    role: Role = "reported"
    inputs: dict[str, str] = field(default_factory=dict)  # the digest of each file that must not change

    @property
    def config_in_folder(self) -> RunConfig:
        """The config that trains it, or continues it, in its folder."""
        return replace(self.config, run_dir=str(self.path.absolute()))

    @property
    def seed(self) -> int:
        return self.config.seed_everything

    @property
    def steps(self) -> int:
        return self.config.trainer.max_steps

    @property
    def has_finished(self) -> bool:
        return RunFolder(self.path).summary.exists()

    @property
    def has_ended(self) -> bool:
        """Whether it has finished or diverged."""
        return self.has_finished or RunFolder(self.path).diverged.exists()

    @property
    def summary(self) -> dict[str, Any] | None:
        return RunFolder(self.path).read_summary() if self.has_finished else None

    @property
    def loss(self) -> float | None:
        summary = self.summary
        return None if summary is None else summary["val_loss"]

    @property
    def divergence(self) -> str | None:
        """Why it diverged, if it did."""
        return RunFolder(self.path).read_divergence()

    @property
    def machines(self) -> list[dict[str, Any]]:
        """The machines that have trained a part of it."""
        return read_machines(self.path)

    def read_record(self) -> RunRecord:
        return RunFolder(self.path).read_record()


def read_machines(folder: Path) -> list[dict[str, Any]]:
    file = folder / MACHINES
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else []


def summaries_of(runs: Iterable[PlannedRun]) -> list[dict[str, Any]]:
    """The summaries of those runs that have finished."""
    return [summary for run in runs if (summary := run.summary)]


def bypasses_of(runs: Iterable[PlannedRun]) -> dict[str, str]:
    """The methods that any of the runs computed without their fast path, with the reasons."""
    reasons: dict[str, str] = {}
    for summary in summaries_of(runs):
        reasons |= summary["bypassed_fast_paths"]
    return reasons
