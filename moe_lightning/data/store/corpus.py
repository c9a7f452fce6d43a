"""A stored corpus: its tokenizer, and each source's training and validation tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np

from moe_lightning.data.cache import fingerprint
from moe_lightning.data.corpus import Corpus, Gather, Layout
from moe_lightning.data.held_out import describe_few_files, warn_if_unrepresentative, warn_of_leak
from moe_lightning.data.previews import Preview, preview_sources
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.sources.mix import WeightedSource, list_sources
from moe_lightning.data.sources.source import Source, SourceFile
from moe_lightning.data.store.bpe import learn_bpe
from moe_lightning.data.store.building import open_store
from moe_lightning.data.store.overlap import describe_overlap, overlap
from moe_lightning.data.store.tokens import Store, TokenRange
from moe_lightning.data.store.topics import describe_other_topic, last_files
from moe_lightning.data.tokenize.tokenizers import CharTokenizer, Tokenizer
from moe_lightning.data.vocabulary import ready_tokenizer
from moe_lightning.data.windows import TrainingWindows, too_short

# Batches are drawn several at a time, since shuffling a thousand windows takes little longer than one.
TOKENS_AT_ONCE = 1 << 17
MAX_BATCHES_AT_ONCE = 32


@dataclass(frozen=True)
class StoredSource:
    name: str
    share: float
    store: Store
    val_store: Store | None  # None if the validation tokens are the end of `store`
    train: TokenRange
    validation: TokenRange


class StoredCorpus(Corpus[int]):
    """Its cursor is the number of the next window, which is the same for every process and any layout."""

    sources: Sequence[StoredSource]

    def __init__(
        self, tokenizer: Tokenizer, sources: list[StoredSource], previews: list[Preview], val_overlap: float
    ) -> None:
        self.tokenizer = tokenizer
        self.sources = sources
        self.previews = previews
        self.val_overlap = val_overlap
        self.leak = describe_overlap(val_overlap)
        self.data_sha256 = _hash_of(sources)
        self.train_tokens = sum(len(source.train) for source in sources)

    def check_length(self, context_length: int) -> None:
        for source in self.sources:
            if len(source.train) <= context_length:
                raise too_short(source.name, context_length)

    def check_loaders(self, layout: Layout) -> None:
        """Any loader can read any window of a store."""

    def first_cursor(self, layout: Layout) -> int:
        return 0

    def batches(self, cursor: int, layout: Layout, worker: int) -> Iterator[tuple[np.ndarray, None]]:
        tokens = [source.train for source in self.sources]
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


def _hash_of(sources: Sequence[StoredSource]) -> str:
    """The hash of the documents. With several stores, it is the hash of their hashes."""
    hashes = []
    for source in sources:
        hashes.append(source.store.counts.data_sha256)
        if source.val_store is not None:
            hashes.append(source.val_store.counts.data_sha256)
    return hashes[0] if len(hashes) == 1 else fingerprint(hashes)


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
    stores = {
        source: open_store(source, files, store_tokenizer, separator, settings.max_tokens)
        for source, files in listings.items()
    }
    if tokenizer is None:
        tokenizer = _char_tokenizer(stores.values(), separator)
    stores = {source: store.in_vocabulary(tokenizer, separator) for source, store in stores.items()}

    sources = []
    for entry in mix:
        source = _stored_source(entry, stores, settings.val_fraction, tokenizer)
        if source.val_store is None and settings.val_fraction < 1:
            _check_held_out_end(source, entry.source, listings[entry.source], settings)
        sources.append(source)
    own_previews = [previews[entry.source] for entry in mix]
    corpus = StoredCorpus(tokenizer, sources, own_previews, _val_overlap(sources, settings))
    warn_of_leak(corpus.leak)
    return corpus


def _char_tokenizer(stores: Iterable[Store], separator: str | None) -> CharTokenizer:
    characters = set(separator or "")
    for store in stores:
        characters.update(store.alphabet or "")
    return CharTokenizer("".join(sorted(characters)), eot=separator is None)


def _stored_source(
    entry: WeightedSource, stores: Mapping[Source, Store], val_fraction: float, tokenizer: Tokenizer
) -> StoredSource:
    store = stores[entry.source]
    if entry.validation is None:
        train, validation = store.split(val_fraction, tokenizer)
        return StoredSource(entry.name, entry.share, store, None, train, validation)
    val_store = stores[entry.validation]
    return StoredSource(entry.name, entry.share, store, val_store, store.tokens, val_store.tokens)


def _check_held_out_end(
    stored: StoredSource, source: Source, files: Sequence[SourceFile], settings: DataSettings
) -> None:
    finding = None
    if settings.max_tokens is None:  # otherwise the store does not end in the last files
        finding = describe_few_files(source, files, last_files(files, settings.val_fraction))
    if finding is None:
        finding = describe_other_topic(stored.train, stored.validation)
    warn_if_unrepresentative(stored.name, finding, "Set --data.val_seed=0 for a sample of all")


def _val_overlap(sources: Sequence[StoredSource], settings: DataSettings) -> float:
    """This is over the whole mix, since one source's validation text may be in another source."""
    separator_bytes = len((settings.separator_text or "").encode())
    trained = []
    validated = []
    for source in sources:
        if source.val_store is None:
            train, validation = source.store.documents.split(settings.val_fraction, separator_bytes)
        else:
            train = source.store.documents
            validation = source.val_store.documents
        trained.append(train)
        validated.append(validation)
    return overlap(trained, validated)
