"""The checkpoint format, and its reader. docs/runs.md describes the fields.

A Trainer lays out weights and optimiser state as its module and its strategy hold them. A run lays them out
by the model's own names, so that no strategy shows. The reader takes both.
"""

import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from moe_lightning.data.tokenize.tokenizers import Tokenizer, tokenizer_from_dict
from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.atomic import replacing
from moe_lightning.runs.moving import moved_config
from moe_lightning.shards import local, local_rows

FORMAT_VERSION = 2
MODEL = "model."  # where the LightningModule holds the CausalLM
INDEX = "index.pt"  # in a sharded checkpoint: all but the sharded tensors, and where those lie

Section = Literal["state_dict", "optimizer_state"]
SECTIONS: tuple[Section, ...] = ("state_dict", "optimizer_state")
OPTIMIZER_KEYS = ("optimizer_state", "optimizer_states")  # in a run's checkpoint, and in a Trainer's


def checkpoint_contents(model: CausalLM, tokenizer: dict[str, Any] | None) -> dict[str, Any]:
    """The checkpoint of a model that has taken no step here."""
    return {
        "format_version": FORMAT_VERSION,
        "arch": model.arch.to_dict(),
        "tokenizer": tokenizer,
        "global_step": 0,
        "training_step": model.training_step,
        "state_dict": {name: tensor.cpu() for name, tensor in model.state_dict().items()},
        "optimizer_state": {},
        "training": None,
    }


def in_run_layout(contents: dict[str, Any]) -> dict[str, Any]:
    """A Trainer's checkpoint with its tensors under the model's names. They are not copied."""
    if "optimizer_state" in contents:
        return contents
    contents = dict(contents)
    weights = contents["state_dict"]
    contents["state_dict"] = {n.removeprefix(MODEL): t for n, t in weights.items() if n.startswith(MODEL)}
    contents["module_state"] = {n: t for n, t in weights.items() if not n.startswith(MODEL)}
    contents["optimizer_state"] = {}
    if saved := contents.pop("optimizer_states", None):
        optimizer = contents["optimizer"] = {**contents["optimizer"], "other_state": {}}
        optimizer["groups"] = [group | {"params": None} for group in saved[0]["param_groups"]]
        for index, state in saved[0]["state"].items():
            for key, value in state.items():
                place = contents["optimizer_state"] if torch.is_tensor(value) else optimizer["other_state"]
                place[f"{optimizer['parameters'][index]}/{key}"] = value
    return contents


def write_file(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # torch reports a failed write as a wrong position in its archive
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def read_file(path: Path) -> dict[str, Any]:
    """Tensors are memory-mapped, and nothing in the file is run. The optimiser's are not read at all."""
    with explained_damage(path):
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if Path(entry.filename).parent.name != "data" or entry.filename.count("/") < 2:
                    archive.read(entry)  # which checks it
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if isinstance(contents, dict):
        verify(path, [value for key, value in contents.items() if key not in OPTIMIZER_KEYS])
    return contents


def verify(path: Path, contents: object) -> None:
    """Check the tensors in `contents` against the file's checksums, at which torch.load does not look."""
    with explained_damage(path), zipfile.ZipFile(path) as archive:
        checksums = {(entry.file_size, entry.CRC) for entry in archive.infolist()}
        for tensor in tensors_in(contents):
            stored = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
            if (len(stored), zlib.crc32(stored.data)) not in checksums:
                raise zipfile.BadZipFile("a checksum does not match")


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(inner)


@contextmanager
def explained_damage(path: Path) -> Iterator[None]:
    try:
        yield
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


def read_contents(path: Path) -> dict[str, Any]:
    """Of a sharded checkpoint, its index."""
    return read_file(path / INDEX if path.is_dir() else path)


class Checkpoint:
    """A run's or a Trainer's checkpoint, whether one file or a folder of shards. Tensors are read on demand.

    `contents` saves reading a file that has been read already.
    """

    def __init__(self, run: str | Path, contents: dict[str, Any] | None = None) -> None:
        self.path = find_checkpoint(run) if contents is None else Path(run)
        self._folder = self.path.resolve()
        contents = (
            read_contents(self._folder if self.path.is_dir() else self.path) if contents is None else contents
        )
        version = contents.get("format_version") if isinstance(contents, dict) else None
        if version is None and isinstance(contents, dict) and "pytorch-lightning_version" in contents:
            raise UserError(
                f"{self.path} is a Lightning checkpoint that does not say what model it holds. Open it with "
                "LanguageModelModule.load_from_checkpoint(path, arch=...), and write a run with save()"
            )
        if not isinstance(version, int):
            raise UserError(f"{self.path} is not a moe_lightning checkpoint")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade moe_lightning"
            )
        try:
            self.contents = contents = in_run_layout(contents)
            self.arch = Architecture.from_dict(contents["arch"])
            self.tokenizer: dict[str, Any] | None = contents["tokenizer"]  # None: the data brought none
            self.step: int = contents["global_step"]
            self.training_step: int = contents.get("training_step", self.step)  # as its routers see it
            self.training: dict[str, Any] | None = contents["training"]  # None: imported or upcycled
            self._whole = {section: contents[section] for section in SECTIONS}
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.path} is damaged: a field is missing or unknown ({error})") from error
        self._sharded = contents.get("sharded", {section: {} for section in SECTIONS})
        self._shards: dict[int, dict[str, Any]] = {}

    @property
    def run_folder(self) -> Path | None:
        folder = self.path.absolute().parent
        return folder.parent if folder.name in ("checkpoints", "model_checkpoints") else None

    @property
    def config(self) -> dict[str, Any]:
        """The settings that it was trained with, if any. Their paths have followed its run folder."""
        config = self.training["config"] if self.training else {}
        return moved_config(config, config.get("run_dir"), self.run_folder) if self.run_folder else config

    @property
    def callback_states(self) -> dict[str, Any]:
        return self.contents.get("callbacks") or (self.training or {}).get("callbacks", {})  # in version 1

    @property
    def is_unchecked(self) -> bool:
        """Whether it trained a class of the user's own without the check that no token sees a later one."""
        return (self.training or {}).get("causality_unchecked", False)

    def open_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(
                f"{self.path} has no tokenizer, because its DataModule had no text_tokenizer. "
                "In Python, load() gives its model, and save(model, tokenizer, folder) adds one"
            )
        return tokenizer_from_dict(self.tokenizer)

    def verify_optimizer_state(self) -> None:
        """For a run that is to continue. To any other reader damage there does no harm."""
        if not self.path.is_dir():
            return verify(self.path, self._whole["optimizer_state"])
        verify(self._folder / INDEX, self._whole["optimizer_state"])
        for rank in {
            part[0] for entry in self._sharded["optimizer_state"].values() for part in entry["parts"]
        }:
            verify(self._folder / f"shard-{rank:d}.pt", self._shard(rank)["optimizer_state"])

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
