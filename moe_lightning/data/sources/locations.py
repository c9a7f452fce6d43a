"""Makes the local paths among the data settings absolute, so that they hold from any working folder."""

import glob
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

PATH_SETTINGS = ("source", "val_source", "tokenizer")


def locate_data(settings: Mapping[str, Any], beside: Path = Path()) -> dict[str, Any]:
    return {key: locate(value, beside) if key in PATH_SETTINGS else value for key, value in settings.items()}


def locate(source: Any, beside: Path = Path()) -> Any:
    """A path is looked for in the working folder, and then `beside` its config."""
    if isinstance(source, list | tuple):
        return [locate(part, beside) for part in source]
    if isinstance(source, dict):
        entries = {
            name: entry if isinstance(entry, dict) else {"weight": entry} for name, entry in source.items()
        }
        return {name: locate_data({"source": name, **entry}, beside) for name, entry in entries.items()}
    if isinstance(source, os.PathLike):
        source = os.fspath(source)
    if isinstance(source, str) and source not in ("", "python-stdlib", "char", "byte", "bpe"):
        for folder in (Path(), beside):
            if (folder / source).exists() or glob.glob(source, root_dir=folder, recursive=True):
                return str((folder / source).absolute())
    return source


def map_paths(settings: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Data settings that have been located, with `change` applied to each path, also within a mix."""

    def changed(source: Any) -> Any:
        if isinstance(source, list):
            return list(map(changed, source))
        if isinstance(source, Mapping):
            return {name: map_paths(e, change) if isinstance(e, Mapping) else e for name, e in source.items()}
        return change(source) if isinstance(source, str) else source

    return {key: changed(value) if key in PATH_SETTINGS else value for key, value in settings.items()}


def matches(pattern: Path) -> Iterator[Path]:
    """What a glob matches. A folder that exists stands for itself, though its name may hold brackets."""
    folder = next((parent for parent in pattern.parents if parent.is_dir()), Path())
    rest = str(pattern).removeprefix(os.path.join(folder, ""))
    return (folder / name for name in glob.iglob(rest, root_dir=folder, recursive=True))
