"""The LightningDataModule: a corpus as training and validation loaders, and the cursor of training."""

import warnings
from copy import deepcopy
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, NamedTuple

import torch.distributed
from lightning.pytorch import LightningDataModule, Trainer

from moe_lightning.data.corpus import Corpus, Layout, NothingToScore
from moe_lightning.data.loaders import TrainingBatches, TrainingLoader, ValidationBatches
from moe_lightning.data.locations import locate_data
from moe_lightning.data.packing import RecordCounts
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.sources.mix import WeightedSource, list_sources
from moe_lightning.data.store.corpus import open_corpus
from moe_lightning.data.stream.corpus import is_stream_cursor, open_stream
from moe_lightning.data.tokenize.marks import NO_TOKEN
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.data.vocabulary import names_tokenizer
from moe_lightning.data.windows import ValidationWindows
from moe_lightning.errors import SetupWarning, UserError, note, warn

# The fields of DataSettings, but not frozen: Lightning's Tuner, for one, assigns to `batch_size`.
_MutableSettings: Any = make_dataclass(
    "_MutableSettings",
    [(each.name, each.type, field(default=each.default)) for each in fields(DataSettings)],
    eq=False,
)


class Binding(NamedTuple):
    """What the model and the run decide about the data."""

    context_length: int
    seed: int
    tokenizer: Tokenizer | None


class StepStart(NamedTuple):
    """An optimiser step, and the cursor before its first batch."""

    step: int
    cursor: Any


@dataclass(eq=False)
class CorpusDataModule(_MutableSettings, LightningDataModule):
    __doc__ = DataSettings.__doc__

    def __post_init__(self) -> None:
        LightningDataModule.__init__(self)
        _ = self.data_settings  # making them checks them
        self._binding: Binding | None = None
        self._corpus: Corpus[Any] | None = None
        self.padding: int | None = None  # the tokens that only fill the latest batch, if records are packed
        self.unknown_characters = 0  # in the latest validation windows
        self._tokenizer_was_given = False
        self._opened_with: dict[str, Any] = {}  # the settings that the corpus was opened with
        self._cursor: Any = None  # None until training has moved it
        self._saved_cursors: dict[str, Any] | None = None  # kept until this process's rank is known
        self._step_start: StepStart | None = None

    @property
    def data_settings(self) -> DataSettings:
        """The settings as they are now."""
        return DataSettings(**{each.name: getattr(self, each.name) for each in fields(DataSettings)})

    def settings(self) -> dict[str, Any]:
        """The settings as plain data, as under `data` in a config."""
        values = locate_data(self.data_settings.as_dict())
        if type(self) is CorpusDataModule:
            return values
        return {"class_path": f"{self.__module__}.{type(self).__name__}", **values}

    def weighted_sources(self) -> list[WeightedSource]:
        return self.data_settings.weighted_sources()

    def windows_per_step(self, trainer: Trainer) -> int:
        return self.batch_size * trainer.accumulate_grad_batches * trainer.world_size

    def bind(self, *, context_length: int, seed: int, tokenizer: Tokenizer | None = None) -> None:
        """Gives what a Trainer's module would give otherwise. A tokenizer overrides the setting."""
        self._binding = Binding(context_length, seed, tokenizer)
        self._corpus = None

    @property
    def _bound(self) -> Binding:
        module: Any = getattr(self.trainer, "lightning_module", None)
        tokenizer = getattr(module, "tokenizer", None)  # a trained module must keep its own
        if not isinstance(tokenizer, Tokenizer):
            tokenizer = None
        if self._binding is not None:
            return self._binding._replace(tokenizer=self._binding.tokenizer or tokenizer)
        if not hasattr(module, "arch"):
            raise UserError(
                "without a Trainer and a LanguageModelModule, first call bind(context_length=..., seed=...) "
                "on the CorpusDataModule"
            )
        return Binding(module.arch.context_length, module.seed, tokenizer)

    def prepare_data(self) -> None:
        """Builds the stores, or opens the streams. Every process may call it: one builds, the others wait."""
        tokenizer = self._bound.tokenizer
        is_other_text = self._corpus is not None and (self._has_other_settings() or self._has_other_files())
        if self._is_open_with(tokenizer) and not is_other_text:
            return
        settings = self.data_settings
        is_bound_by_hand = self._binding is not None and self._binding.tokenizer is not None
        is_named = settings.tokenizer != DataSettings.tokenizer
        if tokenizer and is_named and not is_bound_by_hand and not names_tokenizer(settings, tokenizer):
            raise UserError(
                f"data.tokenizer={self.tokenizer} is not what the module was trained with. Leave it out"
            )
        corpus = open_stream(settings, tokenizer) if settings.stream else open_corpus(settings, tokenizer)
        earlier_hash = self._corpus and self._corpus.data_sha256
        if is_other_text and (corpus.data_sha256 is None or corpus.data_sha256 != earlier_hash):
            self._cursor = None
            self._step_start = None
        self._corpus = corpus
        self._opened_with = deepcopy(self._deciding_settings())
        self._tokenizer_was_given = tokenizer is not None
        self.text_tokenizer: Tokenizer = corpus.tokenizer
        self.data_sha256 = corpus.data_sha256
        self.train_tokens = corpus.train_tokens
        self.val_names = [source.name for source in corpus.sources]
        self.previews = corpus.previews
        self.leak = corpus.leak
        self.validated_on = corpus.validated_on
        self.val_left_out = corpus.val_left_out
        self.val_overlap = corpus.val_overlap

    def _deciding_settings(self) -> dict[str, Any]:
        """All but those that only say how windows get into batches."""
        names = {each.name for each in fields(DataSettings)} - {"batch_size", "num_workers"}
        return {name: getattr(self, name) for name in names}

    def _has_other_settings(self) -> bool:
        return self._deciding_settings() != self._opened_with

    def _has_other_files(self) -> bool:
        """The Hub is not asked again."""
        assert self._corpus is not None
        listings = self._corpus.listings
        if any(file.is_remote for files in listings.values() for file in files):
            return False
        with warnings.catch_warnings(action="ignore", category=SetupWarning):
            return list_sources(self.weighted_sources()) != listings

    def _is_open_with(self, tokenizer: Tokenizer | None) -> bool:
        if self._corpus is None:
            return False
        if tokenizer is None:
            return not self._tokenizer_was_given
        return tokenizer is self.text_tokenizer or tokenizer.to_dict() == self.text_tokenizer.to_dict()

    def _open_corpus(self) -> Corpus[Any]:
        if self._corpus is None:
            self.prepare_data()
        assert self._corpus is not None
        return self._corpus

    def setup(self, stage: str | None = None) -> None:
        self.prepare_data()
        corpus = self._open_corpus()
        if self.separator is not None:
            corpus.check_separator()
        if self.document_mask and not all(source.is_packed for source in corpus.sources):
            eot_id = self.text_tokenizer.eot_id
            if self.separator is not None or eot_id is None:
                raise UserError(
                    "data.document_mask finds a document's end by the end-of-text token, and there is none. "
                    "Set data.separator to null, and use a tokenizer that has one"
                )
            corpus.check_document_ends(eot_id)
        if stage in (None, "fit"):
            self._begin_fit()
            if self.val_fraction == 1 and any(each.validation is None for each in self.weighted_sources()):
                raise UserError("data.val_fraction is 1, which leaves nothing to train on. Lower it")
            corpus.check_length(self._bound.context_length)

    def _begin_fit(self) -> None:
        """Under a new Trainer, a module that has been trained gets new batches, and a new one the first."""
        if self.trainer is None or self.trainer.global_step > 0 or self._step_start is None:
            return
        self._step_start = None
        run_state = getattr(self.trainer.lightning_module, "run_state", None)
        if run_state is None or not run_state.clock.tokens:
            self._cursor = None

    def _current_corpus(self) -> Corpus[Any]:
        """The corpus of the settings as they are now. They may have been assigned since `setup`."""
        if self._has_other_settings():
            self.prepare_data()
        return self._open_corpus()

    @property
    def document_end(self) -> int | None:
        """What `inputs_and_targets` needs to number a window's documents, or None if there is no mask."""
        eot_id = self.text_tokenizer.eot_id
        if self.document_mask:
            return NO_TOKEN if eot_id is None else eot_id
        return NO_TOKEN if self.document_mask is None and self._open_corpus().is_packed else None

    def record_counts(self) -> RecordCounts:
        """How many chats or prompted records there are, and how many are too long for the context."""
        return self._current_corpus().check_records(self._bound.context_length)

    def share_trained_on(self, trained: "CorpusDataModule") -> float | None:
        """The share of this validation text that is in the other's training text, if that can be told."""
        return self._current_corpus().share_trained_on(trained._current_corpus())

    def bytes_per_token(self) -> float:
        """Of the training text."""
        return self._current_corpus().bytes_per_token

    def filled_share(self) -> float:
        """The share of a training batch that is not padding."""
        return self._current_corpus().filled_share(self._bound.context_length)

    def validation_text_sha256(self) -> str:
        return self._current_corpus().validation_text_sha256()

    def _layout(self) -> Layout:
        binding = self._bound
        return Layout(
            batch_size=self.batch_size,
            context_length=binding.context_length,
            seed=binding.seed,
            rank=self.trainer.global_rank if self.trainer else 0,
            world_size=self.trainer.world_size if self.trainer else 1,
            num_workers=self.num_workers,
            shuffle_buffer=self.shuffle_buffer,
            document_end=self.document_end,
            is_padded=self._open_corpus().is_packed,
        )

    def train_dataloader(self) -> TrainingLoader:
        """Endless batches of `input_ids` and `targets`, from the first that has not been trained on."""
        self.record_counts()  # this refuses records of which most are too long
        self._open_corpus().check_loaders(self._layout())
        self._current_cursor()  # a saved cursor that does not fit is refused here, before any worker starts
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return TrainingLoader(self._training_batches, self.num_workers, pin_memory=on_gpu)

    def _training_batches(self) -> TrainingBatches:
        return TrainingBatches(self._open_corpus(), self._current_cursor(), self._layout())

    def validation_windows(self) -> ValidationWindows:
        context_length = self._bound.context_length
        try:
            windows = self._current_corpus().validation_windows(context_length, self.val_tokens)
        except NothingToScore as reason:
            # `fit` and `compare` ask before they start, and are refused. A user's own Trainer can do without.
            if not isinstance(self.trainer, Trainer) or self.trainer.state.fn != "fit":
                raise
            warn(f"training goes on without validation, since {reason}")
            return ValidationWindows([], [], context_length, None)
        if windows.unknown_characters not in (0, self.unknown_characters):
            note(
                f"the model has no token for {windows.unknown_characters:,} of the characters that it is "
                "validated on. It reads a similar one in their place, and they are not scored"
            )
        self.unknown_characters = windows.unknown_characters
        return windows

    def val_dataloader(self) -> ValidationBatches:
        """Batches of `input_ids`, `targets` (-100 where padded), and each row's `bytes` and `source`."""
        return ValidationBatches(self.validation_windows(), self._layout(), self.text_tokenizer.token_bytes)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Moves the cursor past a training batch. Lightning calls this on using one, not on fetching it."""
        update = batch.pop("cursor", None)
        if self._corpus is None:  # a subclass has brought its own data
            return batch
        self.padding = None
        if self._corpus.is_packed and "stats_mask" in batch:
            self._note_padding(batch)
        trainer = self.trainer
        if isinstance(trainer, Trainer):
            # overfit_batches wants the same batches in every epoch.
            if not trainer.training or trainer.overfit_batches:  # type: ignore[attr-defined]
                return batch
            if self._step_start is None or self._step_start.step != trainer.global_step:
                self._step_start = StepStart(trainer.global_step, self._current_cursor())
        self._cursor = self._corpus.advance(self._current_cursor(), self._layout(), update)
        return batch

    def _note_padding(self, batch: dict[str, torch.Tensor]) -> None:
        self.padding = int((~batch["stats_mask"]).sum())
        arch = getattr(getattr(self.trainer, "lightning_module", None), "arch", None)
        if arch is not None and arch.moe is not None and arch.moe.capacity_factor is not None:
            # Attention is slower with it, but only then does padding take none of an expert's capacity.
            batch["attention_mask"] = batch["stats_mask"]

    def _current_cursor(self) -> Any:
        corpus = self._open_corpus()
        if self._saved_cursors is not None:
            self._cursor = corpus.load_cursor(self._saved_cursors, self._layout())
            self._saved_cursors = None
        if self._cursor is None:
            return corpus.first_cursor(self._layout())
        return self._cursor

    def state_dict(self) -> dict[str, Any]:
        """The cursor after the last whole optimiser step. All processes must call it."""
        if self._corpus is None and self._cursor is None:
            return self._saved_cursors or {}
        cursor = self._current_cursor()
        if self._step_start and self.trainer and self._step_start.step == self.trainer.global_step:
            cursor = self._step_start.cursor  # this step has begun, but has not ended
        return self._open_corpus().save_cursor(cursor, self._layout(), self._gather)

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self._layout().world_size
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        was_streamed = is_stream_cursor(state_dict)
        if was_streamed != self.stream:
            raise UserError(
                f"this run began with data.stream={str(was_streamed).lower()}. Continue it that way"
            )
        if was_streamed:  # a store's cursor fits any files, and loads without them
            self.prepare_data()
            self._open_corpus().check_saved(state_dict, self._layout())
        self._saved_cursors = state_dict
        self._step_start = None
