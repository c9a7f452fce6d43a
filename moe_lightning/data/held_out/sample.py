"""The seeded sample that is held out: whole documents, and passages of those that are long.

Each document, and each place where a passage could begin, draws a number from the seed and from its own text.
Those that draw less than a threshold are held out. So copies go the same way wherever they lie, and no
tokenizer has a say. `calibration.py` sets the threshold.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from moe_lightning.data.held_out.cutting import is_record
from moe_lightning.data.held_out.fingerprints import WORD, hash_rows
from moe_lightning.data.readers.chats import Span
from moe_lightning.data.readers.pieces import Piece

# These numbers decide what is held out. A run that has begun cannot continue if one of them changes.
THINNED_FROM = 16  # times as many cuts as are needed
DRAWN_BYTES = 128  # the text that draws a passage's number


class Candidates(NamedTuple):
    """Where passages of a piece could begin and end, and the draws of those that can begin."""

    cuts: np.ndarray
    draws: np.ndarray

    def spans(self, chosen: np.ndarray, passage_bytes: int) -> tuple[np.ndarray, np.ndarray]:
        starts = self.cuts[chosen]
        return starts, self.cuts.take(self.cuts.searchsorted(starts + passage_bytes), mode="clip")


@dataclass(frozen=True)
class Sampler:
    """Draws are exponential, so a threshold of t holds out 1 - exp(-t) of the text."""

    seed: int
    passage_bytes: int
    longest_document: int  # in characters. A longer one gives passages, unless it is a record
    threshold: float = -1.0
    passed_over: frozenset[float] = frozenset()  # draws below the threshold that are not held out

    def spans(self, pieces: Sequence[Piece]) -> dict[int, list[Span]]:
        """What is held out, in bytes, by the number of its piece."""
        found = {}
        whole, long = self.by_length(pieces)
        draws = self.draws_of([pieces[number].text for number in whole])
        for place in self._chosen(draws):
            found[whole[place]] = [(0, len(pieces[whole[place]].text.encode()))]
        for number in long:
            candidates = self.candidates(pieces[number])
            if chosen := self._chosen(candidates.draws):
                starts, ends = candidates.spans(np.array(chosen), self.passage_bytes)
                found[number] = list(zip(starts.tolist(), ends.tolist(), strict=True))
        return found

    def _chosen(self, draws: np.ndarray) -> list[int]:
        (places,) = (draws <= self.threshold).nonzero()
        return [place for place in places.tolist() if draws[place] not in self.passed_over]

    def by_length(self, pieces: Sequence[Piece]) -> tuple[list[int], list[int]]:
        """The numbers of the pieces that are taken whole, and of those that give passages."""
        whole = []
        long = []
        longest = self.longest_document
        for number, piece in enumerate(pieces):
            is_short = piece.starts_document and piece.ends_document and len(piece.text) <= longest
            if not (is_short or is_record(piece)):
                long.append(number)
            elif piece.text:
                whole.append(number)
        return whole, long

    def draws_of(self, documents: Sequence[str]) -> np.ndarray:
        hashes = map(xxh3_64_intdigest, map(str.encode, documents), repeat(self.seed))
        return -np.log1p((np.fromiter(hashes, np.uint64, len(documents)) >> 11) * -(2.0**-53))

    def candidates(self, piece: Piece) -> Candidates:
        """A passage runs from one cut to another, so a piece's first and last lines are never held out."""
        text = piece.text.encode()
        padded = text + bytes(DRAWN_BYTES)
        cuts = _cuts(padded, self.passage_bytes)
        starts = cuts[:-1]
        if len(text) > 8 * DRAWN_BYTES:  # near the end a copy would draw another number
            starts = starts[: starts.searchsorted(len(text) - DRAWN_BYTES)]
        hashes = hash_rows(_words_at(padded, starts, DRAWN_BYTES))
        uniform = ((hashes >> 24) * self._multiplier >> 11) * 2.0**-53
        # A cut must begin a passage more often the further off the next is, for each byte to have one chance.
        gaps = cuts[1 : len(starts) + 1] - starts
        return Candidates(cuts, uniform * self.passage_bytes / gaps)

    @cached_property
    def _multiplier(self) -> int:
        return xxh3_64_intdigest(b"", self.seed) | 1


def _cuts(padded: bytes, passage_bytes: int) -> np.ndarray:
    """Where a passage may begin or end: between lines, else between words, else between characters.

    White space counts only after something visible, where subword tokenizers begin a new word anyway.
    """
    codes = np.frombuffer(padded, np.uint8)[:-DRAWN_BYTES]
    before = codes[:-1]
    after = codes[1:]
    enough = max(2 * len(codes) // passage_bytes, 4)
    follows_visible = before > ord(" ")
    for white_space in b"\n ":
        is_cut = (after == white_space) & follows_visible
        if (count := np.count_nonzero(is_cut)) >= enough:
            break
    else:
        is_cut = after & 0xC0 != 0x80
        count = np.count_nonzero(is_cut)
    if count >= THINNED_FROM * enough:
        # Drawing for each of so many would be slow, so the bytes around a cut keep one in eight.
        is_kept = is_cut[3:-1] & ((before[:-4] + before[2:-2] + after[4:]) & 7 == 0)
        (kept,) = is_kept.nonzero()
        if len(kept) >= enough:
            return kept + 4
    return is_cut.nonzero()[0] + 1


def _words_at(text: bytes, positions: np.ndarray, size: int) -> np.ndarray:
    """The `size` bytes at each position, as [positions, words]."""
    windows: np.ndarray = np.ndarray((len(text) - size + 1,), f"V{size}", text, strides=(1,))
    return windows[positions].view(WORD).reshape(len(positions), size // WORD.itemsize)
