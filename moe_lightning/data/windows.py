"""Which tokens make up the n-th training window, and which make up the validation set."""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np

from moe_lightning.data.store import TokenRange
from moe_lightning.errors import UserError

Tokens = TokenRange | np.ndarray
MASK = (1 << 64) - 1


def too_short(name: str, context_length: int) -> UserError:
    return UserError(
        f"{name} is shorter than the context: its training part does not fill a window of "
        f"{context_length + 1:,} tokens. Use more text, or lower model.arch.context_length"
    )


@lru_cache(maxsize=2**15)  # a shuffle of n windows asks for only about 4 * sqrt(n) values
def scramble(key: int, value: int) -> int:
    """64 random bits: SplitMix64 (Steele et al., 2014). Unlike a library's generator, it never changes."""
    bits = (key + (value + 1) * 0x9E3779B97F4A7C15) & MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    return bits ^ bits >> 31


def permute(index: int, count: int, key: int) -> int:
    """Entry `index` of a shuffle of range(count), in no memory: a Feistel network with cycle walking."""
    half = (count.bit_length() + 1) // 2
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for turn in range(4):
            left, right = right, left ^ scramble(key, 4 * right + turn) & low
        index = left << half | right
        if index < count:
            return index


class Mixer:
    """Deals turns to sources so that each has its share of every stretch, to within a turn or two."""

    def __init__(self, shares: Sequence[float]) -> None:
        exact = [Fraction(share) for share in shares]
        self.ratios = [(share / sum(exact[index:])).as_integer_ratio() for index, share in enumerate(exact)]

    def __call__(self, turn: int) -> tuple[int, int]:
        """The source whose turn it is, and how many it has had before."""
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

    def __getitem__(self, n: int) -> np.ndarray:
        source, turn = self.mixer(n)
        tokens, length = self.sources[source], self.context_length
        last_start = len(tokens) - 1 - length
        count = -(-last_start // length) + 2  # enough to reach both ends from any offset
        passes, index = divmod(turn, count)
        key = scramble(scramble(self.seed, source), passes)
        start = permute(index, count, key) * length - key % length
        start = min(max(start, 0), last_start)  # a tile that sticks out is pushed back in
        return tokens[start : start + length + 1]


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

    def __getitem__(self, n: int) -> tuple[int, np.ndarray]:
        source, start, targets = self.spans[n].tolist()
        return source, self.sources[source][start : start + targets + 1]
