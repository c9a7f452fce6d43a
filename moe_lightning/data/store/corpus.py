"""A stored corpus: its tokenizer, and each source's training and validation tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from moe_lightning.data.cache import fingerprint
from moe_lightning.data.corpus import Corpus, Gather, Layout, Validation, describe_validation
from moe_lightning.data.held_out.excerpts import TrainedText, ValidationText, bytes_to_compare
from moe_lightning.data.held_out.exclusion import MOST_LOST
from moe_lightning.data.packing import Rows
from moe_lightning.data.previews import Preview, preview_sources
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.sources.mix import Listings, WeightedSource, list_sources
from moe_lightning.data.sources.source import Source
from moe_lightning.data.store.bpe import learn_bpe
from moe_lightning.data.store.building import open_store
from moe_lightning.data.store.index import Selection, Side, tokens_of_first_piece
from moe_lightning.data.store.mixing import excluded_from_each, own_sample_if_crowded_out
from moe_lightning.data.store.sides import Division, Excluded
from moe_lightning.data.store.tokens import Store
from moe_lightning.data.store.validation import HeldOut
from moe_lightning.data.tokenize.marks import Tokens
from moe_lightning.data.tokenize.tokenizers import CharTokenizer, Tokenizer
from moe_lightning.data.vocabulary import ready_tokenizer
from moe_lightning.data.windows import TrainingWindows, too_short

# Batches are drawn several at a time, since shuffling a thousand windows takes little longer than one.
TOKENS_AT_ONCE = 1 << 17
MAX_BATCHES_AT_ONCE = 32
MEASURED_BYTES = 1 << 19  # of a source's validation text, where its overlap with training is only measured


@dataclass(frozen=True)
class StoredSource:
    name: str
    share: float
    store: Store
    trained: Selection
    train: Tokens
    is_packed: bool
    held_out: HeldOut  # in `store`, or in that of a validation source
    validation: Validation
    text_sha256: str | None  # of the validation text, if it had to be read anyway


class StoredCorpus(Corpus[int]):
    """Its cursor is the number of the next window, which is the same for every process and any layout."""

    sources: Sequence[StoredSource]

    def __init__(
        self,
        tokenizer: Tokenizer,
        sources: list[StoredSource],
        previews: list[Preview],
        listings: Listings,
        data_sha256: str,
    ) -> None:
        super().__init__(tokenizer, sources, previews, listings)
        self.data_sha256 = data_sha256
        self.train_tokens = sum(len(source.train) for source in sources)
        self.has_unknown_characters = any(source.held_out.store.unknown for source in sources)

    def trained_text(self) -> list[TrainedText]:
        return [source.trained for source in self.sources]

    def held_out_text(self, source: int) -> Iterator[ValidationText]:
        return self.sources[source].held_out.texts(MEASURED_BYTES)

    def _text_sha256(self, source: int) -> str:
        return self.sources[source].text_sha256 or self.sources[source].held_out.text_sha256()

    def _bytes_per_token(self, source: int) -> float:
        end = self.sources[source].store.offsets[-1]
        return end.text_bytes / end.tokens

    def _first_piece(self, source: int) -> np.ndarray:
        store = self.sources[source].store
        return store.tokens[: tokens_of_first_piece(store.tokens.path.parent)]

    def _first_tokens(self, source: int) -> Tokens:
        return self.sources[source].store.tokens

    def _pack_training(self, source: int, context_length: int) -> Rows | None:
        stored = self.sources[source]
        return Rows(stored.train, stored.trained.documents(), context_length) if stored.is_packed else None

    def check_length(self, context_length: int) -> None:
        for source in self.sources:
            source.store.check_trainable()
            if len(source.train) <= (1 if source.is_packed else context_length):
                raise too_short(source.name, context_length)

    def check_loaders(self, layout: Layout) -> None:
        """Any loader can read any window of a store."""

    def first_cursor(self, layout: Layout) -> int:
        return 0

    def batches(self, cursor: int, layout: Layout, worker: int) -> Iterator[tuple[np.ndarray, None]]:
        packed = self.training_rows(layout.context_length)
        tokens = [
            source.train if rows is None else rows for source, rows in zip(self.sources, packed, strict=True)
        ]
        shares = [source.share for source in self.sources]
        windows = TrainingWindows(tokens, shares, layout.context_length, layout.seed)
        at_once = TOKENS_AT_ONCE // (layout.batch_size * layout.context_length)
        at_once = max(1, min(at_once, MAX_BATCHES_AT_ONCE))
        own_batches = count(worker, layout.loaders_per_process)  # the loader asks its workers in turn
        while True:
            numbers: list[int] = []
            for batch in islice(own_batches, at_once):
                numbers += [cursor + window for window in layout.windows_of(batch)]
            for rows in np.split(windows.take(numbers), at_once):
                yield rows, None

    def advance(self, cursor: int, layout: Layout, update: str | None) -> int:
        return cursor + layout.batch_size * layout.world_size

    def save_cursor(self, cursor: int, layout: Layout, gather: Gather) -> dict[str, Any]:
        return {"start_window": cursor} if cursor else {}

    def load_cursor(self, saved: dict[str, Any], layout: Layout) -> int:
        return saved.get("start_window", 0)

    def check_saved(self, saved: dict[str, Any], layout: Layout) -> None:
        """A window's number holds for any layout, and it is `data_sha256` that tells of other text."""


def open_corpus(settings: DataSettings, tokenizer: Tokenizer | None = None) -> StoredCorpus:
    """Finds or builds the stores of all sources. A given tokenizer overrides the one in the settings."""
    mix = settings.weighted_sources()
    listings = list_sources(mix)
    previews = preview_sources(listings, use_cache=True)
    if tokenizer is None and settings.tokenizer == "bpe":
        tokenizer = learn_bpe(settings, mix, listings)
    elif tokenizer is None and settings.tokenizer != "char":
        tokenizer = ready_tokenizer(settings)

    # Characters are stored in an order of each store's own, so that one store serves any alphabet.
    separator = settings.separator_text
    store_tokenizer = None if isinstance(tokenizer, CharTokenizer) else tokenizer

    def store_of(source: Source, division: Division) -> Store:
        files = listings[source]
        return open_store(
            source, files, store_tokenizer, separator, settings.max_tokens, division, settings.markers
        )

    sample = Division(settings.sample_seed, settings.val_fraction)
    divisions = [sample if settings.is_sampled(entry) else Division() for entry in mix]
    stores = [store_of(entry.source, division) for entry, division in zip(mix, divisions, strict=True)]
    val_stores = [store_of(entry.validation, Division()) if entry.validation else None for entry in mix]
    if tokenizer is None:
        tokenizer = _char_tokenizer([*stores, *filter(None, val_stores)], separator)

    parts = [
        _split(entry, store, val_store, settings, tokenizer)
        for entry, store, val_store in zip(mix, stores, val_stores, strict=True)
    ]

    def split_without(number: int, excluded: Excluded) -> _Split:
        store = store_of(mix[number].source, replace(divisions[number], excluded=excluded))
        return _split(mix[number], store, val_stores[number], settings, tokenizer)

    sampled = [number for number, entry in enumerate(mix) if settings.is_sampled(entry)]
    without_own = []
    for number in sampled:
        if own := own_sample_if_crowded_out(parts[number].trained, parts[number].held_out):
            part = split_without(number, own)
            if part.trained.text_bytes >= (1 - MOST_LOST) * parts[number].trained.text_bytes:
                parts[number] = part
                without_own.append(number)
    samples = {number: parts[number].held_out for number in sampled}
    excluded_from = excluded_from_each([part.trained for part in parts], samples, without_own)
    for number, excluded in excluded_from.items():
        parts[number] = split_without(number, excluded)

    trained = [part.trained for part in parts if part.trained.stop]
    for other in settings.other_corpora():
        trained += [source.trained for source in open_corpus(other).sources]
    sources = [_stored_source(entry, part, trained, settings) for entry, part in zip(mix, parts, strict=True)]
    in_order = [store for pair in zip(stores, val_stores, strict=True) for store in pair if store is not None]
    own_previews = [previews[entry.source] for entry in mix]
    return StoredCorpus(tokenizer, sources, own_previews, listings, _hash_of(in_order, settings))


def _hash_of(stores: Sequence[Store], settings: DataSettings) -> str:
    """The hash of the documents. With several stores, it is the hash of their hashes."""
    is_legacy = settings.holdout == "legacy"
    hashes = [store.counts.text_sha256 if is_legacy else store.counts.data_sha256 for store in stores]
    return hashes[0] if len(hashes) == 1 else fingerprint(hashes)


def _char_tokenizer(stores: Iterable[Store], separator: str | None) -> CharTokenizer:
    characters = set(separator or "")
    for store in stores:
        characters.update(store.alphabet or "")
    return CharTokenizer("".join(sorted(characters)), eot=separator is None)


class _Split(NamedTuple):
    store: Store
    trained: Selection
    held_out: HeldOut


def _split(
    entry: WeightedSource, store: Store, val_store: Store | None, settings: DataSettings, tokenizer: Tokenizer
) -> _Split:
    store = store.in_vocabulary(tokenizer, settings.separator_text)
    trained = store.side(Side.TRAINING)
    if val_store is not None:
        val_store = val_store.in_vocabulary(tokenizer, settings.separator_text)
        return _Split(store, trained, HeldOut(val_store, val_store.side(Side.TRAINING), tokenizer))
    if settings.is_sampled(entry):
        return _Split(store, trained, HeldOut(store, store.side(Side.HELD_OUT), tokenizer))
    cut, bytes_before_cut = store.start_of_tail(settings.val_fraction, tokenizer)
    if settings.packs(entry.source, store.has_records) and (start := trained.start_of_record_at(cut)) != cut:
        cut = start
        bytes_before_cut = 0
    held_out = HeldOut(store, replace(trained, start=cut), tokenizer, bytes_before_cut)
    return _Split(store, replace(trained, stop=cut), held_out)


def _stored_source(
    entry: WeightedSource, split: _Split, trained: Sequence[Selection], settings: DataSettings
) -> StoredSource:
    """`trained` is over the whole mix, since one source's validation text may be in another source."""
    held_out = split.held_out
    is_packed = settings.packs(entry.validation or entry.source, held_out.store.has_records)
    name = describe_validation(entry, settings)
    left_out = trained if settings.holdout == "sample" else []
    overlap = 0.0
    if trained and not left_out:
        overlap = held_out.overlap(trained, settings.val_bytes or MEASURED_BYTES)
    text_sha256 = None
    if left_out or settings.val_bytes:
        wanted_bytes = settings.val_bytes or bytes_to_compare(settings.val_tokens, entry.share)
        scored = held_out.scored(left_out, wanted_bytes, whole_words=bool(settings.val_bytes))
        documents = scored.documents if is_packed else None
        validation = Validation(name, scored.tokens, documents, scored.left_out, overlap)
        text_sha256 = scored.text_sha256
    else:
        tokens = held_out.store.tokens_of(held_out.selection)
        documents = held_out.selection.documents() if is_packed else None
        validation = Validation(name, tokens, documents, overlap=overlap)
    return StoredSource(
        name=entry.name,
        share=entry.share,
        store=split.store,
        trained=split.trained,
        train=split.store.tokens_of(split.trained),
        is_packed=settings.packs(entry.source, split.store.has_records),
        held_out=held_out,
        validation=validation,
        text_sha256=text_sha256,
    )
