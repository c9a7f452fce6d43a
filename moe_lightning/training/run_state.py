"""What lasts from step to step and from one attempt to the next: all that a checkpoint holds but tensors."""

import hashlib
import os
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer

from moe_lightning.config.model import ModelConfig
from moe_lightning.config.run_config import OwnClass, RunConfig
from moe_lightning.config.trainer import TrainerConfig
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.tokenize.marks import is_scored
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import UserError, require
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.checkpoint.format import HistoryEntry, Progress
from moe_lightning.runs.record import ModelIdentity, Origin, RunRecord, ScoringIdentity, TrainingIdentity
from moe_lightning.training.clock import TrainingClock

# What a user's own Trainer tells of its settings.
TRAINER_SETTINGS = ("max_steps", "precision", "gradient_clip_val", "accumulate_grad_batches")


class RunState:
    def __init__(self, config: ModelConfig, seed: int | None) -> None:
        self.config = config
        self.seed_is_given = seed is not None
        self.seed = _default_seed() if seed is None else seed
        require(0 <= self.seed < 2**32, f"seed must be from 0 to 2**32 - 1, not {seed}")
        self.tokenizer: Tokenizer | None = None  # from the data or a checkpoint
        self.record: RunRecord | None = None  # None until the module has trained or been loaded
        self.planned: RunRecord | None = None  # the record that `fit` has made and checked for this attempt
        self.is_restored = False  # whether this attempt continues from a checkpoint
        self.optimizer_source: Checkpoint | None = None  # held until the optimiser exists
        self.unchecked_source: Checkpoint | None = None  # held until the outputs have been checked
        self.optimizer_description: dict[str, Any] | None = None
        self.clock = TrainingClock()
        self.history: list[HistoryEntry] = []
        self.validation: dict[str, Any] = {}  # the latest, under the names of summary.json
        self.val_loss_before: float | None = None  # of the weights that the run started from
        self.is_unchecked = False  # whether any of its training has skipped the check for leaks

    def adopt_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Take the data's tokenizer, and its size as the vocabulary if none is set."""
        identity = ModelIdentity.of_tokenizer(tokenizer.to_dict())
        if self.tokenizer is not None and ModelIdentity.of_tokenizer(self.tokenizer.to_dict()) != identity:
            raise UserError("the data's tokenizer is not the one that this model was trained with. Use that")
        size = self.config.arch.vocab_size or tokenizer.vocab_size
        require(
            size >= tokenizer.vocab_size,
            f"model.arch.vocab_size is {size}, but the tokenizer has {tokenizer.vocab_size} tokens. "
            "Set it to null",
        )
        self.tokenizer = tokenizer
        self.set_vocabulary(size)

    def set_vocabulary(self, size: int) -> None:
        self.config = replace(self.config, arch=replace(self.config.arch, vocab_size=size))

    def begin(self, trainer: Trainer) -> None:
        """Training starts. Unless it continues a checkpoint, this is a new run from the weights at hand."""
        if self.is_restored:
            self.is_restored = False
            return
        earlier = self.record
        self.record = self.describe(trainer)
        if earlier is not None and self.planned is None:
            self.record = replace(self.record, origin=Origin("Trainer.fit", record=earlier))
        if trainer.global_step == 0:
            self.clock = TrainingClock()
            self.history = []
            self.validation = {}

    def describe_model(self) -> RunRecord:
        """All that is known of a module before it meets a Trainer and data."""
        known = ("seed_everything", *(f"model.{name}" for name in self.config.arguments()))
        return RunRecord(RunConfig(self.seed, model=self.config), known=known)

    def describe(self, trainer: Trainer) -> RunRecord:
        """The record of a run that starts now: that of `fit`, or what a user's own Trainer shows."""
        if self.planned is not None:
            return self.planned
        settings = {name: getattr(trainer, name) for name in TRAINER_SETTINGS}
        of_model = self.describe_model()
        config = replace(of_model.config, trainer=TrainerConfig(**settings))
        known = [*(of_model.known or ()), *(f"trainer.{name}" for name in TRAINER_SETTINGS)]
        data = trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, CorpusDataModule):
            config = replace(config, data=_data_config(data))
            known.append("data")
        return replace(record_of(config, self.tokenizer, data, trainer), known=tuple(known))

    def add_validation(self, step: int, result: dict[str, Any]) -> None:
        self.history.append(
            HistoryEntry(
                step=step,
                tokens=self.clock.tokens,
                train_seconds=self.clock.seconds,
                val_loss=result["val_loss"],
            )
        )
        if self.record is not None:
            scoring = replace(self.record.scoring, val_tokens=result["val_tokens"])
            self.record = replace(self.record, scoring=scoring)

    def progress(self, data_cursor: dict[str, Any], stopped: str | None) -> Progress:
        return Progress(
            tokens=self.clock.tokens,
            train_seconds=self.clock.seconds,
            history=list(self.history),
            validation=self.validation,
            data_cursor=data_cursor,
            stopped=stopped,
            causality_unchecked=self.is_unchecked,
            val_loss_before=self.val_loss_before,
        )

    def restore(self, record: RunRecord, progress: Progress) -> None:
        self.record = record
        self.is_restored = True
        self.clock = TrainingClock(progress.tokens, progress.train_seconds)
        self.history = list(progress.history)
        self.validation = progress.validation
        self.is_unchecked = progress.causality_unchecked
        self.val_loss_before = progress.val_loss_before


def record_of(config: RunConfig, tokenizer: Tokenizer | None, data: object, trainer: Trainer) -> RunRecord:
    """The record of a run that has yet to start. `data` is its DataModule, which has been set up."""
    model = ModelIdentity.of_tokenizer(tokenizer.to_dict() if tokenizer else None)
    if not isinstance(data, CorpusDataModule):
        return RunRecord(config, model, TrainingIdentity(getattr(data, "data_sha256", None)))
    training = TrainingIdentity(data.data_sha256, data.windows_per_step(trainer))
    training = replace(training, bytes_per_token=data.bytes_per_token())
    return RunRecord(config, model, training, scoring_of(data))


def scoring_of(data: CorpusDataModule) -> ScoringIdentity:
    """What a validation on this DataModule will score."""
    windows = data.validation_windows()
    digest = hashlib.sha256()
    scored = 0
    for index in range(len(windows)):
        targets = windows.marked(index)[1][1:].astype("<i8")
        digest.update(targets.tobytes())
        scored += int(is_scored(targets).sum())
    scoring = ScoringIdentity(digest.hexdigest(), val_overlap=data.val_overlap)
    if not scored or not windows.is_whole or windows.unknown_characters:
        return scoring
    return replace(scoring, text_sha256=data.validation_text_sha256(), text_tokens=scored)


def _data_config(data: CorpusDataModule) -> DataSettings | OwnClass:
    settings = data.settings()
    if "class_path" in settings:
        return OwnClass(settings.pop("class_path"), settings)
    return DataSettings(**settings)


def _default_seed() -> int:
    """That of `seed_everything`, or else one drawn from torch's generator."""
    return int(os.environ.get("PL_GLOBAL_SEED") or torch.randint(2**32, (), device="cpu"))
