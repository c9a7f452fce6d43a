"""A stored corpus: its tokenizer, and each source's training and validation tokens."""

from dataclasses import dataclass

from moe_lightning.data.cache import fingerprint
from moe_lightning.data.inspection import Listings, Preview, inspect_sources, list_sources
from moe_lightning.data.settings import DataSettings, WeightedSource
from moe_lightning.data.sources.listing import Source
from moe_lightning.data.sources.remote import Unreachable
from moe_lightning.data.store.coverage import few_files, last_shards, other_topic, warn_of_coverage
from moe_lightning.data.store.overlap import describe_overlap, overlap, warn_of_leak
from moe_lightning.data.store.tokens import Store, TokenRange, document_index, open_store
from moe_lightning.data.tokenize.tokenizers import CharTokenizer, Tokenizer
from moe_lightning.data.tokenize.vocabulary import learn_bpe, ready_tokenizer


@dataclass(frozen=True)
class StoredSource:
    name: str
    share: float
    store: Store
    val_store: Store | None
    train: TokenRange
    validation: TokenRange


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    sources: list[StoredSource]
    previews: list[Preview]  # of each source
    val_overlap: float | None  # None if the text is out of reach, and its store has no index

    @property
    def data_sha256(self) -> str:
        """The hash of the documents; with several stores, the hash of their hashes."""
        stores = [store for source in self.sources for store in (source.store, source.val_store) if store]
        hashes = [store.counts.data_sha256 for store in stores]
        return hashes[0] if len(hashes) == 1 else fingerprint(hashes)


def open_corpus(settings: DataSettings, tokenizer: Tokenizer | None = None) -> Corpus:
    """Find or build the stores of all sources. A given tokenizer overrides the one that the settings name."""
    mix = settings.weighted_sources()
    listings = list_sources(mix)
    previews = inspect_sources(settings, listings)
    if tokenizer is None and settings.tokenizer != "char":
        tokenizer = (
            learn_bpe(settings, listings) if settings.tokenizer == "bpe" else ready_tokenizer(settings)
        )
    separator = settings.separator_text
    writer = None if isinstance(tokenizer, CharTokenizer) else tokenizer
    stores = {
        source: open_store(source, shards, writer, separator, settings.max_tokens)
        for source, shards in listings.items()
    }
    if tokenizer is None:
        characters = set(separator or "").union(*(store.alphabet or "" for store in stores.values()))
        tokenizer = CharTokenizer("".join(sorted(characters)), eot=separator is None)
    stores = {source: store.in_vocabulary(tokenizer, separator) for source, store in stores.items()}
    sources = []
    for each in mix:
        store, val_store = stores[each.source], stores[each.validation] if each.validation else None
        parts = (
            (store.tokens, val_store.tokens) if val_store else store.split(settings.val_fraction, tokenizer)
        )
        sources.append(StoredSource(each.name, each.share, store, val_store, *parts))
        if not val_store and settings.val_fraction < 1:
            shards, tail = listings[each.source], last_shards(listings[each.source], settings.val_fraction)
            finding = few_files(each.source, shards, tail) if settings.max_tokens is None else None
            warn_of_coverage(each.name, finding or other_topic(*parts), stream=False)
    val_overlap = _val_overlap(settings, mix, listings, stores)
    warn_of_leak(describe_overlap(val_overlap))
    return Corpus(tokenizer, sources, [previews[each.source] for each in mix], val_overlap)


def _val_overlap(
    settings: DataSettings, mix: list[WeightedSource], listings: Listings, stores: dict[Source, Store]
) -> float | None:
    """Over the whole mix, since one source's validation text may be in another."""
    try:
        indexes = {
            source: document_index(store, source, listings[source]) for source, store in stores.items()
        }
    except Unreachable:
        return None
    separator_bytes = len((settings.separator_text or "").encode())
    parts = [
        (indexes[each.source], indexes[each.validation])
        if each.validation
        else indexes[each.source].split(settings.val_fraction, separator_bytes)
        for each in mix
    ]
    return overlap(*zip(*parts, strict=True))
