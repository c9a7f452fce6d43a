"""Finds a source's store in the cache, or builds it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from moe_lightning.data.cache import cached_with_warnings, entry_folder
from moe_lightning.data.held_out.cutting import is_record
from moe_lightning.data.held_out.excerpts import text_of
from moe_lightning.data.held_out.fingerprints import BREAK
from moe_lightning.data.readers.documents import read_source
from moe_lightning.data.readers.pieces import Piece
from moe_lightning.data.readers.ready_tokens import TokenIds
from moe_lightning.data.sources.source import Source, SourceFile, no_text, reading_key
from moe_lightning.data.store.counts import DocumentCounter, in_utf8
from moe_lightning.data.store.index import ENTRY, IndexWriter, Side
from moe_lightning.data.store.journal import Journal, kept_until_done
from moe_lightning.data.store.sides import Division, Sides
from moe_lightning.data.store.tokens import TOKENS_FILE, Offset, Store
from moe_lightning.data.tokenize.alphabet import GrowingAlphabet
from moe_lightning.data.tokenize.encoding import Encoder, in_batches, is_plain
from moe_lightning.data.tokenize.marks import ids_of, is_scored
from moe_lightning.data.tokenize.tokenizers import SubwordTokenizer, Tokenizer
from moe_lightning.errors import warn

TOKENS_BETWEEN_OFFSETS = 1 << 20
PROBED_BYTES = 1 << 14


def open_store(
    source: Source,
    files: Sequence[SourceFile],
    tokenizer: Tokenizer | None,
    separator: str | None,
    max_tokens: int | None,
    division: Division,
    markers: str | None = None,
) -> Store:
    """The store of these files, built now if the cache lacks it. Without a tokenizer it holds characters."""
    stored_tokenizer = None if tokenizer is None else tokenizer.to_dict()
    key = [reading_key(source, files), stored_tokenizer, separator, max_tokens, division.key(), markers]
    folder = entry_folder("tokens", key)

    def build(partial: Path) -> dict[str, Any]:
        encoder = Encoder(tokenizer or GrowingAlphabet(), separator, markers)
        with kept_until_done(partial.with_suffix(".progress")) as progress:
            return _build(partial, source, files, encoder, max_tokens, division, progress)

    return Store.from_entry(source.name, folder, cached_with_warnings(folder, build))


def _build(
    folder: Path,
    source: Source,
    files: Sequence[SourceFile],
    encoder: Encoder,
    max_tokens: int | None,
    division: Division,
    progress: Path,
) -> dict[str, Any]:
    journal = Journal(encoder, progress)
    writer = _StoreWriter(folder, encoder)
    with closing(read_source(source, files, "tokenising", downloads=progress)) as read:
        divider, pieces = division.begin(read, max_tokens)
        for undivided in in_batches(pieces):
            batch, sides = divider.divide(undivided)
            if writer.tokens == 0 and encoder.separator is not None:
                batch = _without_first_separator(batch)
            tokens, lengths = journal.encode(batch)
            if max_tokens is not None and writer.tokens + len(tokens) >= max_tokens:
                tokens = tokens[: max_tokens - writer.tokens]
                batch = _pieces_of_prefix(batch, tokens, lengths, encoder)
                ends = lengths.cumsum()[: len(batch)]
                ends[-1:] = len(tokens)
                writer.add(batch, sides, tokens, np.diff(ends, prepend=0))
                break
            writer.add(batch, sides, tokens, lengths)
    return writer.finish(source) | {"dropped_by_template": journal.share_left_out}


def _without_first_separator(batch: list[Piece]) -> list[Piece]:
    """The first document is not said to start, since nothing separates it from an earlier one."""
    first = next((number for number, piece in enumerate(batch) if piece.text), 0)
    return [*batch[:first], replace(batch[first], starts_document=False), *batch[first + 1 :]]


class _StoreWriter:
    """Writes the tokens and the index, and counts what `Store.from_entry` needs."""

    def __init__(self, folder: Path, encoder: Encoder) -> None:
        self.path = folder / TOKENS_FILE
        self.tokenizer = encoder.tokenizer
        self.marks_plain_text = encoder.marks_plain_text
        self.reads_markers = encoder.markers == "tokens"  # they then stand for no bytes
        self.counter = DocumentCounter(encoder.separator)
        self.index = IndexWriter(folder)
        self.dtype: np.dtype = np.dtype(np.uint8)
        self.offsets = [Offset(0, 0)]
        self.tokens = 0
        self.text_bytes = 0  # that the tokens stand for
        self.unscored = 0
        self.highest_id = 0
        self.is_all_plain = True
        self.has_records = False
        self._alters_text: bool | None = None

    def add(self, pieces: list[Piece], sides: Sides, tokens: np.ndarray, lengths: np.ndarray) -> None:
        self.is_all_plain = self.is_all_plain and is_plain(pieces)
        encoded = in_utf8(pieces)
        text = self.counter.add(pieces, encoded)
        entries = self._entries(pieces, sides, lengths)
        self.index.add_entries(entries, encoded)
        self.index.add_training_text(self._training_text(entries, text, tokens))
        self.dtype = _append(self.path, self.dtype, tokens)

        ids = tokens
        if self.marks_plain_text or not self.is_all_plain:
            self.unscored += int(np.count_nonzero(~is_scored(tokens)))
            ids = ids_of(tokens)
        if len(ids) and self.tokens >= self.offsets[-1].tokens + TOKENS_BETWEEN_OFFSETS:
            self.offsets.append(Offset(self.tokens, self.text_bytes))
        self.tokens += len(ids)
        self.highest_id = max(self.highest_id, int(ids.max(initial=0)))
        if self.is_all_plain and not isinstance(self.tokenizer, SubwordTokenizer):
            self.text_bytes = self.counter.bytes_with_separators  # the tokens stand for exactly the text
        else:
            self.text_bytes += int(self.tokenizer.token_bytes.take(ids).sum())

    def _entries(self, pieces: list[Piece], sides: Sides, lengths: np.ndarray) -> np.ndarray:
        """Those of the pieces that are not empty."""
        entries = np.zeros(len(pieces), ENTRY)
        entries["start"] = self.tokens + lengths.cumsum() - lengths
        entries["tokens"] = lengths
        numbers = [number for number in sides if number < len(pieces)]
        entries["side"][numbers] = [sides[number] for number in numbers]
        if not self.is_all_plain:
            entries["is_record"] = [is_record(piece) for piece in pieces]
            entries["is_ids"] = [isinstance(piece.structure, TokenIds) for piece in pieces]
            self.has_records = self.has_records or bool(entries["is_record"].any())
        return entries[np.array([piece.text != "" for piece in pieces], bool)]

    def _training_text(
        self, entries: np.ndarray, text: bytes, tokens: np.ndarray
    ) -> list[bytes | memoryview]:
        """As the validation text will be spelt from its tokens, to be compared with it."""
        is_trained = entries["side"] == Side.TRAINING
        if len(entries) and self._does_alter(text):
            spelt: list[bytes | memoryview] = []
            columns = entries[is_trained][["start", "tokens", "is_ids", "ends_document"]]
            for start, count, is_ids, ends_document in columns.tolist():
                own = tokens[start - self.tokens :][:count]
                spelt.append(text_of(own, self.tokenizer, is_ids) + BREAK * ends_document)  # type: ignore[arg-type]
            return spelt
        offsets = np.append(0, (entries["bytes"] + entries["ends_document"]).cumsum(dtype=np.int64))
        edges = np.flatnonzero(np.diff(is_trained, prepend=False, append=False))
        view = memoryview(text)
        return [view[start:end] for start, end in offsets[edges].reshape(-1, 2).tolist()]

    def _does_alter(self, text: bytes) -> bool:
        """Whether the tokenizer gives another text back, as one that ignores case does."""
        if self._alters_text is None:
            self._alters_text = self.reads_markers
            if isinstance(self.tokenizer, SubwordTokenizer) and not self.reads_markers:
                start = text[:PROBED_BYTES].decode(errors="ignore").strip()
                ids, _ = self.tokenizer.encode_batch([start])
                self._alters_text = self.tokenizer.decode(ids).strip() != start
        return self._alters_text

    def finish(self, source: Source) -> dict[str, Any]:
        self.index.finish()
        if self.tokens == 0:
            raise no_text(source)
        bytes_read = self.counter.bytes_with_separators
        tolerance = 0.01 * bytes_read + 8
        if self.is_all_plain and not self.reads_markers and abs(self.text_bytes - bytes_read) > tolerance:
            warn(
                f"the tokenizer alters {source.name}: its tokens stand for {self.text_bytes:,} bytes, and "
                f"the text has {bytes_read:,}. Bits per byte will not compare with another tokenizer's"
            )
        alphabet = None
        if isinstance(self.tokenizer, GrowingAlphabet):  # it may have seen characters beyond max_tokens
            alphabet = self.tokenizer.characters[: self.highest_id]
        return {
            "source": source.name,
            "dtype": self.dtype.str,
            "alphabet": alphabet,
            "counts": asdict(self.counter.finish()),
            "offsets": [*self.offsets, Offset(self.tokens, self.text_bytes)],
            "unscored": self.unscored,
            "has_records": self.has_records,
        }


def _append(path: Path, dtype: np.dtype, tokens: np.ndarray) -> np.dtype:
    """Adds to a file of `dtype`, and first widens it if the tokens have outgrown that. Returns its type."""
    tokens = tokens.astype(np.promote_types(dtype, tokens.dtype), copy=False)
    if tokens.dtype != dtype and path.exists():
        narrow = path.rename(path.with_suffix(".narrow"))
        with narrow.open("rb") as old, path.open("wb") as new:
            while chunk := old.read(1 << 20):
                new.write(np.frombuffer(chunk, dtype).astype(tokens.dtype).data)
        narrow.unlink()
    with path.open("ab") as file:
        file.write(tokens.data)
    return tokens.dtype


def _pieces_of_prefix(
    batch: list[Piece], kept: np.ndarray, lengths: np.ndarray, encoder: Encoder
) -> list[Piece]:
    """The pieces that the `kept` tokens stand for, so that the counts and the hash are the prefix's."""
    ends = lengths.cumsum()
    last = int(np.searchsorted(ends, len(kept)))
    piece = replace(batch[last], ends_document=True)
    if ends[last] > len(kept):  # the cut falls within this piece
        ids = ids_of(kept[ends[last] - lengths[last] :])
        text_bytes = int(encoder.tokenizer.token_bytes[ids].sum())
        if piece.starts_document and encoder.separator:
            text_bytes = max(text_bytes - len(encoder.separator.encode()), 0)
        piece.text = piece.text.encode()[:text_bytes].decode(errors="ignore")
    if not piece.text:
        return batch[:last]
    return [*batch[:last], piece]
