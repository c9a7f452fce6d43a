"""Measures how much of the validation text is also trained on, from an index of each store's documents."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from moe_lightning.data.store.counts import Utf8Piece

INDEX_ENTRY = np.dtype([("hash", "<u8"), ("end", "<u8")])  # `end` counts the bytes of text so far
MAX_OVERLAP = 0.01
COMPARED_DOCUMENTS = 1 << 18
CHUNK_DOCUMENTS = 1 << 18


class IndexWriter:
    """Writes an entry for each document that is not empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unfinished_hash = 0  # of a document that goes on in the next batch
        self._text_bytes = 0
        path.write_bytes(b"")

    def add(self, pieces: Iterable[Utf8Piece]) -> None:
        entries: list[int] = []
        document_hash = self._unfinished_hash
        text_bytes = self._text_bytes
        for text, ends_document in pieces:
            document_hash = xxh3_64_intdigest(text, document_hash)
            text_bytes += len(text)
            if ends_document:
                entries.append(document_hash)
                entries.append(text_bytes)
                document_hash = 0
        self._unfinished_hash = document_hash
        self._text_bytes = text_bytes
        with self.path.open("ab") as file:
            file.write(np.array(entries, "<u8").data)


@dataclass(frozen=True)
class DocumentRange:
    """Consecutive entries of an index."""

    path: Path
    start: int
    stop: int

    def _entries(self, start: int, count: int) -> np.ndarray:
        return np.fromfile(self.path, INDEX_ENTRY, count, offset=start * INDEX_ENTRY.itemsize)

    def hashes(self) -> Iterator[np.ndarray]:
        for start in range(self.start, self.stop, CHUNK_DOCUMENTS):
            yield self._entries(start, min(CHUNK_DOCUMENTS, self.stop - start))["hash"]

    def split(self, val_fraction: float, separator_bytes: int) -> tuple["DocumentRange", "DocumentRange"]:
        """Cuts where `Store.split` does. The document in which the cut falls belongs to validation."""

        def end_of(document: int) -> int:
            (entry,) = self._entries(document, 1)
            return int(entry["end"]) + (document + 1) * separator_bytes

        total_bytes = end_of(self.stop - 1) - separator_bytes if self.stop else 0
        train_bytes = total_bytes - round(val_fraction * total_bytes)
        cut = bisect_right(range(self.stop), train_bytes, key=end_of)
        return replace(self, stop=cut), replace(self, start=cut)


def overlap(train: Sequence[DocumentRange], validation: Sequence[DocumentRange]) -> float:
    """The share of the validation documents, or of an even sample of them, whose text is also in `train`."""
    documents = sum(each.stop - each.start for each in validation)
    stride = documents // COMPARED_DOCUMENTS + 1
    samples = [chunk[::stride].copy() for each in validation for chunk in each.hashes()]
    if not samples:
        return 0.0
    sampled, copies = np.unique(np.concatenate(samples), return_counts=True)
    is_trained_on = np.zeros(len(sampled), bool)
    for each in train:
        for chunk in each.hashes():
            hashes = np.sort(chunk)  # the search is faster in order
            positions = np.searchsorted(sampled, hashes).clip(max=len(sampled) - 1)
            is_match = sampled[positions] == hashes
            is_trained_on[positions[is_match]] = True
    return float(copies[is_trained_on].sum() / copies.sum())


def describe_overlap(share: float) -> str | None:
    if share <= MAX_OVERLAP:
        return None
    return f"{share:.1%} of the validation documents are also trained on"
