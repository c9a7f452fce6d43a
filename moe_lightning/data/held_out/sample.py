"""The seeded sample that is held out: whole documents, and passages of those that are long.

Each document, and each place where a passage could begin, draws a number from the seed and from its own text.
Those that draw less than a threshold are held out. So copies go the same way wherever they lie, and no
tokenizer has a say.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, repeat
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from moe_lightning.data.held_out.cutting import is_record
from moe_lightning.data.held_out.fingerprints import WORD, hash_rows
from moe_lightning.data.readers.chats import Span
from moe_lightning.data.readers.pieces import PIECE_CHARACTERS, Piece
from moe_lightning.data.tokenize.encoding import CHARACTERS_PER_PIECE

# These numbers decide what is held out. A run that has begun cannot continue if one of them changes.
LOOK_AHEAD = 1 << 22  # the characters that are read before the threshold is set
LONGEST_PASSAGE = 4096  # bytes
USUAL_SHORTEST_PASSAGE = 512
SHORTEST_PASSAGE = 128  # in a text that repeats itself
FEWEST_PASSAGES = 32  # unless they would be too short
FEWEST_DOCUMENTS = 8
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
    too_common: frozenset[float] = frozenset()  # the draws of texts whose copies are most of the source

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
        return [place for place in places.tolist() if draws[place] not in self.too_common]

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
    is_cut = (after == ord("\n")) & follows_visible
    if np.count_nonzero(is_cut) < enough:
        is_cut = (after == ord(" ")) & follows_visible
    if np.count_nonzero(is_cut) < enough:
        is_cut = after & 0xC0 != 0x80
    if np.count_nonzero(is_cut) >= THINNED_FROM * enough:
        # Drawing for each of so many would be slow, so the bytes around a cut keep one in eight.
        is_kept = is_cut[3:-1] & ((before[:-4] + before[2:-2] + after[4:]) & 7 == 0)
        if np.count_nonzero(is_kept) >= enough:
            return is_kept.nonzero()[0] + 4
    return is_cut.nonzero()[0] + 1


def _words_at(text: bytes, positions: np.ndarray, size: int) -> np.ndarray:
    """The `size` bytes at each position, as [positions, words]."""
    windows: np.ndarray = np.ndarray((len(text) - size + 1,), f"V{size}", text, strides=(1,))
    return windows[positions].view(WORD).reshape(len(positions), size // WORD.itemsize)


def read_ahead(pieces: Iterator[Piece], characters: float) -> tuple[list[Piece], bool]:
    """The pieces that hold so many characters, and whether there were no more."""
    ahead = []
    size = 0
    for piece in pieces:
        ahead.append(piece)
        size += len(piece.text) + CHARACTERS_PER_PIECE
        if size >= characters:
            return ahead, False
    return ahead, True


def sampler_for(
    pieces: Iterator[Piece], seed: int, fraction: float, max_tokens: int | None
) -> tuple[Sampler, Iterator[Piece]]:
    """The sampler of a source that is read from its start, and all of its pieces still."""
    if max_tokens is not None and max_tokens < LOOK_AHEAD:
        # A token is at least a byte, so this many bytes are sure to be stored.
        ahead, _ = read_ahead(pieces, max(2 * max_tokens, PIECE_CHARACTERS))
        sampler = fit_sampler(ahead, seed, fraction, max_bytes=max_tokens)
    else:
        ahead, is_all = read_ahead(pieces, LOOK_AHEAD)
        sampler = fit_sampler(ahead, seed, fraction, more_follows=not is_all)
    return sampler, chain(_consumed(ahead), pieces)


def _consumed(pieces: list[Piece]) -> Iterator[Piece]:
    """Lets go of each piece as it is taken."""
    pieces.reverse()
    while pieces:
        yield pieces.pop()


def fit_sampler(
    pieces: Sequence[Piece],
    seed: int,
    fraction: float,
    max_bytes: int | None = None,
    more_follows: bool = False,
) -> Sampler:
    """The sampler that holds out as near `fraction` of these pieces as it can, and something if it can."""
    total = sum(len(piece.text.encode()) for piece in pieces)
    total = min(total, max_bytes or total)
    wanted = fraction * total
    passage_bytes = min(max(wanted / FEWEST_PASSAGES, USUAL_SHORTEST_PASSAGE), LONGEST_PASSAGE, wanted)
    characters = min(sum(len(piece.text) for piece in pieces), total)
    longest_document = max(wanted / FEWEST_DOCUMENTS, LONGEST_PASSAGE)
    longest_document = min(longest_document, characters * min(3 * fraction, 1 / 2))
    sampler = Sampler(seed % 2**64, max(int(passage_bytes), 2), int(longest_document))
    if more_follows:
        sampler = replace(sampler, passage_bytes=LONGEST_PASSAGE, longest_document=PIECE_CHARACTERS)
    usual = -math.log1p(-fraction)
    while True:
        draws, sizes = _sizes_by_draw(sampler, pieces, total, fraction)
        is_too_common = sizes > max(total / 2, wanted)
        sampler = replace(sampler, too_common=frozenset(draws[is_too_common].tolist()))
        draws = draws[~is_too_common]
        held_out = sizes[~is_too_common].cumsum()
        if more_follows and wanted / 2 <= sizes[~is_too_common][draws <= usual].sum() <= 2 * wanted:
            return replace(sampler, threshold=usual)
        can_shorten = sampler.passage_bytes >= 2 * SHORTEST_PASSAGE
        if len(draws):
            nearest = np.abs(held_out - wanted).argmin()
            if held_out[nearest] <= 2 * wanted or not can_shorten:
                return replace(sampler, threshold=float(draws[nearest]))
        elif not can_shorten:
            return sampler
        # Even one passage is too much, with all of its copies.
        sampler = replace(sampler, passage_bytes=sampler.passage_bytes // 2)


def _sizes_by_draw(
    sampler: Sampler, pieces: Sequence[Piece], total: int, fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct draws within the first `total` bytes, ascending, and the bytes that each would add."""
    offsets = [0, *accumulate(len(piece.text.encode()) for piece in pieces)]
    whole, long = sampler.by_length(pieces)
    whole = [number for number in whole if offsets[number + 1] <= total]
    draws = [sampler.draws_of([pieces[number].text for number in whole])]
    sizes = [np.diff(offsets)[whole]]
    new_share = fraction / -math.log1p(-fraction)  # of a passage on average, since passages may overlap
    for number in long:
        found = sampler.candidates(pieces[number])
        starts, ends = found.spans(np.arange(len(found.draws)), sampler.passage_bytes)
        fits = offsets[number] + ends <= total
        draws.append(found.draws[fits])
        sizes.append((ends - starts)[fits] * new_share)
    distinct, numbers = np.unique(np.concatenate(draws), return_inverse=True)
    return distinct, np.bincount(numbers, np.concatenate(sizes))
