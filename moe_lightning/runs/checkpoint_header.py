"""Reads what a checkpoint holds beside its tensors, without torch, whose import takes seconds."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

from moe_lightning.runs import migrate
from moe_lightning.runs.folder import INDEX, RunFolder


class _Skipped:
    """Stands for a tensor, or for any other object that is not plain data."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _PlainUnpickler(pickle.Unpickler):
    """It imports and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> type:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Skipped

    def persistent_load(self, identifier: Any) -> None:
        return None


def archive_of(checkpoint: Path) -> Path:
    """The checkpoint's file, or the index of a sharded one."""
    return checkpoint / INDEX if checkpoint.is_dir() else checkpoint


def read_header(folder: RunFolder) -> dict[str, Any]:
    """The contents of the run's last checkpoint, in the current format. No tensor is read or checked."""
    with zipfile.ZipFile(archive_of(folder.last)) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as file:
            contents = _PlainUnpickler(file).load()
    return migrate.checkpoint(contents, folder.last, folder.path)
