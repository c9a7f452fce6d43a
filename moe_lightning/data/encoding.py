"""Turns pieces of documents into one run of tokens, and counts what went in."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from moe_lightning.data.documents import Piece
from moe_lightning.data.tokenizers import Tokenizer
from moe_lightning.errors import UserError

BATCH_CHARACTERS = 1 << 19


@dataclass(frozen=True)
class Counts:
    documents: int
    empty_documents: int
    characters: int
    text_bytes: int
    data_sha256: str


class Tally:
    """Counts documents, and hashes each as its UTF-8 and then 0xFF, a byte that UTF-8 never holds."""

    def __init__(self) -> None:
        self.documents = self.empty_documents = self.characters = self.text_bytes = 0
        self._hash = hashlib.sha256()

    def add(self, pieces: Iterable[Piece]) -> None:
        for text, _, ends in pieces:
            if not text:
                self.empty_documents += 1
                continue
            data = text.encode()
            self._hash.update(data)
            self.characters += len(text)
            self.text_bytes += len(data)
            if ends:
                self._hash.update(b"\xff")
                self.documents += 1

    def counts(self) -> Counts:
        return Counts(
            self.documents, self.empty_documents, self.characters, self.text_bytes, self._hash.hexdigest()
        )


def in_batches(pieces: Iterable[Piece], characters: int = BATCH_CHARACTERS) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0]) + 16  # so that a run of empty documents fills a batch too
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def first_characters(pieces: Iterable[Piece], limit: int | None) -> Iterator[Piece]:
    left = limit or sys.maxsize
    for text, starts, ends in pieces:
        if len(text) >= left:
            yield text[:left], starts, True
            return
        left -= len(text)
        yield text, starts, ends


def joined(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Unmark the start of the first document, since nothing separates it from an earlier one."""
    pieces = iter(pieces)
    for text, _, ends in pieces:
        yield text, False, ends
        if text:
            break
    yield from pieces


@dataclass(frozen=True)
class Encoder:
    """Puts `separator` before each document that is marked as starting, or else end-of-text after each."""

    tokenizer: Tokenizer
    separator: str | None

    def texts(self, pieces: Sequence[Piece]) -> list[str]:
        separator = self.separator or ""
        return [separator + text if starts and text else text for text, starts, _ in pieces]

    def encode(self, pieces: Sequence[Piece]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of all pieces, and how many belong to each."""
        ids, lengths = self.tokenizer.encode_batch(self.texts(pieces))
        if self.separator is not None:
            return ids, lengths
        if self.tokenizer.eot_id is None:
            if any(starts and text for text, starts, _ in pieces):
                raise UserError(
                    "the tokenizer has no end-of-text token to put between documents. "
                    r"Set --data.separator, say to '\n'"
                )
            return ids, lengths
        ends = np.array([ends and bool(text) for text, _, ends in pieces], bool)
        return np.insert(ids, lengths.cumsum()[ends], self.tokenizer.eot_id), lengths + ends
