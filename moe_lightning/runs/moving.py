"""A run stands for itself wherever it lies: the absolute paths in its settings follow it there."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_lightning.data.locations import map_paths
from moe_lightning.data.sources.listing import matches


def written_in(record: Mapping[str, Any]) -> str | None:
    """The folder in which a stored record was written. That of a derived run names it as `init_from`."""
    config = record["config"]
    return config.get("run_dir") or config.get("init_from")


def moved_record(record: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A stored record as it applies now that its run lies in `folder`."""
    return {**record, "config": moved_config(record["config"], written_in(record), folder)}


def moved_config(values: Mapping[str, Any], was: str | None, folder: Path) -> dict[str, Any]:
    """The settings that were written in the run folder `was`, as they apply now that it is `folder`."""
    moved = dict(values)
    if not isinstance(was, str) or not os.path.isabs(was):
        return moved
    if os.path.realpath(was) == os.path.realpath(folder):
        return moved
    move = _Move(was, os.path.abspath(folder))
    for key in ("init_from", "ckpt_path"):
        if isinstance(values.get(key), str):
            moved[key] = move.input_path(values[key])
    if isinstance(values.get("data"), Mapping):
        moved["data"] = map_paths(values["data"], move.input_path)
    if "trainer" in values:
        moved["trainer"] = move.output_paths(values["trainer"], "trainer")
    return moved


class _Move:
    def __init__(self, was: str, now: str) -> None:
        self.was = was
        self.now = now

    def input_path(self, path: str) -> str:
        """The same place as seen from the run, if the file has come along. Otherwise the old place."""
        if not os.path.isabs(path) or Path(path).anchor != Path(self.was).anchor:
            return path
        relative = os.path.relpath(path, self.was)
        names = [part for part in Path(relative).parts if part != ".."]
        # `..` and `../*.txt` match from almost anywhere, so a match does not show that anything has moved.
        matches_anywhere = relative.startswith("..") and (not names or glob.has_magic(names[0]))
        if matches_anywhere and _exists(path):
            return path
        moved = os.path.normpath(Path(self.now, relative))
        return moved if _exists(moved) else path

    def output_paths(self, value: Any, key: str) -> Any:
        """Move a logger's `save_dir`, a callback's `dirpath` and the like, at any depth of `value`."""
        if isinstance(value, Mapping):
            return {name: self.output_paths(inner, str(name)) for name, inner in value.items()}
        if isinstance(value, list):
            return [self.output_paths(inner, key) for inner in value]
        if not isinstance(value, str) or not key.endswith(("dir", "dirpath")):
            return value
        path = Path(os.path.abspath(value))
        run = os.path.abspath(self.was)
        if path.is_relative_to(run):
            return str(self.now / path.relative_to(run))
        return self.input_path(value)


def _exists(path: str) -> bool:
    return os.path.exists(path) or any(matches(Path(path)))
