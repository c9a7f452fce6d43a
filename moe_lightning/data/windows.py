"""Which tokens make up the n-th training window, and which make up the validation set."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from moe_lightning.data.packing import Rows, padded
from moe_lightning.data.tokenize.marks import Tokens, ids_of, is_scored
from moe_lightning.errors import UserError

FEISTEL_ROUNDS = 4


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
    passes, a periodic text would be seen at only some of its phases. Of packed records, each pass visits the
    rows in a new order.
    """

    def __init__(
        self, sources: Sequence[Tokens | Rows], shares: Sequence[float], context_length: int, seed: int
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
            windows[rows] = self._windows_of(source, numbers_in_source[rows])
        return windows

    def _windows_of(self, source: int, numbers: np.ndarray) -> np.ndarray:
        tokens = self.sources[source]
        length = self.context_length
        if isinstance(tokens, Rows):
            rows, _ = self._shuffled(source, numbers, len(tokens))
            return np.stack([padded(tokens[row], length + 1) for row in rows.tolist()])
        last_start = len(tokens) - 1 - length
        tiles_per_pass = (last_start + length - 1) // length + 2  # enough to reach both ends from any offset
        tiles, pass_keys = self._shuffled(source, numbers, tiles_per_pass)
        offsets = (pass_keys % length).astype(np.int64)
        starts = (tiles * length - offsets).clip(0, last_start)  # a tile that sticks out is pushed back in
        return tokens[starts[:, None] + np.arange(length + 1)]

    def _shuffled(self, source: int, numbers: np.ndarray, per_pass: int) -> tuple[np.ndarray, np.ndarray]:
        """For each number, its place in the source and the random key of its pass."""
        passes, indices = np.divmod(numbers, per_pass)
        source_key = random_bits(np.array([self.seed], np.uint64), np.array([source], np.uint64))
        pass_keys = random_bits(source_key, passes)
        return permute(indices, per_pass, pass_keys).astype(np.int64), pass_keys


class ValidationWindows:
    """Windows whose targets do not overlap: all there are, or `limit` targets spread evenly."""

    def __init__(
        self,
        sources: Sequence[Tokens | Rows],
        shares: Sequence[float],
        context_length: int,
        limit: int | None,
    ) -> None:
        self.unknown_characters = 0  # that a character model never saw, and that are therefore not scored
        self._sources = sources
        self.sources = [each.tokens if isinstance(each, Rows) else each for each in sources]
        self.is_whole = True  # whether they hold all that the sources have to score
        spans = [np.empty((0, 3), np.int64)]
        for number, (source, share) in enumerate(zip(sources, shares, strict=True)):
            wanted = math.inf if limit is None else max(round(limit * share), 1)
            if isinstance(source, Rows):
                starts, sizes = _spread_rows(source, wanted)
                self.is_whole &= len(starts) == len(source) and not source.counts.cut + source.counts.left_out
            else:
                starts, sizes = _spread_windows(len(source) - 1, wanted, context_length)
                self.is_whole &= len(source) - 1 <= wanted
            spans.append(np.stack([np.full(len(starts), number), starts, sizes], axis=1))
        self.spans = np.concatenate(spans)  # [windows, (source, first token or row, targets)]

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, number: int) -> tuple[int, np.ndarray]:
        """A window's source, and its ids."""
        source, tokens = self.marked(number)
        return source, ids_of(tokens)

    def marked(self, number: int) -> tuple[int, np.ndarray]:
        """A window's source, and its tokens with their marks."""
        source, start, targets = self.spans[number].tolist()
        tokens = self._sources[source]
        if isinstance(tokens, Rows):
            return source, tokens[start]
        return source, tokens[start : start + targets + 1]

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


def _spread_windows(available: int, limit: float, context_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each window starts, and its targets."""
    wanted = int(min(available, limit))
    adjacent_starts = np.arange(0, wanted, context_length)
    count = len(adjacent_starts)
    skipped = np.arange(count) * (available - wanted) // count
    return adjacent_starts + skipped, np.minimum(wanted - adjacent_starts, context_length)


def _spread_rows(rows: Rows, limit: float) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of whole rows, at least one if there is one, and the targets of each."""
    targets = rows.sizes - 1
    count = len(rows)
    if targets.sum() > limit:
        count = max(int(limit // targets.max()), 1)
    numbers = np.arange(count) * len(rows) // max(count, 1)
    return numbers, targets[numbers]
