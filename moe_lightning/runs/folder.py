"""The files of a run folder."""

import itertools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from moe_lightning.errors import UserError
from moe_lightning.runs import migrate
from moe_lightning.runs.atomic import write_text
from moe_lightning.runs.moving import moved_record
from moe_lightning.runs.record import RunRecord

INDEX = "index.pt"  # in a sharded checkpoint: all but the sharded tensors, and where those lie
OUT_OF_TIME = "the time ran out"  # the one reason to stop after which the same command goes on


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record = self.path / "record.json"
        self.config = self.path / "config.yaml"
        self.summary = self.path / "summary.json"
        self.diverged = self.path / "diverged.json"
        self.lock = self.path / ".lock"
        self.checkpoints = self.path / "checkpoints"
        self.last = self.checkpoints / "last.ckpt"
        self.best = self.checkpoints / "best.ckpt"
        self.model_checkpoints = self.path / "model_checkpoints"  # for Lightning's ModelCheckpoint

    @property
    def name(self) -> str:
        """The folder's name. In a study that is only `seed-0`, so there it is the path from the study on."""
        path = Path(os.path.abspath(self.path))
        study = next((parent for parent in path.parents if os.path.isfile(parent / "study.json")), None)
        return path.name if study is None else path.relative_to(study.parent).as_posix()

    def at_step(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}.ckpt"

    def finished_at(self, step: int) -> Path:
        """The folder with the summary and the config that the run had when it ended at this step."""
        return self.path / "finished" / f"step-{step:08d}"

    @classmethod
    def create_numbered(cls, parent: Path, name: str) -> "RunFolder":
        """The first free NAME-0, NAME-1, ... Two runs that start together get different ones."""
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            path = parent / f"{name}-{number}"
            try:
                path.mkdir()
            except FileExistsError:
                continue
            break
        return cls(path)

    @property
    def has_checkpoint(self) -> bool:
        return self.last.exists() or self.last.is_symlink()

    @property
    def is_locked(self) -> bool:
        """Whether a process is training here. Asking writes nothing, so it works in a read-only folder."""
        if not self.lock.exists():
            return False
        if (
            sys.platform == "win32"
        ):  # there the file lasts only as long as the lock, or until the next attempt
            return True
        import fcntl

        with self.lock.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:  # it is held, or this file system has no locks and the file itself is the lock
                return True
        return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system frees the lock when the process ends, however it ends."""
        if self.path.is_file():
            raise UserError(f"run_dir {self.path} is a file. Name a folder")
        has_files = self.config.exists() or self.summary.exists() or self.record.exists()
        if has_files and not self.has_checkpoint and self.stored_record() is None:
            raise UserError(
                f"{self.path} is not a run, and a run would overwrite files in it. Choose another run_dir"
            )
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.lock)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            raise UserError(
                f"another process is training in {self.path}. Stop it, or choose another run_dir"
            ) from None
        try:
            yield
        finally:
            lock.release()

    def write_record(self, record: RunRecord) -> None:
        self._write_json(self.record, record.to_dict())

    def write_config(self, values: dict[str, Any]) -> None:
        """The file names no folder. Here it stands for this run, and a copy of it starts a new one."""
        if "run_dir" in values:
            values = {**values, "run_dir": None}
        write_text(self.config, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def write_summary(self, summary: dict[str, Any]) -> None:
        self._write_json(self.summary, summary)

    def write_divergence(self, reason: str) -> None:
        write_text(self.diverged, json.dumps({"reason": reason}) + "\n")

    def read_divergence(self) -> str | None:
        """Why its latest attempt diverged, if it did."""
        return json.loads(self.diverged.read_bytes())["reason"] if self.diverged.exists() else None

    def _write_json(self, path: Path, values: dict[str, Any]) -> None:
        versioned = {"format_version": migrate.RUN_FOLDER_VERSION, **values}
        write_text(path, json.dumps(versioned, indent=2, default=str) + "\n")

    def stored_record(self) -> dict[str, Any] | None:
        """The record as plain data, with the paths that it was written with. None if this is no run."""
        return migrate.record_of_folder(self.path)

    def read_record(self) -> RunRecord:
        """The record, whose paths have followed the folder."""
        stored = self.stored_record()
        if stored is None:
            raise UserError(f"{self.path} is not a run: it has no {self.record.name}")
        try:
            record = RunRecord.from_dict(moved_record(stored, self.path))
        except (KeyError, TypeError) as error:
            raise UserError(f"the record of {self.path} has a missing or unknown field ({error})") from error
        if not self.summary.exists():
            return record
        scored = self.read_summary().get("val_tokens")
        return replace(record, scoring=replace(record.scoring, val_tokens=scored))

    def read_summary(self) -> dict[str, Any]:
        try:
            summary = json.loads(self.summary.read_bytes())
        except ValueError as error:
            raise UserError(f"{self.summary} is damaged ({error}). Delete it, and run fit again") from error
        return migrate.summary(summary, self.summary)
