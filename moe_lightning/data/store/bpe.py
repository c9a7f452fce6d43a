"""Learns a BPE from the training part of a corpus, and keeps it in the cache."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from moe_lightning.data.cache import cached, entry_folder
from moe_lightning.data.held_out.calibration import sampler_for
from moe_lightning.data.held_out.cutting import without
from moe_lightning.data.readers.documents import read_source
from moe_lightning.data.readers.pieces import Piece
from moe_lightning.data.readers.ready_tokens import TokenIds, needs_vocabulary
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.sources.mix import Listings, WeightedSource
from moe_lightning.data.sources.source import Source, SourceFile, no_text, reading_key
from moe_lightning.data.tokenize.encoding import in_batches
from moe_lightning.data.tokenize.tokenizers import Tokenizer, tokenizer_from_dict, train_bpe
from moe_lightning.errors import UserError, warn

# The trainer holds every distinct word in memory, and merges hardly change beyond this much text.
BPE_SAMPLE_BYTES = 100_000_000


def learn_bpe(settings: DataSettings, mix: Sequence[WeightedSource], listings: Listings) -> Tokenizer:
    eot = settings.separator is None

    def build(_: Path) -> dict[str, Any]:
        texts = (text for entry in mix for text in _training_sample(entry, listings[entry.source], settings))
        return train_bpe(texts, settings.bpe_vocab_size, eot).to_dict()

    sources = [
        [reading_key(entry.source, listings[entry.source]), entry.share, entry.validation is None]
        for entry in mix
    ]
    key = [sources, settings.bpe_vocab_size, settings.val_fraction, settings.max_tokens, eot]
    key += [settings.holdout, settings.val_seed]
    tokenizer = tokenizer_from_dict(cached(entry_folder("bpe", key), build))
    if tokenizer.vocab_size < settings.bpe_vocab_size:
        warn(
            f"the training text yields only {tokenizer.vocab_size:,} of the {settings.bpe_vocab_size:,} "
            "tokens that data.bpe_vocab_size asks for"
        )
    return tokenizer


def _training_sample(
    entry: WeightedSource, files: Sequence[SourceFile], settings: DataSettings
) -> Iterator[str]:
    """Text from the start of the source that is sure not to be held out."""
    train_fraction = 1 if entry.validation else 1 - settings.val_fraction
    if train_fraction == 0:
        raise UserError("data.val_fraction is 1, which leaves no text to learn bpe from. Lower it")
    limit = BPE_SAMPLE_BYTES * entry.share / train_fraction
    if settings.max_tokens is not None:  # a token is at least a byte, so this many bytes lie in the store
        limit = min(limit, settings.max_tokens)
    remaining = int(_measure(entry.source, files, limit) * train_fraction)
    with closing(read_source(entry.source, files, "learning bpe from")) as read:
        for piece in _without_sample(read, settings) if settings.is_sampled(entry) else read:
            data = piece.text.encode()
            if len(data) >= remaining:
                yield data[:remaining].decode(errors="ignore")
                return
            yield piece.text
            remaining -= len(data)


def _without_sample(read: Iterator[Piece], settings: DataSettings) -> Iterator[Piece]:
    sampler, pieces = sampler_for(read, settings.sample_seed, settings.val_fraction, settings.max_tokens)
    for batch in in_batches(pieces):
        sampled = sampler.spans(batch)
        for number, piece in enumerate(batch):
            yield without(piece, sampled[number]) if number in sampled else piece


def _measure(source: Source, files: Sequence[SourceFile], limit: float) -> float:
    """The bytes of text in the source, or `limit` if there are more."""
    size = 0
    with closing(read_source(source, files, "measuring")) as pieces:
        for piece in pieces:
            if isinstance(piece.structure, TokenIds):
                raise needs_vocabulary(piece.structure)
            size += len(piece.text.encode())
            if size >= limit:
                return limit
    if size == 0:
        raise no_text(source)
    return size
