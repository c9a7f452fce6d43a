"""The interface of a corpus. `store` tokenises it once into the cache, and `stream` while training."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from moe_lightning.data.cache import fingerprint
from moe_lightning.data.held_out.excerpts import TrainedText, ValidationText, share_trained_on
from moe_lightning.data.held_out.leaks import describe_leak
from moe_lightning.data.packing import Documents, RecordCounts, Rows, check_records
from moe_lightning.data.previews import Preview, show_tokens
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.sources.mix import Listings, WeightedSource
from moe_lightning.data.tokenize.marks import MARKED_DTYPE, UNKNOWN, Tokens, ids_of
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.data.windows import ValidationWindows
from moe_lightning.errors import UserError, warn

TOKENS_SEARCHED_AT_ONCE = 1 << 20

Cursor = TypeVar("Cursor")
Gather = Callable[[Any], list[Any]]  # takes this process's value, and returns those of all processes


class NothingToScore(UserError):
    """A source has no text that is not trained on."""


@dataclass(frozen=True)
class Layout:
    """How windows are ordered, put into batches, and shared among processes and their loader workers."""

    batch_size: int
    context_length: int
    seed: int
    rank: int
    world_size: int
    num_workers: int
    shuffle_buffer: int | None
    document_end: int | None  # if batches have `document_ids`, the id that ends a document
    is_padded: bool  # whether any source is packed into rows

    @property
    def loaders_per_process(self) -> int:
        return max(self.num_workers, 1)

    def windows_of(self, batch: int) -> range:
        """The numbers of the windows in a batch of this process."""
        first = (batch * self.world_size + self.rank) * self.batch_size
        return range(first, first + self.batch_size)


@dataclass(frozen=True)
class Validation:
    """What a source is validated on. The shares are of the bytes that would be scored."""

    name: str
    tokens: Tokens
    documents: Documents | None  # if they are packed into rows
    left_out: float = 0.0  # is trained on, and therefore not scored
    overlap: float = 0.0  # is trained on, and scored all the same


def describe_validation(entry: WeightedSource, settings: DataSettings) -> str:
    if settings.is_sampled(entry) or entry.source.sample is not None:
        return f"a sample of {entry.name}"
    validation = entry.validation
    if validation is not None and validation.split is not None:
        return f"the {validation.split} part of {validation.name}"
    if validation is not None:
        return validation.name
    if settings.val_fraction == 1:
        return f"the {entry.source.split} part of {entry.name}" if entry.source.split else entry.name
    return f"the {'start' if settings.stream else 'end'} of {entry.name}"


class CorpusSource(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def share(self) -> float: ...

    @property
    def is_packed(self) -> bool:
        """Whether its training documents go whole into rows."""

    @property
    def validation(self) -> Validation: ...


class Corpus(ABC, Generic[Cursor]):
    """Tokens to train and validate on. A cursor says where a process's next training batch starts.

    Neither a corpus nor a cursor ever changes, so both can be sent to a loader's workers.
    """

    sources: Sequence[CorpusSource]
    data_sha256: str | None = None  # these two are known only if the whole text has been read
    train_tokens: int | None = None
    has_unknown_characters = False  # in the held-out text of a character model

    def __init__(
        self,
        tokenizer: Tokenizer,
        sources: Sequence[CorpusSource],
        previews: list[Preview],
        listings: Listings,
    ) -> None:
        self.listings = listings
        self.tokenizer = tokenizer
        self.sources = sources
        self.previews = [self._with_tokens(number, preview) for number, preview in enumerate(previews)]
        self._training_rows: dict[int, list[Rows | None]] = {}  # by the context's length
        self._validation_rows: dict[int, list[Rows | None]] = {}
        if self.leak is not None:
            warn(f"{self.leak}, so the validation loss rewards memorising. Set data.holdout to sample")

    def _with_tokens(self, source: int, preview: Preview) -> Preview:
        """A template, or labels, may make something else of a record than its text shows."""
        if not self.sources[source].is_packed:
            return preview
        return replace(preview, start=show_tokens(self._first_piece(source), self.tokenizer))

    @property
    def validated_on(self) -> str:
        return ", ".join(source.validation.name for source in self.sources)

    @property
    def val_left_out(self) -> float:
        return sum(source.share * source.validation.left_out for source in self.sources)

    @property
    def val_overlap(self) -> float:
        return sum(source.share * source.validation.overlap for source in self.sources)

    @property
    def leak(self) -> str | None:
        return describe_leak(self.val_overlap)

    @property
    def bytes_per_token(self) -> float:
        """Of the training text."""
        return sum(source.share * self._bytes_per_token(number) for number, source in enumerate(self.sources))

    def filled_share(self, context_length: int) -> float:
        """The share of a training batch that is not padding."""
        pairs = zip(self.sources, self.training_rows(context_length), strict=True)
        return sum(
            source.share * (1 if rows is None else float(rows.sizes.mean()) / rows.width)
            for source, rows in pairs
        )

    def validation_text_sha256(self) -> str:
        """A hash of all validation text, which is the same for every tokenizer that keeps a text as it is.

        A mean over all tokens does not change with the sources' order, or if each text comes twice.
        """
        counts = Counter(self._text_sha256(number) for number in range(len(self.sources)))
        repeats = math.gcd(*counts.values())
        return fingerprint(sorted([digest, count // repeats] for digest, count in counts.items()))

    @property
    def is_packed(self) -> bool:
        return any(source.is_packed or source.validation.documents is not None for source in self.sources)

    def share_trained_on(self, run: "Corpus[Any]") -> float | None:
        """How much of this validation text is in the training text of another corpus, if that can be told."""
        trained = run.trained_text()
        if trained is None:
            return None
        shares = [
            share_trained_on(self.held_out_text(number), trained) for number in range(len(self.sources))
        ]
        return sum(source.share * share for source, share in zip(self.sources, shares, strict=True))

    def training_rows(self, context_length: int) -> list[Rows | None]:
        """Those of each source that is packed."""
        if context_length not in self._training_rows:
            numbers = range(len(self.sources))
            self._training_rows[context_length] = [
                self._pack_training(each, context_length) for each in numbers
            ]
        return self._training_rows[context_length]

    def validation_rows(self, context_length: int) -> list[Rows | None]:
        if context_length not in self._validation_rows:
            self._validation_rows[context_length] = [
                None if each.documents is None else Rows(each.tokens, each.documents, context_length)
                for each in (source.validation for source in self.sources)
            ]
        return self._validation_rows[context_length]

    def check_records(self, context_length: int) -> RecordCounts:
        """Counts the records that are too long, and refuses a source of which most are."""
        counts = RecordCounts()
        both_sides = zip(
            self.training_rows(context_length), self.validation_rows(context_length), strict=True
        )
        for source, sides in zip(self.sources, both_sides, strict=True):
            counts += check_records(source.name, [rows for rows in sides if rows is not None])
        return counts

    def validation_windows(self, context_length: int, limit: int | None) -> ValidationWindows:
        """Refuses a source that has nothing to score."""
        self.check_records(context_length)
        for source in self.sources:
            if len(source.validation.tokens) < 2:
                raise _nothing_to_score(source.validation)
        pairs = zip(self.sources, self.validation_rows(context_length), strict=True)
        tokens = [source.validation.tokens if rows is None else rows for source, rows in pairs]
        windows = ValidationWindows(tokens, [source.share for source in self.sources], context_length, limit)
        if self.has_unknown_characters:
            self._count_unknown_characters(windows)
        unscored = windows.source_without_targets()
        if unscored is not None:
            raise UserError(
                f"the validation windows of {self.sources[unscored].name} hold no answer to score. "
                "Raise data.val_tokens or data.val_fraction, or set data.loss_on to all"
            )
        return windows

    def _count_unknown_characters(self, windows: ValidationWindows) -> None:
        """They are not scored. If they are most of a source, a loss on the rest would say nothing of it."""
        unknown = np.zeros(len(self.sources), np.int64)
        known = np.zeros_like(unknown)
        for number in range(len(windows)):
            source, tokens = windows.marked(number)
            count = np.count_nonzero(tokens[1:].astype(MARKED_DTYPE) & UNKNOWN)
            unknown[source] += count
            known[source] += len(tokens) - 1 - count
        for each, own_unknown, own_known in zip(self.sources, unknown, known, strict=True):
            if own_unknown > own_known:
                share = own_unknown / (own_unknown + own_known)
                raise UserError(
                    f"the model has no token for {share:.0%} of the characters of {each.validation.name}. "
                    "Score it with a model of --data.tokenizer=byte"
                )
        windows.unknown_characters = int(unknown.sum())

    def check_separator(self) -> None:
        """A chat that is seen from its start must begin as the template begins it, as it does in use."""
        if self.tokenizer.chat_template is None or self.tokenizer.eot_id is None:
            return
        for source, preview in zip(self.sources, self.previews, strict=True):
            if source.is_packed and preview.is_chat:
                raise UserError(
                    f"data.separator would stand before each chat of {source.name}, where the chat template "
                    "has none. Set data.separator to null"
                )

    def check_document_ends(self, eot_id: int) -> None:
        """A file of ready tokens may end its documents with another token than the tokenizer does."""
        for number, (source, preview) in enumerate(zip(self.sources, self.previews, strict=True)):
            if "tokens" not in preview.formats:
                continue
            tokens = self._first_tokens(number)
            starts = range(0, len(tokens), TOKENS_SEARCHED_AT_ONCE)
            if not any(eot_id in ids_of(tokens[start : start + TOKENS_SEARCHED_AT_ONCE]) for start in starts):
                raise UserError(
                    f"data.document_mask ends a document at {self.tokenizer.decode([eot_id])}, the "
                    f"tokenizer's end-of-text token, and {source.name} never holds its id, {eot_id}. "
                    "Name the tokenizer that wrote the file, or set data.document_mask to null"
                )

    @abstractmethod
    def trained_text(self) -> Sequence[TrainedText] | None:
        """That of each source, if it can be known."""

    @abstractmethod
    def held_out_text(self, source: int) -> Iterable[ValidationText]:
        """A source's validation text, or a part from all over it."""

    @abstractmethod
    def _text_sha256(self, source: int) -> str:
        """The `TextDigest` of a source's validation text."""

    @abstractmethod
    def _bytes_per_token(self, source: int) -> float: ...

    @abstractmethod
    def _first_piece(self, source: int) -> np.ndarray:
        """The tokens of a source's first document, or of its start."""

    @abstractmethod
    def _first_tokens(self, source: int) -> Tokens:
        """A source's tokens from its start, whichever side they are on: all of them, or a good many."""

    @abstractmethod
    def _pack_training(self, source: int, context_length: int) -> Rows | None: ...

    @abstractmethod
    def check_length(self, context_length: int) -> None:
        """Refuses a source whose training part does not fill a window, or has a character with no token."""

    @abstractmethod
    def check_loaders(self, layout: Layout) -> None:
        """Refuses a source that is too small to give every loader of every process something to read."""

    @abstractmethod
    def first_cursor(self, layout: Layout) -> Cursor:
        """Where a new run starts."""

    @abstractmethod
    def batches(self, cursor: Cursor, layout: Layout, worker: int) -> Iterator[tuple[np.ndarray, str | None]]:
        """One worker's endless batches of [batch_size, context_length + 1] tokens.

        Each comes with the update that `advance` needs to move past it, if it needs one.
        """

    @abstractmethod
    def advance(self, cursor: Cursor, layout: Layout, update: str | None) -> Cursor:
        """The cursor after one more batch."""

    @abstractmethod
    def save_cursor(self, cursor: Cursor, layout: Layout, gather: Gather) -> dict[str, Any]:
        """The cursors of all processes as plain data, for a checkpoint. All processes must call it."""

    @abstractmethod
    def check_saved(self, saved: dict[str, Any], layout: Layout) -> None:
        """Refuses saved cursors that would be wrong for these files and settings."""

    @abstractmethod
    def load_cursor(self, saved: dict[str, Any], layout: Layout) -> Cursor:
        """This process's cursor. It is asked for only once the number of processes is known."""


def _nothing_to_score(validation: Validation) -> NothingToScore:
    if validation.left_out:
        return NothingToScore(
            f"all of {validation.name} is trained on too, so no loss on it would be honest. "
            "Use text that does not repeat itself, or set data.holdout to tail to score it all the same"
        )
    return NothingToScore(
        f"{validation.name} has fewer than 2 tokens to validate on: the text is too short, or only repeats "
        "itself. Use more text, or set data.holdout to tail to score its end all the same"
    )
