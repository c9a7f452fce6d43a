"""Sets a sampler up from the start of a source, or from all of it if that is small."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from moe_lightning.data.held_out.sample import Sampler
from moe_lightning.data.readers.pieces import PIECE_CHARACTERS, Piece
from moe_lightning.data.tokenize.encoding import CHARACTERS_PER_PIECE

# These numbers decide what is held out. A run that has begun cannot continue if one of them changes.
LOOK_AHEAD = 1 << 22  # the characters that are read before the threshold is set
LONGEST_PASSAGE = 4096  # bytes
USUAL_SHORTEST_PASSAGE = 512
SHORTEST_PASSAGE = 128  # in a text that repeats itself
FEWEST_PASSAGES = 64  # unless they would be too short
FEWEST_DOCUMENTS = 16
MOST_STRATA = 16


class Units(NamedTuple):
    """The documents and passages that could be held out, by ascending draw. Copies share a draw."""

    draws: np.ndarray
    sizes: np.ndarray  # the bytes that each would add
    places: np.ndarray  # from 0 at the source's start to 1 at its end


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
    is_all = not more_follows and (max_bytes is None or total <= max_bytes)
    total = min(total, max_bytes or total)
    wanted = fraction * total
    if more_follows:
        sampler = Sampler(seed % 2**64, LONGEST_PASSAGE, PIECE_CHARACTERS)
    else:
        sampler = _sampler_for_size(pieces, seed, fraction, total)
    usual = -math.log1p(-fraction)
    while True:
        units = _units(sampler, pieces, total, fraction)
        draws, copies = np.unique(units.draws, return_inverse=True)
        sizes = np.bincount(copies, units.sizes)
        is_too_common = sizes > max(total / 2, wanted)
        sampler = replace(sampler, passed_over=frozenset(draws[is_too_common].tolist()))
        draws = draws[~is_too_common]
        sizes = sizes[~is_too_common]
        if more_follows and wanted / 2 <= sizes[draws <= usual].sum() <= 2 * wanted:
            return replace(sampler, threshold=usual)
        can_shorten = sampler.passage_bytes >= 2 * SHORTEST_PASSAGE
        if len(draws):
            held_out = sizes.cumsum()
            nearest = int(np.abs(held_out - wanted).argmin())
            if held_out[nearest] <= 2 * wanted or not can_shorten:
                sampler = replace(sampler, threshold=float(draws[nearest]))
                strata = min((nearest + 1) // 2, MOST_STRATA)
                return _stratified(sampler, units, wanted, strata) if is_all and strata > 1 else sampler
        elif not can_shorten:
            return sampler
        # Even one passage is too much, with all of its copies.
        sampler = replace(sampler, passage_bytes=sampler.passage_bytes // 2)


def _sampler_for_size(pieces: Sequence[Piece], seed: int, fraction: float, total: int) -> Sampler:
    """A small source needs small units, or too few would be drawn to stand for it."""
    wanted = fraction * total
    passage_bytes = min(max(wanted / FEWEST_PASSAGES, USUAL_SHORTEST_PASSAGE), LONGEST_PASSAGE, wanted)
    characters = min(sum(len(piece.text) for piece in pieces), total)
    longest_document = max(wanted / FEWEST_DOCUMENTS, LONGEST_PASSAGE)
    longest_document = min(longest_document, characters * min(3 * fraction, 1 / 2))
    return Sampler(seed % 2**64, max(int(passage_bytes), 2), int(longest_document))


def _units(sampler: Sampler, pieces: Sequence[Piece], total: int, fraction: float) -> Units:
    """Those within the first `total` bytes."""
    offsets = np.array([0, *accumulate(len(piece.text.encode()) for piece in pieces)])
    whole, long = sampler.by_length(pieces)
    draws = [sampler.draws_of([pieces[number].text for number in whole])]
    starts = [offsets[:-1][whole]]
    ends = [offsets[1:][whole]]
    for number in long:
        found = sampler.candidates(pieces[number])
        own_starts, own_ends = found.spans(np.arange(len(found.draws)), sampler.passage_bytes)
        draws.append(found.draws)
        starts.append(offsets[number] + own_starts)
        ends.append(offsets[number] + own_ends)
    all_draws, all_starts, all_ends = (np.concatenate(each) for each in (draws, starts, ends))
    sizes = (all_ends - all_starts).astype(float)
    sizes[len(whole) :] *= fraction / -math.log1p(-fraction)  # since passages may overlap
    order = all_draws.argsort(kind="stable")
    order = order[all_ends[order] <= total]
    return Units(all_draws[order], sizes[order], all_starts[order] / max(total, 1))


def _stratified(sampler: Sampler, units: Units, wanted: float, strata: int) -> Sampler:
    """Takes as much from each stretch of the source, where chance would favour one subject or another."""
    quota = wanted / strata
    taken = [0.0] * strata
    full: set[int] = set()
    passed_over = set(sampler.passed_over)
    threshold = None
    columns = zip(
        units.draws.tolist(), units.sizes.tolist(), (units.places * strata).astype(int).tolist(), strict=True
    )
    for draw, size, stratum in columns:
        if draw != threshold and draw not in passed_over:  # it is the first of its copies
            if len(full) == strata or sum(taken) >= wanted:
                break
            if stratum in full or taken[stratum] + size / 2 > quota:
                full.add(stratum)
                passed_over.add(draw)
            else:
                threshold = draw
        if draw == threshold:
            taken[stratum] += size
    if threshold is None or sum(taken) < wanted / 2:
        return sampler
    return replace(
        sampler, threshold=threshold, passed_over=frozenset(each for each in passed_over if each < threshold)
    )
