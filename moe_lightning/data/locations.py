"""Makes the local paths among the data settings absolute, so that they hold from any working folder."""

import glob
import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from moe_lightning.data.settings import DataSettings
from moe_lightning.data.sources.formats import indexed_file
from moe_lightning.data.sources.source import BUILT_IN
from moe_lightning.setting import is_path

PATH_SETTINGS = tuple(each.name for each in fields(DataSettings) if is_path(each))
NEVER_PATHS = ("", BUILT_IN, "char", "byte", "bpe")


def locate_data(settings: Mapping[str, Any], beside: Path = Path()) -> dict[str, Any]:
    return {key: locate(value, beside) if key in PATH_SETTINGS else value for key, value in settings.items()}


def locate(source: Any, beside: Path = Path()) -> Any:
    """A path is looked for in the working folder, and then in `beside`, the folder of its config."""
    if isinstance(source, list | tuple):
        return [locate(path, beside) for path in source]
    if isinstance(source, dict):
        mix = {}
        for name, entry in source.items():
            options = entry if isinstance(entry, dict) else {"weight": entry}
            mix[name] = locate_data({"source": name, **options}, beside)
        return mix
    if isinstance(source, os.PathLike):
        source = os.fspath(source)
    if isinstance(source, str) and source not in NEVER_PATHS:
        for folder in (Path(), beside):
            path = folder / source
            if path.exists() or indexed_file(path) or glob.glob(source, root_dir=folder, recursive=True):
                return str(path.absolute())
    return source


def map_paths(settings: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Applies `change` to each path in data settings that have been located, also within a mix."""

    def changed(source: Any) -> Any:
        if isinstance(source, str):
            return change(source)
        if isinstance(source, list):
            return [changed(path) for path in source]
        if isinstance(source, Mapping):
            return {
                name: map_paths(entry, change) if isinstance(entry, Mapping) else entry
                for name, entry in source.items()
            }
        return source

    return {key: changed(value) if key in PATH_SETTINGS else value for key, value in settings.items()}
