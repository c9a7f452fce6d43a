"""The LightningDataModule: a stored or streamed corpus as training and validation loaders."""

import json
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch.distributed
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import IterableDataset

from moe_lightning.data.cache import fingerprint
from moe_lightning.data.inspection import Preview, check_held_out_heads, inspect_sources, list_sources
from moe_lightning.data.loaders import (
    Layout,
    StoredBatches,
    StreamedBatches,
    TrainingLoader,
    ValidationBatches,
)
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.sources.locations import locate_data
from moe_lightning.data.store.corpus import StoredSource, open_corpus
from moe_lightning.data.store.overlap import describe_overlap
from moe_lightning.data.stream.lanes import DEFAULT_SHUFFLE_BUFFER, from_version_1
from moe_lightning.data.stream.source import StreamedSource, open_stream
from moe_lightning.data.tokenize.encoding import Encoder
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.data.tokenize.vocabulary import names_tokenizer, ready_tokenizer
from moe_lightning.data.windows import TrainingWindows, ValidationWindows, too_short
from moe_lightning.errors import UserError

STATE_VERSION = 2


class Binding(NamedTuple):
    """What the model and the run decide."""

    context_length: int
    seed: int
    tokenizer: Tokenizer | None


class Place(NamedTuple):
    """Where this process's next batch starts: in a store `window`, and in a stream the other two."""

    window: int = 0
    next_lane: int = 0
    lanes: tuple[dict[str, Any], ...] = ()  # the state of each, or none at the start


class CorpusDataModule(DataSettings, LightningDataModule):
    # The constructor is that of DataSettings, which `prepare` parses without importing Lightning.
    __doc__ = DataSettings.__doc__

    text_tokenizer: Tokenizer
    data_sha256: str | None
    train_tokens: int | None
    val_names: list[str]
    previews: list[Preview]
    leak: str | None  # how validation text gets into training

    def __post_init__(self) -> None:
        LightningDataModule.__init__(self)
        DataSettings.__post_init__(self)
        self._binding: Binding | None = None
        self._stored: list[StoredSource] = []
        self._streamed: list[StreamedSource] = []
        self._inherits_tokenizer = False
        self._place = Place()
        self._loaded_buffer: int | None = None  # the shuffle_buffer of a continued stream
        self._step_began: tuple[int, Place] | None = None  # an optimiser step, and the place before it
        self._loaded_processes: list[dict[str, Any]] | None = (
            None  # a stream's places, until the rank is known
        )

    def settings(self) -> dict[str, Any]:
        """As plain data, as under `data` in a config."""
        own = (
            {}
            if type(self) is CorpusDataModule
            else {"class_path": f"{self.__module__}.{type(self).__name__}"}
        )
        return own | locate_data(self.as_dict())

    def bind(self, *, context_length: int, seed: int, tokenizer: Tokenizer | None = None) -> None:
        """Without a Trainer, whose module would give these. A tokenizer overrides the setting."""
        self._binding = Binding(context_length, seed, tokenizer)
        self._stored, self._streamed = [], []

    def keep_rules_of(self, training: Mapping[str, Any]) -> None:
        opened_with = self.rules
        super().keep_rules_of(training)
        if self.rules != opened_with and (self._stored or self._streamed):  # a Trainer opens the data first
            self._stored, self._streamed = [], []
            self.setup("fit")

    @property
    def _bound(self) -> Binding:
        module: Any = getattr(self.trainer, "lightning_module", None)
        modules_tokenizer = getattr(module, "tokenizer", None)  # a trained module must keep its own
        if not isinstance(modules_tokenizer, Tokenizer):
            modules_tokenizer = None
        if self._binding is not None:
            return self._binding._replace(tokenizer=self._binding.tokenizer or modules_tokenizer)
        if not hasattr(module, "arch"):
            raise UserError(
                "without a Trainer and a LanguageModelModule, first call bind(context_length=..., seed=...) "
                "on the CorpusDataModule"
            )
        return Binding(module.arch.context_length, module.seed, modules_tokenizer)

    def _is_open_with(self, tokenizer: Tokenizer | None) -> bool:
        if not (self._stored or self._streamed):
            return False
        if tokenizer is None:
            return not self._inherits_tokenizer
        return tokenizer is self.text_tokenizer or tokenizer.to_dict() == self.text_tokenizer.to_dict()

    def prepare_data(self) -> None:
        """Build the stores, or open the streams. Every process may call it: one builds, the others wait."""
        tokenizer = self._bound.tokenizer
        if self._is_open_with(tokenizer):
            return
        self._inherits_tokenizer = tokenizer is not None
        is_modules = tokenizer is not None and not (self._binding and self._binding.tokenizer)
        if is_modules and self.tokenizer != DataSettings.tokenizer and not names_tokenizer(self, tokenizer):  # type: ignore[arg-type]
            raise UserError(
                f"data.tokenizer={self.tokenizer} is not what the module was trained with. Leave it out"
            )
        if self.stream:
            self.text_tokenizer = tokenizer or ready_tokenizer(self)
            mix = self.weighted_sources()
            previews = inspect_sources(self, listings := list_sources(mix))
            self.previews = [previews[each.source] for each in mix]
            encoder = Encoder(self.text_tokenizer, self.separator_text)
            self._streamed = [open_stream(entry, self, encoder) for entry in mix]
            self.leak = check_held_out_heads(mix, listings, [each.start.shard for each in self._streamed])
            self.data_sha256 = self.train_tokens = None
        else:
            corpus = open_corpus(self, tokenizer)
            self.text_tokenizer, self.data_sha256, self._stored = (
                corpus.tokenizer,
                corpus.data_sha256,
                corpus.sources,
            )
            self.previews, self.leak = corpus.previews, describe_overlap(corpus.val_overlap)
            self.train_tokens = sum(len(source.train) for source in corpus.sources)
        self.val_names = [source.name for source in self._stored or self._streamed]

    def setup(self, stage: str | None = None) -> None:
        self.prepare_data()
        context_length = self._bound.context_length
        if self.document_mask and (self.separator is not None or self.text_tokenizer.eot_id is None):
            raise UserError(
                "data.document_mask finds a document's end by the end-of-text token, and there is none. "
                "Set data.separator to null, and use a tokenizer that has one"
            )
        if stage in (None, "fit"):
            if self.trainer is not None and self.trainer.global_step == 0 and self._step_began is not None:
                # Another Trainer has used this DataModule.
                self._place, self._step_began, self._loaded_buffer = Place(), None, None
            if self.val_fraction == 1 and any(each.validation is None for each in self.weighted_sources()):
                raise UserError("data.val_fraction is 1, which leaves nothing to train on. Lower it")
            for source in self._stored:
                if len(source.train) <= context_length:
                    raise too_short(source.name, context_length)
            for stream in self._streamed:
                stream.check_length(Encoder(self.text_tokenizer, self.separator_text), context_length)
        for each in self._stored or self._streamed:
            if len(each.validation) < 2:
                raise UserError(f"{each.name} has fewer than 2 tokens to validate on. Use more text")
        if (unscored := self.validation_windows().source_without_targets()) is not None:
            raise UserError(
                f"the validation windows of {self.val_names[unscored]} hold no answer to score. "
                "Raise data.val_tokens or data.val_fraction, or set data.loss_on to all"
            )

    def windows_per_step(self, trainer: Trainer) -> int:
        return self.batch_size * trainer.accumulate_grad_batches * trainer.world_size

    def _layout(self) -> Layout:
        rank, world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        document_end = self.text_tokenizer.eot_id if self.document_mask else None
        return Layout(self.batch_size, self._bound.context_length, rank, world_size, document_end)

    def train_dataloader(self) -> TrainingLoader:
        """Endless batches of `input_ids` and `targets`, from the first that has not been trained on."""
        for source in self._streamed:
            source.check_lanes(self._layout().world_size * max(self.num_workers, 1))
        self._current_place()
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return TrainingLoader(self._training_batches, self.num_workers, pin_memory=on_gpu)

    def _training_batches(self) -> IterableDataset:
        layout, place = self._layout(), self._current_place()
        if self.stream:
            encoder = Encoder(self.text_tokenizer, self.separator_text)
            order = self._bound.seed, self._buffer_tokens
            return StreamedBatches(
                self._streamed, encoder, layout, *order, place.next_lane, self._lanes(place)
            )
        parts, shares = [source.train for source in self._stored], [source.share for source in self._stored]
        windows = TrainingWindows(parts, shares, layout.context_length, self._bound.seed)
        return StoredBatches(windows, layout, place.window)

    def validation_windows(self) -> ValidationWindows:
        sources = self._stored or self._streamed
        parts, shares = [source.validation for source in sources], [source.share for source in sources]
        return ValidationWindows(parts, shares, self._bound.context_length, self.val_tokens)

    def val_dataloader(self) -> ValidationBatches:
        """Batches of `input_ids`, `targets` (-100 where padded), and each row's `bytes` and `source`."""
        return ValidationBatches(self.validation_windows(), self._layout(), self.text_tokenizer.token_bytes)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Move past a training batch. Lightning calls this on using a batch, not on fetching it."""
        cursor, place, trainer = batch.pop("cursor", None), self._current_place(), self.trainer
        if isinstance(trainer, Trainer):
            # overfit_batches wants the same batches in every epoch.
            if not trainer.training or trainer.overfit_batches:  # type: ignore[attr-defined]
                return batch
            if self._step_began is None or self._step_began[0] != trainer.global_step:
                self._step_began = trainer.global_step, place
        if cursor is None:
            self._place = Place(place.window + self.batch_size * self._layout().world_size)
        else:
            (lane, state), lanes = json.loads(cursor), self._lanes(place)
            lanes[lane] = state
            self._place = Place(next_lane=(lane + 1) % len(lanes), lanes=tuple(lanes))
        return batch

    @property
    def _buffer_tokens(self) -> int:
        chosen = self._loaded_buffer if self.shuffle_buffer is None else self.shuffle_buffer
        default = DEFAULT_SHUFFLE_BUFFER if self.rules > 1 else 0  # a study's runs must all be fed alike
        return default if chosen is None else chosen

    def _lanes(self, place: Place) -> list[dict[str, Any]]:
        return list(place.lanes) or [{} for _ in range(max(self.num_workers, 1))]

    def _current_place(self) -> Place:
        if (processes := self._loaded_processes) is not None:
            layout = self._layout()
            if len(processes) != layout.world_size:
                raise UserError(
                    f"this run streamed its data to {len(processes)} process(es), and cannot continue with "
                    f"{layout.world_size}. Set trainer.devices and trainer.num_nodes as they were"
                )
            own = deepcopy(processes[layout.rank])
            self._place, self._loaded_processes = Place(0, own["next_lane"], tuple(own["lanes"])), None
        return self._place

    def _stream_files(self) -> str:
        """A stream has no hash of its text, but a cursor is surely wrong in files of other sizes."""
        return fingerprint([[shard.size for shard in source.shards] for source in self._streamed])

    def state_dict(self) -> dict[str, Any]:
        """The place after the last whole optimiser step. All processes must call it."""
        place = self._current_place()
        if self._step_began is not None and self.trainer and self._step_began[0] == self.trainer.global_step:
            place = self._step_began[1]
        if not self.stream:
            return {"start_window": place.window} if place.window else {}
        processes = [{"next_lane": place.next_lane, "lanes": self._lanes(place)}] * self._layout().world_size
        if len(processes) > 1:
            torch.distributed.all_gather_object(processes, processes[0])
        files = self._stream_files()
        return {
            "version": STATE_VERSION,
            "num_workers": self.num_workers,
            "shuffle_buffer": self._buffer_tokens,
            "files": files,
            "heads": [source.head for source in self._streamed],
            "processes": processes,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.stream != ("processes" in state_dict):
            raise UserError(
                f"this run began with data.stream={str(not self.stream).lower()}. Continue it that way"
            )
        self._place, self._step_began = Place(state_dict.get("start_window", 0)), None
        if not self.stream:
            return
        if state_dict.get("version") == 1:
            processes = [
                {**each, "lanes": list(map(from_version_1, each["lanes"]))}
                for each in state_dict["processes"]
            ]
            state_dict = {**state_dict, "version": 2, "shuffle_buffer": 0, "processes": processes}
        if state_dict.get("version") != STATE_VERSION:
            raise UserError(
                f"cannot read a stream's cursor of version {state_dict.get('version')}. Upgrade moe-lightning"
            )
        for name in ("num_workers", "shuffle_buffer"):
            if getattr(self, name) not in (None, state_dict[name]):
                raise UserError(
                    f"this run streamed its data with data.{name}={state_dict[name]}, and cannot "
                    f"continue with {getattr(self, name)}. Set it as it was"
                )
        self.prepare_data()
        heads = [source.head for source in self._streamed]  # which version 1 did not keep
        if state_dict["files"] != self._stream_files() or state_dict.get("heads", heads) != heads:
            raise UserError(
                "the files of data.source have changed since this run streamed them. "
                "Restore them, or start a new run"
            )
        self._loaded_processes, self._loaded_buffer = state_dict["processes"], state_dict["shuffle_buffer"]
