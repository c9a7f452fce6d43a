"""Decides what the streams of a mix are validated on, from as much of their files as is read ahead."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_intdigest

from moe_lightning.data.corpus import Validation, describe_validation
from moe_lightning.data.held_out.calibration import LOOK_AHEAD, fit_sampler, read_ahead
from moe_lightning.data.held_out.cutting import cut_out, is_record, without
from moe_lightning.data.held_out.excerpts import (
    Excerpt,
    ValidationText,
    in_chunks,
    share_trained_on,
    text_of,
)
from moe_lightning.data.held_out.exclusion import EXCLUDED_BYTES, MOST_LOST, Exclusion, is_crowded_out
from moe_lightning.data.held_out.fingerprints import BREAK, block_hashes, fingerprints
from moe_lightning.data.packing import Documents
from moe_lightning.data.readers.chats import Span
from moe_lightning.data.readers.documents import read_file
from moe_lightning.data.readers.pieces import Piece
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.sources.mix import Listings, WeightedSource
from moe_lightning.data.sources.source import Source, SourceFile, no_text
from moe_lightning.data.stream.source import Position, SourceReader, StreamedSource, encoded, tokenized
from moe_lightning.data.tokenize.encoding import Encoder
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.data.windows import random_bits
from moe_lightning.errors import UserError

# The look-ahead is shared among at least this many files, if there are as many.
LOCAL_FILES_AHEAD = 64
REMOTE_FILES_AHEAD = 4  # opening one may fetch megabytes
# This many times `val_tokens` are read of a validation source. Its windows spread over that, as in a store.
VALIDATION_READ_FACTOR = 16


@dataclass(frozen=True)
class TextInMemory:
    """Training text that has been read ahead."""

    pieces: Sequence[Piece]

    @cached_property
    def _texts(self) -> list[bytes]:
        return [piece.text.encode() for piece in self.pieces]

    def hashes(self) -> Iterator[np.ndarray]:
        yield np.fromiter(map(xxh3_64_intdigest, self._texts), np.uint64)

    def fingerprints(self) -> Iterator[np.ndarray]:
        pairs = zip(self._texts, self.pieces, strict=True)
        yield fingerprints(
            block_hashes(b"".join([text + BREAK * piece.ends_document for text, piece in pairs]))
        )


@dataclass(frozen=True)
class _Split:
    """A source's two sides, before those of the mix are compared."""

    reader: SourceReader
    trained: TextInMemory
    held_out: list[ValidationText]
    sampled: dict[int, list[Span]]  # what was held out of each piece, by its hash


def open_sources(
    mix: Sequence[WeightedSource], listings: Listings, settings: DataSettings, tokenizer: Tokenizer
) -> list[StreamedSource]:
    splits = [_split(entry, listings, settings, tokenizer) for entry in mix]
    trained = [split.trained for split in splits]
    scored = [split.held_out for split in splits]
    exclusion = None
    if settings.holdout == "sample":
        pairs = zip(mix, splits, strict=True)
        scored = [_without_shared(split, trained, settings.is_sampled(entry)) for entry, split in pairs]
        sampled = {key: spans for split in splits for key, spans in split.sampled.items()}
        if any(each.pieces for each in trained):
            exclusion = Exclusion([text for texts in scored for text in texts], sampled)

    sources = []
    for entry, split, texts in zip(mix, splits, scored, strict=True):
        is_packed = settings.packs(entry.source, any(map(is_record, split.trained.pieces)))
        reader = replace(
            split.reader,
            exclusion=exclusion,
            refuses_records=not is_packed and settings.packs(entry.source, has_records=True),
        )
        validation = _validation(entry, split.held_out, texts, trained, settings)
        margin = 100 * len(validation.tokens)
        if settings.holdout == "sample":  # a sample is taken from many files alike
            margin = sum(len(text.text) for text in split.held_out) if settings.is_sampled(entry) else 0
        sources.append(StreamedSource(entry.name, entry.share, reader, is_packed, validation, texts, margin))
    return sources


def _without_shared(split: _Split, trained: Sequence[TextInMemory], is_sampled: bool) -> list[ValidationText]:
    """Whatever this leaves to score is then taken out of all training text, also beyond the look-ahead."""
    in_mix = [text.without_shared(trained) for text in split.held_out]
    if not is_sampled:
        return in_mix
    alone = in_mix if len(trained) == 1 else [text.without_shared([split.trained]) for text in split.held_out]
    if _gives_up_own_copies(split, alone):
        return split.held_out
    return alone if is_crowded_out(alone, in_mix) else in_mix


def _gives_up_own_copies(split: _Split, scored: Sequence[ValidationText]) -> bool:
    """Whether the source's training text has most of its sample, and can do without that."""
    held_out_bytes = sum(text.scored_bytes for text in split.held_out)
    if sum(text.scored_bytes for text in scored) >= (1 - MOST_LOST) * held_out_bytes:
        return False
    exclusion = Exclusion(split.held_out, {})
    pieces = split.trained.pieces
    kept = sum(len(without(piece, exclusion.spans(piece, None)).text) for piece in pieces)
    return kept >= (1 - MOST_LOST) * sum(len(piece.text) for piece in pieces)


def _validation(
    entry: WeightedSource,
    held_out: Sequence[ValidationText],
    scored: Sequence[ValidationText],
    trained: Sequence[TextInMemory],
    settings: DataSettings,
) -> Validation:
    name = describe_validation(entry, settings)
    if settings.holdout == "sample":
        parts = [text.scored_excerpts() for text in scored]
        held_out_bytes = sum(text.scored_bytes for text in held_out)
        left_out = (held_out_bytes - sum(text.scored_bytes for text in scored)) / max(held_out_bytes, 1)
        overlap = 0.0
    else:
        parts = [(text.tokens, text.excerpts) for text in held_out]
        left_out = 0.0
        overlap = share_trained_on(held_out, trained)
    tokens = np.concatenate([np.empty(0, np.uint8), *(tokens for tokens, _ in parts)])
    documents = Documents.end_to_end([documents for _, documents in parts])
    is_packed = settings.packs(entry.validation or entry.source, bool(documents.is_record.any()))
    return Validation(name, tokens, documents if is_packed else None, left_out, overlap)


def _split(entry: WeightedSource, listings: Listings, settings: DataSettings, tokenizer: Tokenizer) -> _Split:
    reader = SourceReader(entry.source, listings[entry.source])
    if settings.is_sampled(entry):
        return _sample(reader, settings, tokenizer)
    wanted = math.inf
    if settings.val_tokens is not None:
        wanted = max(round(settings.val_tokens * entry.share), 1) + 1  # the first token is no target
    if entry.validation is not None:
        whole = SourceReader(entry.validation, listings[entry.validation])
        excerpts, _ = _start_of(whole, tokenizer, wanted * VALIDATION_READ_FACTOR, 1, settings)
        ahead, _ = look_ahead(reader.source, reader.files)
    else:
        if settings.val_tokens is None and settings.val_fraction < 1:
            raise UserError(
                "a stream's length is unknown, so a fraction of it cannot be held out. "
                "Set data.val_tokens, or data.val_source"
            )
        excerpts, start = _start_of(reader, tokenizer, wanted, settings.val_fraction, settings)
        reader = replace(reader, start=start)
        ahead = []
        if settings.val_fraction < 1:
            ahead, _ = look_ahead(reader.source, reader.files[start.file :], start.piece)
        if start.token:  # the piece in which training begins is partly held out
            ahead[:1] = [
                without(each, [(0, len(excerpts[-1].text))]) for each in ahead[:1] if not is_record(each)
            ]
    return _Split(reader, TextInMemory(ahead), list(in_chunks(excerpts, tokenizer)), {})


def look_ahead(source: Source, files: Sequence[SourceFile], skipped: int = 0) -> tuple[list[Piece], bool]:
    """The first pieces of files from all over the source, in its order, and whether they are all of it.

    So many pieces of the first file are `skipped`.
    """
    spread = REMOTE_FILES_AHEAD if files[0].is_remote else LOCAL_FILES_AHEAD
    sharing = min(len(files), spread) if sum(file.size for file in files) > LOOK_AHEAD else 1
    order = random_bits(np.zeros(1, np.uint64), np.arange(len(files), dtype=np.uint64)).argsort().tolist()
    order.remove(0)
    found: dict[int, list[Piece]] = {}
    size = 0
    is_all = True
    for number in [0, *order]:
        if size >= LOOK_AHEAD or (files[0].is_remote and len(found) == spread):
            is_all = False
            break
        with closing(read_file(source, files[number])) as pieces:
            ahead, has_ended = read_ahead(pieces, LOOK_AHEAD / sharing)
        size += sum(len(piece.text) for piece in ahead)
        is_all = is_all and has_ended
        if number == 0:
            ahead = ahead[skipped:]
        found[number] = [piece for piece in ahead if piece.text]
    return [piece for number in sorted(found) for piece in found[number]], is_all


def _sample(reader: SourceReader, settings: DataSettings, tokenizer: Tokenizer) -> _Split:
    """The sample does not depend on `val_tokens`, so that `validate` may raise that later."""
    ahead, is_all = look_ahead(reader.source, reader.files)
    size = sum(len(piece.text) for piece in ahead)
    if size == 0:
        raise no_text(reader.source)
    whole_size = size if is_all else max(size, sum(file.size for file in reader.files))
    fraction = min(settings.val_fraction * whole_size, EXCLUDED_BYTES) / size
    if not is_all:  # the rest of what was read ahead shows what is boilerplate
        fraction = min(fraction, 0.5)
    sampler = fit_sampler(ahead, settings.sample_seed, fraction)
    trained: list[Piece] = []
    held_out: list[Piece] = []
    sampled = {}
    spans_of = sampler.spans(ahead)
    for number, piece in enumerate(ahead):
        spans = spans_of.get(number)
        if not spans:
            trained.append(piece)
            continue
        sampled[xxh3_64_intdigest(piece.text.encode())] = spans
        for part, is_held_out in cut_out(piece, spans):
            (held_out if is_held_out else trained).append(part)
    encoder = Encoder(tokenizer, settings.separator_text, settings.markers)
    excerpts = (
        Excerpt.of(part, tokens, tokenizer, runs_on=False) for part, tokens in encoded(held_out, encoder)
    )
    return _Split(reader, TextInMemory(trained), list(in_chunks(excerpts, tokenizer)), sampled)


def _start_of(
    reader: SourceReader, tokenizer: Tokenizer, wanted: float, max_fraction: float, settings: DataSettings
) -> tuple[list[Excerpt], Position]:
    """The first `wanted` tokens, but at most `max_fraction` of all, and where training may begin."""
    encoder = Encoder(tokenizer, settings.separator_text, settings.markers)
    positions = []
    excerpts = []
    tokens_read = 0
    for position, piece, tokens in tokenized(reader.pieces(Position()), encoder):
        positions.append(position)
        excerpts.append(Excerpt.of(piece, tokens, tokenizer, not piece.ends_document))
        tokens_read += len(tokens)
        if tokens_read * max_fraction >= wanted:
            break
    if tokens_read == 0:
        raise no_text(reader.source)
    held_out = int(min(wanted, tokens_read * max_fraction))
    held_out = min(max(held_out, 2), tokens_read)

    ends = np.cumsum([len(each.tokens) for each in excerpts])
    last = int(np.searchsorted(ends, held_out))
    after_last = replace(positions[last], piece=positions[last].piece + 1)
    if ends[last] == held_out or (
        excerpts[last].is_record and settings.packs(reader.source, has_records=True)
    ):
        return excerpts[: last + 1], after_last
    tokens = excerpts[last].tokens[: held_out - int(ends[last])]
    text = text_of(tokens, tokenizer, excerpts[last].is_ids)
    kept = [*excerpts[:last], excerpts[last]._replace(tokens=tokens, text=text)]
    # The rest of the last piece is not trained on either, unless that is most of the text.
    if ends[last] <= min(2 * held_out, tokens_read - 1):
        return kept, after_last
    return kept, replace(positions[last], token=len(tokens))
