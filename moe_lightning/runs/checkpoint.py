"""The checkpoint format, and its reader. docs/runs.md describes the fields."""

import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture
from moe_lightning.runs.atomic import replacing
from moe_lightning.shards import local, local_rows

FORMAT_VERSION = 1
INDEX = "index.pt"  # in a sharded checkpoint: all but the sharded tensors, and where those lie

Section = Literal["state_dict", "optimizer_state"]
SECTIONS: tuple[Section, ...] = ("state_dict", "optimizer_state")


def checkpoint_contents(
    arch: Architecture,
    tokenizer: dict[str, Any],
    state_dict: Mapping[str, Tensor],
    global_step: int = 0,
    optimizer_state: Mapping[str, Tensor] | None = None,
    training: dict[str, Any] | None = None,
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "arch": arch.to_dict(),
        "tokenizer": tokenizer,
        "global_step": global_step,
        "state_dict": dict(state_dict),
        "optimizer_state": dict(optimizer_state or {}),
        "training": training,
    }


def write_file(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # torch reports a failed write as a wrong position in its archive
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def read_file(path: Path) -> dict[str, Any]:
    """Tensors are memory-mapped, and nothing in the file is run."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum does not match")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds more than tensors and plain data, so it was not loaded") from error
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError, ValueError) as error:
        best = path.with_name("best.ckpt")
        cure = (
            f"Use {best}, or copy it over this file" if best != path and best.exists() else "Restore a copy"
        )
        reason = str(error).partition("\n")[0]
        raise UserError(f"{path} is damaged or not a checkpoint ({reason}). {cure}") from error


def find_checkpoint(run: str | Path) -> Path:
    path = Path(run).expanduser()
    if path.is_file() or (path / INDEX).is_file():
        return path
    last = path / "checkpoints" / "last.ckpt"
    if last.exists():
        return last
    if path.is_dir():
        raise UserError(f"{path} has no checkpoints/last.ckpt. Name a run folder or a checkpoint file")
    raise UserError(f"there is no run folder or checkpoint at {path}")


class Checkpoint:
    """A run's checkpoint, whether one file or a folder of shards. Tensors are read on demand."""

    def __init__(self, run: str | Path) -> None:
        self.path = find_checkpoint(run)
        self._folder = self.path.resolve()
        contents = read_file(self._folder / INDEX if self.path.is_dir() else self.path)
        version = contents.get("format_version") if isinstance(contents, dict) else None
        if not isinstance(version, int):
            raise UserError(f"{self.path} is not a moe_lightning checkpoint")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade moe_lightning"
            )
        try:
            self.arch = Architecture.from_dict(contents["arch"])
            self.tokenizer: dict[str, Any] = contents["tokenizer"]
            self.step: int = contents["global_step"]
            self.training: dict[str, Any] | None = contents["training"]  # None: imported or upcycled
            self._whole = {section: contents[section] for section in SECTIONS}
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.path} is damaged: a field is missing or unknown ({error})") from error
        self._sharded = contents.get("sharded", {section: {} for section in SECTIONS})
        self._shards: dict[int, dict[str, Any]] = {}

    def shapes(self, section: Section = "state_dict") -> dict[str, tuple[int, ...]]:
        whole = {name: tuple(tensor.shape) for name, tensor in self._whole[section].items()}
        return whole | {name: tuple(entry["shape"]) for name, entry in self._sharded[section].items()}

    def tensor(self, name: str, section: Section = "state_dict", rows: slice | None = None) -> Tensor:
        """A whole tensor, or some of its rows; only the shards that hold them are opened."""
        if name in self._whole[section]:
            tensor = self._whole[section][name]
            return tensor if rows is None else tensor[rows]
        entry = self._sharded[section][name]
        rows = rows or slice(0, entry["shape"][0])
        parts = [
            self._shard(rank)[section][name][max(rows.start - start, 0) : rows.stop - start]
            for rank, start, stop in entry["parts"]
            if start < rows.stop and rows.start < stop
        ]
        return torch.cat(parts) if parts else torch.empty(0, *entry["shape"][1:])

    def state_dict(self) -> dict[str, Tensor]:
        return {name: self.tensor(name) for name in self.shapes()}

    def check_fits(self, model: nn.Module) -> None:
        """Refuse unless the checkpoint has exactly `model`'s weights, in their shapes."""
        have = self.shapes()
        want = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        for name in [*want, *have]:
            if name not in have:
                raise UserError(f"{self.path} lacks the weight {name}")
            if name not in want:
                raise UserError(f"{self.path} has a weight {name} that this model.arch has no place for")
            if have[name] != want[name]:
                raise UserError(
                    f"{name} is {have[name]} in {self.path}, but model.arch makes it {want[name]}"
                )

    @torch.no_grad()
    def load_into(self, model: nn.Module) -> None:
        """Fill `model`, or this process's shard of it."""
        self.check_fits(model)
        for name, target in model.state_dict().items():
            local(target).copy_(self.tensor(name, rows=local_rows(target) if target.ndim else None))

    def _shard(self, rank: int) -> dict[str, Any]:
        if rank not in self._shards:
            self._shards[rank] = read_file(self._folder / f"shard-{rank:d}.pt")
        return self._shards[rank]
