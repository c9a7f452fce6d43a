"""Loads the tokenizer that the settings name, or learns a BPE from the training text."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from moe_lightning.data.cache import cached, entry_folder
from moe_lightning.data.inspection import Listings
from moe_lightning.data.readers.documents import read_source
from moe_lightning.data.readers.ready_tokens import TokenIds, needs_vocabulary
from moe_lightning.data.settings import DataSettings, WeightedSource
from moe_lightning.data.sources.listing import Shard
from moe_lightning.data.store.tokens import no_text, reading_key
from moe_lightning.data.tokenize.tokenizers import (
    ByteTokenizer,
    Tokenizer,
    load_tokenizer,
    tokenizer_from_dict,
    train_bpe,
)
from moe_lightning.errors import UserError, warn

# The trainer holds every distinct word in memory, and merges hardly change beyond this much text.
BPE_SAMPLE_BYTES = 100_000_000


def ready_tokenizer(settings: DataSettings) -> Tokenizer:
    """The tokenizer that the settings name, which must not be one that is learned from the corpus."""
    if settings.tokenizer in ("char", "bpe"):
        raise UserError(
            f"the {settings.tokenizer} tokenizer is learned from the corpus, and data.stream does not "
            "read ahead. Set --data.tokenizer to byte, a Hub name or a tokenizer.json"
        )
    return (
        ByteTokenizer(settings.separator is None)
        if settings.tokenizer == "byte"
        else load_tokenizer(settings.tokenizer)
    )


def names_tokenizer(settings: DataSettings, tokenizer: Tokenizer) -> bool:
    """Whether the settings could have given this tokenizer. A learned one depends on the text too."""
    stored = tokenizer.to_dict()
    if settings.tokenizer == "bpe":
        return stored["kind"] == "subword" and tokenizer.vocab_size <= settings.bpe_vocab_size
    if settings.tokenizer in ("char", "byte"):
        return stored["kind"] == settings.tokenizer
    return ready_tokenizer(settings).to_dict().get("definition") == stored.get("definition")


def learn_bpe(settings: DataSettings, listings: Listings) -> Tokenizer:
    mix = settings.weighted_sources()
    eot = settings.separator is None

    def build(_: object) -> dict[str, Any]:
        texts = (text for each in mix for text in _training_sample(each, listings[each.source], settings))
        return train_bpe(texts, settings.bpe_vocab_size, eot).to_dict()

    sources = [
        [reading_key(each.source, listings[each.source]), each.share, each.validation is None] for each in mix
    ]
    key = [sources, settings.bpe_vocab_size, settings.val_fraction, settings.max_tokens, eot]
    tokenizer = tokenizer_from_dict(cached(entry_folder("bpe", key), build))
    if tokenizer.vocab_size < settings.bpe_vocab_size:
        warn(
            f"the training text yields only {tokenizer.vocab_size:,} of the {settings.bpe_vocab_size:,} "
            "tokens that data.bpe_vocab_size asks for"
        )
    return tokenizer


def _training_sample(entry: WeightedSource, shards: Sequence[Shard], settings: DataSettings) -> Iterator[str]:
    """Text from the start of the source that is sure to lie before its held-out tail."""
    source = entry.source
    trained = 1 if entry.validation else 1 - settings.val_fraction
    if not trained:
        raise UserError("data.val_fraction is 1, which leaves no text to learn bpe from. Lower it")
    # A token is at least a byte, so the first `max_tokens` bytes lie within the prefix.
    enough = min(BPE_SAMPLE_BYTES * entry.share / trained, settings.max_tokens or sys.maxsize)
    size = 0
    with closing(read_source(source, shards, "measuring")) as pieces:
        for text, _, _ in pieces:
            if isinstance(text, TokenIds):
                raise needs_vocabulary(text)
            if (size := size + len(text.encode())) >= enough:
                break
    if not size:
        raise no_text(source)
    left = int(min(size, enough) * trained)
    with closing(read_source(source, shards, "learning bpe from")) as pieces:
        for text, _, _ in pieces:
            data = text.encode()
            yield text if len(data) <= left else data[:left].decode(errors="ignore")
            if (left := left - len(data)) <= 0:
                break
