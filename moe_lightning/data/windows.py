"""Which tokens make up the n-th training window, and which make up the validation set."""

from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from moe_lightning.data.store.tokens import TokenRange
from moe_lightning.data.tokenize.marks import ids_of, is_scored
from moe_lightning.errors import UserError

Tokens = TokenRange | np.ndarray


def too_short(name: str, context_length: int) -> UserError:
    return UserError(
        f"{name} is shorter than the context: its training part does not fill a window of "
        f"{context_length + 1:,} tokens. Use more text, or lower model.arch.context_length"
    )


def scramble(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """64 random bits each, by SplitMix64 (Steele et al., 2014). NumPy's streams may change."""
    bits = keys + (values + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


def permute(indices: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """Entries of each key's shuffle of range(count), by a Feistel network with cycle walking."""
    half = (count.bit_length() + 1) // 2
    low = (1 << half) - 1
    entries, walking = indices.copy(), np.arange(len(indices))
    while len(walking):
        left, right, key = entries[walking] >> half, entries[walking] & low, keys[walking]
        for turn in range(4):
            left, right = right, left ^ scramble(key, 4 * right + turn) & low
        entries[walking] = left << half | right
        walking = walking[entries[walking] >= count]
    return entries


class Mixer:
    """Assigns windows to sources so that each has its share of any stretch, to within a window or two."""

    def __init__(self, shares: Sequence[float]) -> None:
        exact = [Fraction(share) for share in shares]
        self.ratios = [(share / sum(exact[index:])).as_integer_ratio() for index, share in enumerate(exact)]

    def __call__(self, turn: int) -> tuple[int, int]:
        """The source of window number `turn`, and how many windows that source has had before."""
        for source, (part, whole) in enumerate(self.ratios):
            taken = turn * part // whole
            if (turn + 1) * part // whole > taken:
                return source, taken
            turn -= taken  # the later sources share what this one leaves
        raise AssertionError("the last source takes every turn that is left")


class TrainingWindows:
    """An endless sequence of windows of `context_length + 1` tokens, a pure function of the seed.

    Each pass tiles a source from a new offset, and visits the tiles in a new order. With one offset for all
    passes, a periodic text would be seen at only some of its phases.
    """

    def __init__(
        self, sources: Sequence[Tokens], shares: Sequence[float], context_length: int, seed: int
    ) -> None:
        self.sources, self.context_length, self.seed = sources, context_length, seed
        self.mixer = Mixer(shares)

    def take(self, numbers: Iterable[int]) -> np.ndarray:
        """[windows, context_length + 1]"""
        sources, turns = np.array([self.mixer(n) for n in numbers], np.uint64).T
        windows = np.empty((len(turns), self.context_length + 1), np.int64)
        for source in np.unique(sources).tolist():
            rows = sources == source
            starts = self._starts(source, turns[rows])
            windows[rows] = self.sources[source][starts[:, None] + np.arange(self.context_length + 1)]
        return windows

    def _starts(self, source: int, turns: np.ndarray) -> np.ndarray:
        length = self.context_length
        last_start = len(self.sources[source]) - 1 - length
        count = -(-last_start // length) + 2  # enough to reach both ends from any offset
        passes, indices = np.divmod(turns, count)
        keys = scramble(scramble(np.array([self.seed], np.uint64), np.array([source], np.uint64)), passes)
        starts = permute(indices, count, keys).astype(np.int64) * length - (keys % length).astype(np.int64)
        return starts.clip(0, last_start)  # a tile that sticks out is pushed back in


class ValidationWindows:
    """Windows whose targets do not overlap: all there are, or `limit` targets spread evenly."""

    def __init__(
        self, sources: Sequence[Tokens], shares: Sequence[float], context_length: int, limit: int | None
    ) -> None:
        self.sources = sources
        spans = []
        for source, (tokens, share) in enumerate(zip(sources, shares, strict=True)):
            targets = len(tokens) - 1
            wanted = targets if limit is None else min(targets, max(round(limit * share), 1))
            packed = np.arange(0, wanted, context_length)
            gaps = np.arange(len(packed)) * (targets - wanted) // len(packed)
            sizes = np.minimum(wanted - packed, context_length)
            spans.append(np.stack([np.full(len(packed), source), packed + gaps, sizes], axis=1))
        self.spans = np.concatenate(spans)  # [windows, (source, start, targets)]

    def __len__(self) -> int:
        return len(self.spans)

    def source_without_targets(self) -> int | None:
        for source in range(len(self.sources)):
            windows = np.flatnonzero(self.spans[:, 0] == source).tolist()
            if not any(is_scored(self.marked(n)[1][1:]).any() for n in windows):
                return source
        return None

    def __getitem__(self, n: int) -> tuple[int, np.ndarray]:
        """A window's source, and its ids."""
        source, tokens = self.marked(n)
        return source, ids_of(tokens)

    def marked(self, n: int) -> tuple[int, np.ndarray]:
        source, start, targets = self.spans[n].tolist()
        return source, self.sources[source][start : start + targets + 1]
