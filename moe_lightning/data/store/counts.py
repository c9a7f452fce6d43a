"""Counts and hashes the documents that go into a store."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from moe_lightning.data.readers.pieces import Piece
from moe_lightning.data.readers.ready_tokens import TokenIds

END_OF_DOCUMENT = b"\xff"  # UTF-8 never holds this byte

Utf8Piece = tuple[bytes, bool]  # a piece's text, and whether it ends a document


@dataclass(frozen=True)
class Counts:
    documents: int
    empty_documents: int
    characters: int
    text_bytes: int
    data_sha256: str


def in_utf8(pieces: Iterable[Piece]) -> list[Utf8Piece]:
    """Empty documents are left out."""
    return [(piece.text.encode(), piece.ends_document) for piece in pieces if piece.text]


class DocumentCounter:
    """The hash is that of each document's UTF-8, followed by END_OF_DOCUMENT."""

    def __init__(self, separator: str | None) -> None:
        self.documents = 0
        self.empty_documents = 0
        self.characters = 0
        self.text_bytes = 0
        self.bytes_with_separators = 0
        self._separator_bytes = len((separator or "").encode())
        self._hash = hashlib.sha256()
        self._hasher = ThreadPoolExecutor(1)  # hashing needs no GIL, so it runs beside the parsing
        self._hashing: Future[None] | None = None

    def add(self, pieces: Sequence[Piece], encoded: Sequence[Utf8Piece]) -> None:
        """`encoded` is `in_utf8(pieces)`."""
        data = b"".join([text + END_OF_DOCUMENT if ends else text for text, ends in encoded])
        if self._hashing is not None:
            self._hashing.result()
        self._hashing = self._hasher.submit(self._hash.update, data)

        started = 0
        ended = 0
        characters = 0
        for piece in pieces:
            if not piece.text:
                continue
            if piece.starts_document:
                started += 1
            if piece.ends_document:
                ended += 1
            if type(piece.structure) is not TokenIds:
                characters += len(piece.text)
        text_bytes = len(data) - ended * len(END_OF_DOCUMENT)
        self.documents += ended
        self.empty_documents += len(pieces) - len(encoded)
        self.characters += characters
        self.text_bytes += text_bytes
        self.bytes_with_separators += text_bytes + started * self._separator_bytes

    def finish(self) -> Counts:
        self._hasher.shutdown()
        return Counts(
            self.documents, self.empty_documents, self.characters, self.text_bytes, self._hash.hexdigest()
        )
