"""Which tokens make up the n-th training window, and which make up the validation set."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from moe_lightning.data.tokenize.marks import ids_of, is_scored
from moe_lightning.errors import UserError

FEISTEL_ROUNDS = 4


class Tokens(Protocol):
    """An array of tokens, or a part of a store."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: Any, /) -> np.ndarray: ...


def too_short(name: str, context_length: int) -> UserError:
    return UserError(
        f"{name} is shorter than the context: its training part does not fill a window of "
        f"{context_length + 1:,} tokens. Use more text, or lower model.arch.context_length"
    )


def random_bits(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """64 random bits for each value, by SplitMix64 (Steele et al., 2014).

    NumPy's generators are not used, since their output may change between its releases.
    """
    bits = keys + (values + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def permute(indices: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """For each index, that entry of its key's shuffle of range(count).

    A Feistel network shuffles a range whose size is a power of four. An entry that lands beyond `count` goes
    through it again, which is known as cycle walking.
    """
    half_bits = (count.bit_length() + 1) // 2
    half_mask = (1 << half_bits) - 1
    entries = indices.copy()
    pending = np.arange(len(indices))
    while len(pending):
        left = entries[pending] >> half_bits
        right = entries[pending] & half_mask
        pending_keys = keys[pending]
        for round_number in range(FEISTEL_ROUNDS):
            noise = random_bits(pending_keys, FEISTEL_ROUNDS * right + round_number) & half_mask
            left, right = right, left ^ noise
        entries[pending] = (left << half_bits) | right
        pending = pending[entries[pending] >= count]
    return entries


class Mixer:
    """Assigns windows to sources so that each has its share of any stretch, to within a window or two."""

    def __init__(self, shares: Sequence[float]) -> None:
        exact = [Fraction(share) for share in shares]
        # Each source's share of the windows that the sources before it leave.
        self.ratios = [(share / sum(exact[index:])).as_integer_ratio() for index, share in enumerate(exact)]

    def __call__(self, window: int) -> tuple[int, int]:
        """The source of this window, and how many windows that source has had before."""
        for source, (numerator, denominator) in enumerate(self.ratios):
            taken = window * numerator // denominator
            if (window + 1) * numerator // denominator > taken:
                return source, taken
            window -= taken
        raise AssertionError("the last source takes every window that is left")


class TrainingWindows:
    """An endless sequence of windows of `context_length + 1` tokens, a pure function of the seed.

    Each pass tiles a source from a new offset, and visits the tiles in a new order. With one offset for all
    passes, a periodic text would be seen at only some of its phases.
    """

    def __init__(
        self, sources: Sequence[Tokens], shares: Sequence[float], context_length: int, seed: int
    ) -> None:
        self.sources = sources
        self.mixer = Mixer(shares)
        self.context_length = context_length
        self.seed = seed

    def take(self, numbers: Iterable[int]) -> np.ndarray:
        """The windows of these numbers, as [windows, context_length + 1]."""
        sources, numbers_in_source = np.array([self.mixer(number) for number in numbers], np.uint64).T
        windows = np.empty((len(sources), self.context_length + 1), np.int64)
        for source in np.unique(sources).tolist():
            rows = sources == source
            starts = self._starts(source, numbers_in_source[rows])
            windows[rows] = self.sources[source][starts[:, None] + np.arange(self.context_length + 1)]
        return windows

    def _starts(self, source: int, numbers: np.ndarray) -> np.ndarray:
        length = self.context_length
        last_start = len(self.sources[source]) - 1 - length
        tiles_per_pass = (last_start + length - 1) // length + 2  # enough to reach both ends from any offset
        passes, indices = np.divmod(numbers, tiles_per_pass)
        source_key = random_bits(np.array([self.seed], np.uint64), np.array([source], np.uint64))
        pass_keys = random_bits(source_key, passes)
        tiles = permute(indices, tiles_per_pass, pass_keys).astype(np.int64)
        offsets = (pass_keys % length).astype(np.int64)
        starts = tiles * length - offsets
        return starts.clip(0, last_start)  # a tile that sticks out is pushed back in


class ValidationWindows:
    """Windows whose targets do not overlap: all there are, or `limit` targets spread evenly."""

    def __init__(
        self, sources: Sequence[Tokens], shares: Sequence[float], context_length: int, limit: int | None
    ) -> None:
        self.sources = sources
        spans = []
        for source, (tokens, share) in enumerate(zip(sources, shares, strict=True)):
            available = len(tokens) - 1
            wanted = available
            if limit is not None:
                wanted = min(available, max(round(limit * share), 1))
            packed_starts = np.arange(0, wanted, context_length)
            count = len(packed_starts)
            skipped = np.arange(count) * (available - wanted) // count
            sizes = np.minimum(wanted - packed_starts, context_length)
            spans.append(np.stack([np.full(count, source), packed_starts + skipped, sizes], axis=1))
        self.spans = np.concatenate(spans)  # [windows, (source, start, targets)]

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, number: int) -> tuple[int, np.ndarray]:
        """A window's source, and its ids."""
        source, tokens = self.marked(number)
        return source, ids_of(tokens)

    def marked(self, number: int) -> tuple[int, np.ndarray]:
        """A window's source, and its tokens with their marks."""
        source, start, targets = self.spans[number].tolist()
        return source, self.sources[source][start : start + targets + 1]

    def source_without_targets(self) -> int | None:
        """The first source whose windows hold nothing to score, if there is one."""
        for source in range(len(self.sources)):
            numbers = np.flatnonzero(self.spans[:, 0] == source).tolist()
            if not any(self._has_scored_target(number) for number in numbers):
                return source
        return None

    def _has_scored_target(self, number: int) -> bool:
        _, tokens = self.marked(number)
        return bool(is_scored(tokens[1:]).any())
