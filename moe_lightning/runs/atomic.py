"""Writing so that a reader, or a `kill -9`, meets the old file or the new one and never half of either."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from moe_lightning.errors import UserError

PARTIAL_FOLDER = ".partial-"


def _name_file(error: OSError, path: Path) -> None:
    """An error that has only a message, as transformers raises it, would lose that message to the name."""
    if error.strerror is not None:
        error.filename = str(path)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. It is a sibling: a rename across file
    systems would be a copy."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        _name_file(error, path)  # a failed write names no file, and the user knows nothing of `partial`
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def relink(link: Path, target: str) -> None:
    """Point `link` at its sibling `target`."""
    partial = link.with_name(f".{link.name}.partial")
    partial.unlink(missing_ok=True)
    partial.symlink_to(target, target_is_directory=True)
    os.replace(partial, link)


def require_free(folder: str | Path) -> Path:
    """The real path of a folder that is new, or holds nothing but what a killed `new_folder` left."""
    path = Path(os.path.realpath(Path(folder).expanduser()))
    if not path.exists():
        return path
    if not path.is_dir() or any(not entry.name.startswith(PARTIAL_FOLDER) for entry in path.iterdir()):
        raise UserError(f"{folder} already exists and is not an empty folder. Choose a new name")
    return path


@contextmanager
def new_folder(folder: str | Path) -> Iterator[Path]:
    """A hidden folder to write into, whose contents appear as `folder` if the block succeeds."""
    path = require_free(folder)
    # An empty folder that exists is kept: it may be a mount point, or a shell's working folder.
    is_kept = path.exists()
    hidden = (path if is_kept else path.parent) / f"{PARTIAL_FOLDER}{path.name}"
    hidden.mkdir(parents=True, exist_ok=True)
    lock = FileLock(hidden / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"another process is writing {folder}. Wait for it, or choose a new name") from None
    staging = hidden / "contents"
    try:
        shutil.rmtree(staging, ignore_errors=True)  # what a killed process left
        staging.mkdir()
        yield staging
        if is_kept:
            for entry in list(staging.iterdir()):
                entry.rename(path / entry.name)
        else:
            staging.rename(path)
    except OSError as error:
        if error.filename is None or Path(error.filename).is_relative_to(hidden):
            _name_file(error, path)
        raise
    finally:
        lock.release()
        for leftover in [hidden, *path.glob(f"{PARTIAL_FOLDER}*")]:
            shutil.rmtree(leftover, ignore_errors=True)
