"""A store's index: an entry for each piece of its text, and the hashes by which passages are found."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from moe_lightning.data.held_out.fingerprints import (
    BLOCK_BYTES,
    BLOCK_HASH,
    BLOCKS,
    block_hashes,
    fingerprints,
)
from moe_lightning.data.packing import Documents
from moe_lightning.data.store.counts import Utf8Piece

ENTRIES_FILE = "pieces.bin"
BLOCKS_FILE = "blocks.bin"
CHUNK = 1 << 16  # entries or blocks that are read at a time
ENTRY = np.dtype(
    [
        ("hash", "<u8"),
        ("start", "<i8"),  # its first token
        ("tokens", "<u4"),
        ("bytes", "<u4"),
        ("side", "u1"),
        ("ends_document", "?"),
        ("is_record", "?"),
        ("is_ids", "?"),
    ]
)


class Side(IntEnum):
    TRAINING = 0
    HELD_OUT = 1
    NEITHER = 2  # another source of the mix is validated on this text


class IndexWriter:
    def __init__(self, folder: Path) -> None:
        self.entries_path = folder / ENTRIES_FILE
        self.blocks_path = folder / BLOCKS_FILE
        self.entries_path.write_bytes(b"")
        self.blocks_path.write_bytes(b"")
        self._unfinished_block = b""
        self._hasher = ThreadPoolExecutor(1)  # this needs hardly any GIL, so it runs beside the parsing
        self._hashing: Future[None] | None = None

    def add_entries(self, entries: np.ndarray, pieces: Sequence[Utf8Piece]) -> None:
        """Fills in what the pieces' text tells."""
        texts = [text for text, _ in pieces]
        entries["hash"] = np.fromiter(map(xxh3_64_intdigest, texts), np.uint64, len(texts))
        entries["bytes"] = np.fromiter(map(len, texts), np.uint32, len(texts))
        entries["ends_document"] = [ends for _, ends in pieces]
        with self.entries_path.open("ab") as file:
            file.write(entries.data)

    def add_training_text(self, texts: Sequence[bytes | memoryview]) -> None:
        if self._hashing is not None:
            self._hashing.result()
        self._hashing = self._hasher.submit(self._write_blocks, texts)

    def finish(self) -> None:
        if self._hashing is not None:
            self._hashing.result()
        self._hasher.shutdown()

    def _write_blocks(self, texts: Sequence[bytes | memoryview]) -> None:
        text = b"".join([self._unfinished_block, *texts])
        hashes = block_hashes(text)
        self._unfinished_block = text[len(hashes) * BLOCK_BYTES :]
        with self.blocks_path.open("ab") as file:
            file.write(hashes.data)


@dataclass(frozen=True)
class Selection:
    """The pieces of one side of a store, as far as they lie between two of its tokens."""

    folder: Path
    side: Side
    start: int
    stop: int

    def _whole_entries(self) -> Iterator[np.ndarray]:
        with (self.folder / ENTRIES_FILE).open("rb") as file:
            while len(entries := np.fromfile(file, ENTRY, CHUNK)):
                is_within = (entries["start"] < self.stop) & (ends_of(entries) > self.start)
                yield entries[is_within & (entries["side"] == self.side)]

    def entries(self) -> Iterator[np.ndarray]:
        """Some at a time. Of a piece that is partly outside, `start` and `tokens` give the rest."""
        for entries in self._whole_entries():
            ends = ends_of(entries).clip(max=self.stop)
            entries["start"] = entries["start"].clip(min=self.start)
            entries["tokens"] = ends - entries["start"]
            yield entries

    @cached_property
    def tokens(self) -> int:
        return sum(int(entries["tokens"].sum()) for entries in self.entries())

    @cached_property
    def text_bytes(self) -> int:
        return sum(int(entries["bytes"].sum()) for entries in self.entries())

    def documents(self) -> Documents:
        """Where its documents end, among its own tokens."""
        entries = np.concatenate([each[["tokens", "ends_document", "is_record"]] for each in self.entries()])
        is_last = entries["ends_document"].copy()
        is_last[-1:] = True
        return Documents(entries["tokens"].cumsum(dtype=np.int64)[is_last], entries["is_record"][is_last])

    def start_of_record_at(self, token: int) -> int:
        """Where the record that holds this token begins. In plain text that is the token itself."""
        for entries in replace(self, start=token, stop=token + 1)._whole_entries():
            if len(entries) and entries["is_record"][0]:
                return int(entries["start"][0])
        return token

    # What follows makes the training side a TrainedText.

    def hashes(self) -> Iterator[np.ndarray]:
        for entries in self._whole_entries():
            yield entries["hash"][ends_of(entries) <= self.stop]

    def fingerprints(self) -> Iterator[np.ndarray]:
        blocks = self._blocks_before_stop()
        for first in range(0, blocks, CHUNK):
            count = min(CHUNK + BLOCKS - 1, blocks - first)
            offset = first * BLOCK_HASH.itemsize
            yield fingerprints(np.fromfile(self.folder / BLOCKS_FILE, BLOCK_HASH, count, offset=offset))

    def _blocks_before_stop(self) -> int:
        size = 0.0
        for entries in self._whole_entries():
            share = (self.stop - entries["start"]) / entries["tokens"]
            # Where the end falls within a piece, its byte is only estimated, and on the safe side.
            share = np.where(share < 1, 0.9 * share, 1)
            size += (share * (entries["bytes"] + entries["ends_document"])).sum()
        return int(size) // BLOCK_BYTES


def ends_of(entries: np.ndarray) -> np.ndarray:
    return entries["start"] + entries["tokens"]


def tokens_of_first_piece(folder: Path) -> int:
    return int(np.fromfile(folder / ENTRIES_FILE, ENTRY, 1)["tokens"][0])
