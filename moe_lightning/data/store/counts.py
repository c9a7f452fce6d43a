"""Counts and hashes the documents that go into a store."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from moe_lightning.data.held_out.fingerprints import BREAK
from moe_lightning.data.readers.pieces import Piece
from moe_lightning.data.readers.ready_tokens import TokenIds

Utf8Piece = tuple[bytes, bool]  # a piece's text, and whether it ends a document


@dataclass(frozen=True)
class Counts:
    documents: int
    empty_documents: int
    characters: int
    text_bytes: int
    text_sha256: str
    data_sha256: str  # the same, unless the files say which of the text is scored


def in_utf8(pieces: Iterable[Piece]) -> list[Utf8Piece]:
    """Empty documents are left out."""
    return [(piece.text.encode(), piece.ends_document) for piece in pieces if piece.text]


class DocumentCounter:
    """The hash is that of each document's UTF-8, followed by the byte 0xFF."""

    def __init__(self, separator: str | None) -> None:
        self.documents = 0
        self.empty_documents = 0
        self.characters = 0
        self.text_bytes = 0
        self.bytes_with_separators = 0
        self._separator_bytes = len((separator or "").encode())
        self._hash = hashlib.sha256()
        self._hash_of_scoring = hashlib.sha256()
        self._is_all_scored = True
        self._hasher = ThreadPoolExecutor(1)  # hashing needs no GIL, so it runs beside the parsing
        self._hashing: Future[None] | None = None

    def add(self, pieces: Sequence[Piece], encoded: Sequence[Utf8Piece]) -> bytes:
        """`encoded` is `in_utf8(pieces)`. Returns the bytes that are hashed."""
        data = b"".join([text + BREAK if ends else text for text, ends in encoded])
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
            if piece.structure is not None and (scored := piece.scored_key()):
                self._hash_of_scoring.update(b"%d:%d:%s" % (self.documents + ended, len(scored), scored))
                self._is_all_scored = False
            if type(piece.structure) is not TokenIds:
                characters += len(piece.text)
        text_bytes = len(data) - ended * len(BREAK)
        self.documents += ended
        self.empty_documents += len(pieces) - len(encoded)
        self.characters += characters
        self.text_bytes += text_bytes
        self.bytes_with_separators += text_bytes + started * self._separator_bytes
        return data

    def finish(self) -> Counts:
        self._hasher.shutdown()
        text_sha256 = self._hash.hexdigest()
        if not self._is_all_scored:
            self._hash.update(self._hash_of_scoring.digest())
        return Counts(
            documents=self.documents,
            empty_documents=self.empty_documents,
            characters=self.characters,
            text_bytes=self.text_bytes,
            text_sha256=text_sha256,
            data_sha256=self._hash.hexdigest(),
        )
