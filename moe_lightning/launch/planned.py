"""A run that is to be trained. All that is known of it is read from its folder, so nothing else is saved."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_lightning.runs.folder import RunFolder

DIVERGED = "diverged.json"
MACHINES = "machines.json"


@dataclass(frozen=True)
class PlannedRun:
    family: str  # the arm whose model it trains
    settings: dict[str, Any]  # a complete `fit` config
    path: Path
    role: str = "reported"  # or "budget", at another length; or "tuning"
    inputs: dict[str, str] = field(default_factory=dict)  # files by their digests: see `provenance.py`

    def config(self) -> dict[str, Any]:
        return {**self.settings, "run_dir": str(self.path.absolute())}

    @property
    def seed(self) -> int:
        return self.settings["seed_everything"]

    @property
    def steps(self) -> int:
        return self.settings["trainer"]["max_steps"]

    @property
    def summary(self) -> dict[str, Any] | None:
        """None unless it has trained to its end."""
        folder = RunFolder(self.path)
        return folder.read_summary() if folder.summary.exists() else None

    @property
    def divergence(self) -> str | None:
        marker = self.path / DIVERGED
        return json.loads(marker.read_text(encoding="utf-8"))["reason"] if marker.exists() else None

    @property
    def has_ended(self) -> bool:
        return RunFolder(self.path).summary.exists() or (self.path / DIVERGED).exists()

    @property
    def loss(self) -> float | None:
        summary = self.summary
        return None if summary is None else summary["val_loss"]

    @property
    def machines(self) -> list[dict[str, Any]]:
        """Those that have trained a part of it."""
        return read_machines(self.path)


def read_machines(folder: Path) -> list[dict[str, Any]]:
    file = folder / MACHINES
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else []
