"""Finds a checkpoint's files, and reads them without running anything in them."""

import errno
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_lightning.errors import UserError
from moe_lightning.runs.checkpoint.format import OPTIMIZER_KEYS
from moe_lightning.runs.folder import INDEX, RunFolder

_verified: set[tuple[int, ...]] = set()  # the versions of the files whose tensors this process has checked


def find_checkpoint(run: str | Path) -> Path:
    """`run` is a checkpoint, whole or sharded, or a run folder, which stands for its last checkpoint."""
    path = Path(run).expanduser()
    if path.is_file() or (path / INDEX).is_file():
        return path
    last = RunFolder(path).last
    if last.exists():
        return last
    if path.is_dir():
        raise UserError(f"{path} has no checkpoints/last.ckpt. Name a run folder or a checkpoint file")
    raise UserError(f"there is no run folder or checkpoint at {path}")


def read_contents(path: Path) -> dict[str, Any]:
    """What a checkpoint's file holds, or the index of a sharded one, as it was stored."""
    return read_file(path / INDEX if path.is_dir() else path)


def read_file(path: Path) -> dict[str, Any]:
    """Tensors are memory-mapped. All is checked but the optimiser's tensors, which are not read at all.

    Continuing a run opens its checkpoint several times, so an unchanged file's tensors are checked only once.
    """
    with explained_failure(path):
        version = _version_of(path)
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                is_tensor = Path(entry.filename).parent.name == "data" and entry.filename.count("/") >= 2
                if not is_tensor:
                    archive.read(entry)  # reading an entry checks it
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        is_verified = version in _verified and version == _version_of(path)
    if isinstance(contents, dict) and not is_verified:
        verify(path, [value for key, value in contents.items() if key not in OPTIMIZER_KEYS])
        _verified.add(version)
    return contents


def _version_of(path: Path) -> tuple[int, ...]:
    """This changes when the file is written to or replaced."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def verify(path: Path, contents: object) -> None:
    """Check the tensors in `contents` against the file's checksums, which torch.load does not look at."""
    with explained_failure(path), zipfile.ZipFile(path) as archive:
        checksums = {(entry.file_size, entry.CRC) for entry in archive.infolist()}
        for tensor in _tensors_in(contents):
            stored = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
            if (len(stored), zlib.crc32(stored.data)) not in checksums:
                raise zipfile.BadZipFile("a checksum does not match")


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _tensors_in(inner)


@contextmanager
def explained_failure(path: Path) -> Iterator[None]:
    """Only a file whose contents are wrong is called damaged, since the cure for that is to replace it."""
    try:
        yield
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds more than tensors and plain data, so it was not loaded") from error
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError, ValueError) as error:
        reason = _reason_of_the_system(error)
        if reason is not None:
            raise UserError(f"{path} cannot be read: {reason}") from error
        best = path.with_name("best.ckpt")
        cure = "Restore a copy"
        if best != path and best.exists():
            cure = f"Use {best}, or copy it over this file"
        reason = str(error).partition("\n")[0]
        raise UserError(f"{path} is damaged or not a checkpoint ({reason}). {cure}") from error


def _reason_of_the_system(error: BaseException) -> str | None:
    """Why the system refused, as for want of permission or memory. None if the file's contents are wrong."""
    for each in (error, error.__context__):  # zipfile calls a failed read a bad file
        # A wrong offset in a damaged archive makes a seek fail with EINVAL.
        if isinstance(each, OSError) and each.errno not in (None, errno.EINVAL):
            return each.strerror
    if isinstance(error, RuntimeError) and str(error).startswith(("unable to mmap", "unable to open")):
        return str(error).partition("\n")[0]
    return None
