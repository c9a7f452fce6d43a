"""A run stands for itself wherever it lies: the absolute paths in its settings follow it there."""

import glob
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_lightning.data.sources.locations import map_paths, matches
from moe_lightning.errors import warn
from moe_lightning.runs.folder import CONFIG_HEADER, WRITTEN_IN, RunFolder


def as_it_lies(config: dict[str, Any], path: Path, text: str) -> dict[str, Any]:
    """The settings in the file `path`. A run's config.yaml names its own folder, and a copy of it none."""
    folder, is_ours, run_dir = RunFolder(path.parent), text.startswith(CONFIG_HEADER), config.get("run_dir")
    if path == folder.config and folder.checkpoints.is_dir():
        if run_dir is not None and (is_ours or folder.has_checkpoint):
            return {**moved_config(config, run_dir, folder.path), "run_dir": str(folder.path.absolute())}
        if is_ours:  # that of `import`, `upcycle` or `save`, which starts a new run from its folder
            return moved_config(config, config.get("init_from"), folder.path)
    elif is_ours and isinstance(run_dir, str) and os.path.isabs(run_dir):
        if WRITTEN_IN not in text:
            warn(f"{path} is a copy of a run's config, so its run_dir is left out. Use --run_dir")
        if WRITTEN_IN not in text or WRITTEN_IN + json.dumps(run_dir) in text:
            return {**config, "run_dir": None}
    return config


def moved_config(config: Mapping[str, Any], was: str | None, folder: Path) -> dict[str, Any]:
    """The settings that were written in the run folder `was`, as they apply now that it is `folder`."""
    now = os.path.abspath(folder)
    if not isinstance(was, str) or not os.path.isabs(was) or os.path.realpath(was) == os.path.realpath(now):
        return dict(config)

    def follow(path: str) -> str:
        """To the same place as seen from the run, if the file has come along."""
        if not os.path.isabs(path) or Path(path).anchor != Path(was).anchor:
            return path
        relative = os.path.relpath(path, was)
        moved, names = os.path.normpath(Path(now, relative)), [p for p in Path(relative).parts if p != ".."]
        # `..` and `../*.txt` are found from almost anywhere, so they show nothing.
        if relative.startswith("..") and (not names or glob.has_magic(names[0])) and _exists(path):
            return path
        return moved if _exists(moved) else path

    def follow_outputs(value: Any, key: str) -> Any:
        """A logger's `save_dir`, a callback's `dirpath` and the like."""
        if isinstance(value, Mapping):
            return {name: follow_outputs(inner, str(name)) for name, inner in value.items()}
        if isinstance(value, list):
            return [follow_outputs(inner, key) for inner in value]
        if isinstance(value, str) and key.endswith(("dir", "dirpath")):
            path, run = Path(os.path.abspath(value)), os.path.abspath(was)
            return str(now / path.relative_to(run)) if path.is_relative_to(run) else follow(value)
        return value

    moved = dict(config)
    for key in ("init_from", "ckpt_path"):
        if isinstance(config.get(key), str):
            moved[key] = follow(config[key])
    if isinstance(config.get("data"), Mapping):
        moved["data"] = map_paths(config["data"], follow)
    if "trainer" in config:
        moved["trainer"] = follow_outputs(config["trainer"], "trainer")
    return moved


def _exists(path: str) -> bool:
    return os.path.exists(path) or any(matches(Path(path)))
