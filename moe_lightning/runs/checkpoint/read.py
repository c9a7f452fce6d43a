"""An open checkpoint."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe_lightning.data.tokenize.tokenizers import Tokenizer, tokenizer_from_dict
from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture
from moe_lightning.runs import migrate
from moe_lightning.runs.checkpoint.files import find_checkpoint, read_contents, read_file, verify
from moe_lightning.runs.checkpoint.format import (
    INDEX,
    MODEL_PREFIX,
    Progress,
    Section,
    in_run_layout,
    shard_file,
)
from moe_lightning.runs.folder import RunFolder
from moe_lightning.runs.moving import moved_record
from moe_lightning.runs.record import Origin, RunRecord
from moe_lightning.shards import local, local_rows


class Checkpoint:
    """A run's or a Trainer's checkpoint, whether one file or a folder of shards. Tensors are read on demand.

    `contents` is what the file at `run` holds, if that has been read already. `arch` is the caller's
    architecture, for a file that does not name its own.
    """

    def __init__(
        self, run: str | Path, contents: dict[str, Any] | None = None, arch: Architecture | None = None
    ) -> None:
        self.path = find_checkpoint(run) if contents is None else Path(run)
        self._shards_folder = self.path.resolve()  # the link may move on while we read
        self._shards: dict[int, dict[str, Any]] = {}
        if contents is None:
            contents = read_contents(self._shards_folder if self.path.is_dir() else self.path)
        try:
            contents = migrate.checkpoint(
                contents, self.path, self.run_folder, arch.to_dict() if arch else None
            )
            self.contents = in_run_layout(contents)
            self.arch = Architecture.from_dict(contents["arch"])
            self.tokenizer: dict[str, Any] | None = contents["tokenizer"]  # None if the data brought none
            self.step: int = contents["global_step"]
            self.training_step: int = contents["training_step"]  # the step that its routers see
            self.record = self._read_record()
            training = contents["training"]
            self.training = None if training is None else Progress(**training)  # None for weights alone
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.path} is damaged: a field is missing or unknown ({error})") from error

    def _read_record(self) -> RunRecord:
        stored = self.contents["record"]
        if self.run_folder is not None:
            stored = moved_record(stored, self.run_folder)
        return RunRecord.from_dict(stored)

    @property
    def run_folder(self) -> Path | None:
        folder = self.path.absolute().parent
        return folder.parent if folder.name in ("checkpoints", "model_checkpoints") else None

    @property
    def callback_states(self) -> dict[str, Any]:
        return self.contents.get("callbacks") or {}

    @property
    def is_unchecked(self) -> bool:
        """Whether it trained a class of the user's own without the check that no token sees a later one."""
        return self.training is not None and self.training.causality_unchecked

    def as_origin(self, verb: str) -> Origin:
        """For the record of a run that `verb` makes from these weights."""
        source = self.path.absolute()
        if self.run_folder is not None and source == RunFolder(self.run_folder).last:
            source = self.run_folder
        return Origin(verb, str(source), self.step, self.record)

    def open_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(
                f"{self.path} has no tokenizer, because its DataModule had no text_tokenizer. "
                "In Python, load() gives its model, and save(model, tokenizer, folder) adds one"
            )
        return tokenizer_from_dict(self.tokenizer)

    def verify_optimizer_state(self) -> None:
        """For a run that is to continue. Damage there does no harm to any other reader."""
        if not self.path.is_dir():
            verify(self.path, self.contents["optimizer_state"])
            return
        verify(self._shards_folder / INDEX, self.contents["optimizer_state"])
        entries = self._sharded("optimizer_state").values()
        ranks = {rank for entry in entries for rank, _, _ in entry["parts"]}
        for rank in ranks:
            verify(self._shards_folder / shard_file(rank), self._shard(rank)["optimizer_state"])

    def shapes(self, section: Section = "state_dict") -> dict[str, tuple[int, ...]]:
        whole = {name: tuple(tensor.shape) for name, tensor in self.contents[section].items()}
        sharded = {name: tuple(entry["shape"]) for name, entry in self._sharded(section).items()}
        return whole | sharded

    def tensor(self, name: str, section: Section = "state_dict", rows: slice | None = None) -> Tensor:
        """A whole tensor, or some of its rows. Only the shards that hold them are opened."""
        if name in self.contents[section]:
            tensor = self.contents[section][name]
            return tensor if rows is None else tensor[rows]
        entry = self._sharded(section)[name]
        if rows is None:
            rows = slice(0, entry["shape"][0])
        parts = []
        for rank, start, stop in entry["parts"]:
            if start < rows.stop and rows.start < stop:
                held = self._shard(rank)[section][name]
                parts.append(held[max(rows.start - start, 0) : rows.stop - start])
        if not parts:
            return torch.empty(0, *entry["shape"][1:])
        return torch.cat(parts)

    def state_dict(self) -> dict[str, Tensor]:
        """The CausalLM's weights."""
        return {name: self.tensor(name) for name in self.shapes()}

    def module_state_dict(self) -> dict[str, Tensor]:
        """The LightningModule's weights, with those that a subclass keeps outside the model."""
        weights = {MODEL_PREFIX + name: tensor for name, tensor in self.state_dict().items()}
        return weights | self.contents.get("module_state", {})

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
            rows = local_rows(target) if target.ndim else None
            local(target).copy_(self.tensor(name, rows=rows))

    def _sharded(self, section: Section) -> dict[str, Any]:
        """For each sharded tensor, its `shape` and its `parts` as [rank, first row, end row]."""
        return self.contents.get("sharded", {}).get(section, {})

    def _shard(self, rank: int) -> dict[str, Any]:
        if rank not in self._shards:
            self._shards[rank] = read_file(self._shards_folder / shard_file(rank))
        return self._shards[rank]
