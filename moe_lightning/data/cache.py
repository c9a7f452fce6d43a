"""The user's cache: each entry is built by one process, and appears atomically."""

import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_dir

from moe_lightning.errors import SetupWarning, UserError, warn

# Raise it when the same key would give other content, or the files change their layout. Entries of another
# version are never read, so they are built again.
CACHE_VERSION = 3
MAX_WARNINGS = 10

Content = dict[str, Any]
Builder = Callable[[Path], Content]  # it may write files into the folder that it is given


def cache_folder() -> Path:
    chosen = os.environ.get("MOE_LIGHTNING_CACHE")
    if chosen:
        return Path(chosen).expanduser().absolute()
    # platformdirs would ignore an XDG_CACHE_HOME that is relative or starts with ~.
    parent = os.environ.get("XDG_CACHE_HOME") or user_cache_dir()
    return Path(parent).expanduser() / "moe_lightning"


def fingerprint(value: Any) -> str:
    """The SHA-256 of plain data and dataclasses."""
    text = json.dumps(value, sort_keys=True, default=vars)
    return hashlib.sha256(text.encode()).hexdigest()


def entry_folder(kind: str, key: Any) -> Path:
    """Where an entry lies. `key` must hold everything that decides its content."""
    return cache_folder() / f"v{CACHE_VERSION}" / f"{kind}-{fingerprint(key)[:32]}"


def read_entry(folder: Path) -> Content | None:
    """An entry's content, or None if it is missing or damaged."""
    try:
        entry = json.loads((folder / "entry.json").read_bytes())
        for name, size in entry["files"].items():
            if (folder / name).stat().st_size != size:
                return None
        return entry["content"]
    except (OSError, ValueError, KeyError):
        return None


def cached(folder: Path, build: Builder) -> Content:
    """The content of the entry in `folder`, which `build` makes if it is not there yet."""
    content = read_entry(folder)
    if content is not None:
        return content
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            content = read_entry(folder)  # another process may have built it while we waited
            if content is None:
                content = _write_entry(folder, build)
            return content
    except OSError as error:
        raise UserError(
            f"cannot write to the cache in {cache_folder()}: {error.strerror or error}. "
            "Make room, set MOE_LIGHTNING_CACHE to another folder, or use --data.stream=true"
        ) from error


def cached_with_warnings(folder: Path, build: Builder) -> Content:
    """Like `cached`, but a SetupWarning from `build` is stored, and is given at every use of the entry."""

    def build_and_record_warnings(partial: Path) -> Content:
        with warnings.catch_warnings(record=True, action="always", category=SetupWarning) as caught:
            content = build(partial)
        messages = [str(each.message) for each in caught if each.category is SetupWarning]
        distinct = list(dict.fromkeys(messages))
        return {**content, "warnings": distinct[-MAX_WARNINGS:]}

    content = cached(folder, build_and_record_warnings)
    for message in content["warnings"]:
        warn(message)
    return content


def _write_entry(folder: Path, build: Builder) -> Content:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # a process that was killed may have left one
    partial.mkdir()
    try:
        content = build(partial)
        sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
        entry = {"files": sizes, "content": content}
        (partial / "entry.json").write_text(json.dumps(entry), "utf-8")
        for path in partial.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return content
