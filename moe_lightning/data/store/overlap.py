"""Measures how much of the validation text is also trained on."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from moe_lightning.data.sources.listing import Shard
from moe_lightning.errors import warn

INDEX = "documents.bin"
ENTRY = np.dtype([("hash", "<u8"), ("end", "<u8")])  # `end` counts the bytes of text so far
MAX_OVERLAP = 0.01
COMPARED_DOCUMENTS = CHUNK_DOCUMENTS = 1 << 18
COMPARED_BYTES = 1 << 16  # of files that have one size


class IndexWriter:
    """Writes an entry for each document that is not empty."""

    def __init__(self, path: Path) -> None:
        self.path, self._hash, self._bytes = path, 0, 0
        path.write_bytes(b"")

    def add(self, encoded: Iterable[tuple[bytes, bool]]) -> None:
        entries: list[int] = []
        digest, size = self._hash, self._bytes
        for text, ends in encoded:
            digest, size = xxh3_64_intdigest(text, digest), size + len(text)
            if ends:
                entries += digest, size
                digest = 0
        self._hash, self._bytes = digest, size
        with self.path.open("ab") as file:
            file.write(np.array(entries, "<u8").data)


@dataclass(frozen=True)
class DocumentRange:
    """Consecutive entries of an index."""

    path: Path
    start: int
    stop: int

    def hashes(self) -> Iterator[np.ndarray]:
        for start in range(self.start, self.stop, CHUNK_DOCUMENTS):
            count = min(CHUNK_DOCUMENTS, self.stop - start)
            yield np.fromfile(self.path, ENTRY, count, offset=start * ENTRY.itemsize)["hash"]

    def split(self, val_fraction: float, separator_bytes: int) -> tuple["DocumentRange", "DocumentRange"]:
        """As `Store.split`. The document in which the cut falls belongs to validation."""

        def end(number: int) -> int:
            (entry,) = np.fromfile(self.path, ENTRY, 1, offset=number * ENTRY.itemsize)
            return int(entry["end"]) + (number + 1) * separator_bytes

        total = end(self.stop - 1) - separator_bytes if self.stop else 0
        cut = bisect_right(range(self.stop), total - round(val_fraction * total), key=end)
        return replace(self, stop=cut), replace(self, start=cut)


def overlap(train: Sequence[DocumentRange], validation: Sequence[DocumentRange]) -> float:
    """The share of the validation documents, or of an even sample of them, whose text is also in `train`."""
    stride = sum(each.stop - each.start for each in validation) // COMPARED_DOCUMENTS + 1
    samples = [chunk[::stride].copy() for each in validation for chunk in each.hashes()]
    if not samples:
        return 0.0
    wanted, counts = np.unique(np.concatenate(samples), return_counts=True)
    found = np.zeros(len(wanted), bool)
    for chunk in (np.sort(chunk) for each in train for chunk in each.hashes()):
        places = np.searchsorted(wanted, chunk) % len(wanted)
        found[places[wanted[places] == chunk]] = True
    return float(counts[found].sum() / counts.sum())


def describe_overlap(share: float | None) -> str | None:
    if share is None or share <= MAX_OVERLAP:
        return None
    return f"{share:.1%} of the validation documents are also trained on"


def describe_copies(
    train: Sequence[Shard], validation: Sequence[Shard], held_out: Sequence[Shard]
) -> str | None:
    """For a stream, which is not read ahead. `held_out` are those of `train` that give validation text."""

    def content(shard: Shard) -> tuple[int, str | bytes]:
        if "://" in shard.path:
            return shard.size, shard.stamp or shard.path
        with open(shard.path, "rb") as file:
            return shard.size, file.read(COMPARED_BYTES)

    scored = {shard.size for shard in (*validation, *held_out)} - {0}
    trained: dict[int, list[Shard]] = {}
    for shard in train:
        if shard.size in scored:
            trained.setdefault(hash(content(shard)), []).append(shard)
    for shard in (*validation, *held_out):
        copies = trained.get(hash(content(shard)), [])
        if copies := [each for each in copies if each != shard or shard in validation]:
            return f"validation reads {shard.path}, and training the same text in {copies[0].path}"
    return None


def warn_of_leak(leak: str | None) -> None:
    if leak:
        warn(f"{leak}, so the validation loss rewards memorising. Remove the duplicates")
