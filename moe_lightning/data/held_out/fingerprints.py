"""Finds the passages that two texts share, from hashes of the one and without the other in memory.

A fingerprint is a hash of 96 bytes. The long text, which is trained on, gets one at every 32nd byte, and the
short one at every byte. So a shared passage of 127 bytes is always found, and one under 96 never is.
"""

from collections.abc import Iterable

import numpy as np

from moe_lightning.data.readers.chats import Span
from moe_lightning.data.windows import random_bits

BLOCK_BYTES = 32
BLOCKS = 3  # in a fingerprint
FINGERPRINT_BYTES = BLOCKS * BLOCK_BYTES
BLOCK_HASH = np.dtype("<u4")
WORD = np.dtype("<u8")
BREAK = b"\xff"  # no passage runs over this byte, which UTF-8 never holds
MULTIPLIERS = random_bits(np.zeros(1, np.uint64), np.arange(16, dtype=np.uint64)) | 1
MAX_TABLE_BITS = 22


def hash_rows(words: np.ndarray) -> np.ndarray:
    """A hash of each row of up to 16 words. Its high bits are the good ones."""
    folded = words >> 32  # a product would lose most of a word's high bits
    folded ^= words
    return folded @ MULTIPLIERS[: words.shape[1]]


def block_hashes(text: bytes | memoryview) -> np.ndarray:
    """A hash of each whole block of the text. A line break or tab counts as a space, as in wrapped copies."""
    blocks = len(text) // BLOCK_BYTES
    codes = np.maximum(np.frombuffer(text, np.uint8, blocks * BLOCK_BYTES), ord(" "))
    words = codes.view(WORD).reshape(blocks, BLOCK_BYTES // WORD.itemsize)
    return (hash_rows(words) >> 32).astype(BLOCK_HASH)


def fingerprints(hashes: np.ndarray) -> np.ndarray:
    """One for each block that enough others follow."""
    wide = hashes.astype(np.uint64)
    return wide[:-2] * MULTIPLIERS[0] + wide[1:-1] * MULTIPLIERS[1] + wide[2:] * MULTIPLIERS[2]


def fingerprints_everywhere(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Each position at which a fingerprint's bytes hold no break, and the fingerprint there."""
    count = max(len(text) - FINGERPRINT_BYTES + 1, 0)
    found = np.empty(count, np.uint64)
    for offset in range(min(BLOCK_BYTES, count)):
        found[offset::BLOCK_BYTES] = fingerprints(block_hashes(text[offset:]))
    is_break = np.frombuffer(b"\0" + text, np.uint8) == ord(BREAK)
    breaks_before = is_break.cumsum(dtype=np.int32)
    positions = np.flatnonzero(breaks_before[:count] == breaks_before[FINGERPRINT_BYTES:])
    return positions, found[positions]


class HashSet:
    """A set of 64-bit hashes, of which whole arrays are looked up at once."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._sorted = np.sort(hashes)
        # Most hashes that are looked up are absent. Tables of their high bits say so without a search.
        self._bits = min(len(hashes).bit_length() + 3, MAX_TABLE_BITS)
        self._tables = np.zeros((2, 1 << self._bits), bool)
        self._tables[0, self._slots(self._sorted)] = True
        self._tables[1, self._slots(self._sorted << self._bits)] = True

    def _slots(self, hashes: np.ndarray) -> np.ndarray:
        return (hashes >> (64 - self._bits)).view(np.int64)

    def _likely(self, hashes: np.ndarray) -> np.ndarray:
        """The indices of those that may be in the set."""
        (indices,) = self._tables[0].take(self._slots(hashes)).nonzero()
        return indices[self._tables[1].take(self._slots(hashes[indices] << self._bits))]

    def _places(self, hashes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._sorted, hashes).clip(max=len(self._sorted) - 1)

    def contains(self, hashes: np.ndarray) -> np.ndarray:
        found = np.zeros(len(hashes), bool)
        likely = self._likely(hashes)
        found[likely] = self._sorted[self._places(hashes[likely])] == hashes[likely]
        return found

    def intersection(self, chunks: Iterable[np.ndarray]) -> "HashSet":
        if not len(self._sorted):
            return self
        is_found = np.zeros(len(self._sorted), bool)
        for chunk in chunks:
            candidates = np.sort(chunk[self._likely(chunk)])  # the search is faster in order
            places = self._places(candidates)
            is_found[places[self._sorted[places] == candidates]] = True
        return HashSet(self._sorted[is_found])


def shared_spans(text: bytes, positions: np.ndarray) -> list[Span]:
    """The passages whose fingerprints were found at these ascending positions. They may overlap.

    A passage can reach almost a block further either way than its fingerprints show, so that is added.
    """
    if not len(positions):
        return []
    gaps = np.flatnonzero(np.diff(positions) > FINGERPRINT_BYTES)
    starts = positions[np.append(0, gaps + 1)].tolist()
    ends = (positions[np.append(gaps, -1)] + FINGERPRINT_BYTES).tolist()
    return [
        (_widen_left(text, start), _widen_right(text, end)) for start, end in zip(starts, ends, strict=True)
    ]


def _widen_left(text: bytes, start: int) -> int:
    """Both ends move on to a space if one is near, since there all tokenizers begin a token."""
    least = max(start - (BLOCK_BYTES - 1), 0)
    most = max(least - BLOCK_BYTES, 0)
    after_break = text.rfind(BREAK, most, start) + 1
    space = text.rfind(b" ", most, least + 1)
    return max(after_break, space) if after_break or space >= 0 else least


def _widen_right(text: bytes, end: int) -> int:
    least = min(end + BLOCK_BYTES - 1, len(text))
    most = least + BLOCK_BYTES
    stops = [text.find(BREAK, end, most), text.find(b" ", least, most)]
    return min((stop for stop in stops if stop >= 0), default=least)
