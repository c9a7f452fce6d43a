"""An open checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe_lightning.data.tokenize.tokenizers import Tokenizer, tokenizer_from_dict
from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs import migrate
from moe_lightning.runs.checkpoint.files import find_checkpoint, read_contents, read_file, verify
from moe_lightning.runs.checkpoint.format import (
    MODEL_PREFIX,
    Progress,
    Section,
    better_than_last,
    in_run_layout,
    shard_file,
)
from moe_lightning.runs.checkpoint.outputs import Outputs, Weights, how_outputs_differ
from moe_lightning.runs.folder import INDEX, OUT_OF_TIME, RunFolder
from moe_lightning.runs.moving import moved_record
from moe_lightning.runs.record import Origin, RunRecord
from moe_lightning.shards import local, local_rows

OTHER_OUTPUTS = "other-outputs"  # in `allow`, it lets a model load that computes something else


class OtherModel(UserError):
    """The model at hand is not the one that a checkpoint was saved from."""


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
            outputs = contents.get("outputs")
            self.outputs = None if outputs is None else Outputs(**outputs)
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

    @property
    def module_class_path(self) -> str | None:
        """The user's subclass of the module that trained it, if any."""
        configured = self.record.config.module_class
        return configured.class_path if configured else self.contents.get("module_class")

    @property
    def has_ended(self) -> bool:
        """Whether the settings that it was saved with leave no step to take."""
        if self.training is None or self.training.stopped not in (None, OUT_OF_TIME):
            return True
        return self.step >= self.record.config.trainer.max_steps

    def describe(self) -> str:
        """Which weights these are, and whether the run has better ones."""
        if self.training is None:
            return str(self.path)
        text = f"{self.path}, of step {self.step:,}"
        history = self.training.history
        best = better_than_last(history)
        best_path = self.path.with_name("best.ckpt")
        if best is not None and self.path.name == "last.ckpt" and best_path.exists():
            text += (
                f". {best_path}, of step {best['step']:,}, validated better: "
                f"{best['val_loss']:.4f} against {history[-1]['val_loss']:.4f}"
            )
        return text

    @property
    def context_limit(self) -> int:
        """The longest sequence that the model reads. Tuning it in shorter windows does not shorten that."""
        origin = self.record.origin
        if origin is None or self.arch.positions == "learned":
            return self.arch.context_length
        return max(self.arch.context_length, origin.context_length)

    def with_whole_context(self, model: CausalLM) -> CausalLM:
        """The loaded model, which then takes sequences up to `context_limit`."""
        if self.context_limit > model.arch.context_length:
            model.arch = replace(model.arch, context_length=self.context_limit)
        return model

    def as_origin(self, verb: str) -> Origin:
        """For the record of a run that `verb` makes from these weights."""
        source = self.path.absolute()
        if self.run_folder is not None and source == RunFolder(self.run_folder).last:
            source = self.run_folder
        return Origin(verb, str(source), self.step, self.record, self.context_limit)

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
                problem = f"{self.path} lacks the weight {name}"
            elif name not in want:
                problem = f"{self.path} has a weight {name} that this model.arch has no place for"
            elif have[name] != want[name]:
                problem = f"{name} is {have[name]} in {self.path}, but model.arch makes it {want[name]}"
            else:
                continue
            if self.module_class_path is not None:
                problem += f". It was trained by your module {self.module_class_path}"
            raise OtherModel(problem)

    def check_outputs(
        self, model: CausalLM, cure: str, weights: Weights = None, is_rounded: bool = False
    ) -> None:
        """Refuse unless `model`, which has its weights, computes what the saved model did."""
        if self.outputs is None:
            return
        difference = how_outputs_differ(self.outputs, model, weights, is_rounded)
        if difference is None:
            return
        cause = "a hook, or an edit to the package or to a class of your own since it was saved"
        if self.module_class_path is not None:
            cause = f"that your module {self.module_class_path} changed the model, or has been edited since"
        raise OtherModel(
            f"this is not the model that {self.path} was saved from: {difference}. "
            f"The likely cause is {cause}. {cure}"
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
