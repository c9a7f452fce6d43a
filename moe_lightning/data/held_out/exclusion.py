"""Takes text that is scored out of the training text, as that is read."""

from collections.abc import Mapping, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from moe_lightning.data.held_out.cutting import is_record, without
from moe_lightning.data.held_out.excerpts import ValidationText
from moe_lightning.data.held_out.fingerprints import (
    BLOCK_BYTES,
    FINGERPRINT_BYTES,
    HashSet,
    block_hashes,
    fingerprints,
    fingerprints_everywhere,
    shared_spans,
)
from moe_lightning.data.readers.chats import Span
from moe_lightning.data.readers.pieces import Piece

EXCLUDED_BYTES = 1 << 20  # the most of a sample that is taken out of training. Its hashes stay in memory
# If a source's training text has more than this share of its own sample, as with near-copies, too little is
# left to score. Training then gives that text up, unless that is more than this share of it too.
MOST_LOST = 0.5


class Exclusion:
    """`sampled` has the held-out spans by their piece's hash, since they may be too short to be found."""

    def __init__(self, scored: Sequence[ValidationText], sampled: Mapping[int, list[Span]]) -> None:
        self._sampled = sampled
        self._hashes = {each for text in scored for each in text.hashes[text.is_excerpt_scored].tolist()}
        found = [fingerprints_everywhere(text.text.tobytes())[1] for text in scored]
        self._fingerprints = HashSet(np.concatenate([np.empty(0, np.uint64), *found]))

    def spans(self, piece: Piece, previous: Piece | None) -> list[Span]:
        """What must go, in bytes. A passage may begin in the `previous` piece.

        A record goes whole. So does a near-copy of a document, whose rest may be too broken up to be found.
        """
        text = piece.text.encode()
        own_hash = xxh3_64_intdigest(text)
        if own_hash in self._hashes:
            return [(0, len(text))]
        before = b""
        if previous is not None and not previous.ends_document:
            before = previous.text[-(FINGERPRINT_BYTES + BLOCK_BYTES) :].encode()
        copies = []
        joined = before + text
        if len(joined) >= FINGERPRINT_BYTES:
            blocks = np.flatnonzero(self._fingerprints.contains(fingerprints(block_hashes(joined))))
            for start, end in shared_spans(joined, blocks * BLOCK_BYTES):
                copies.append((max(start - len(before), 0), max(end - len(before), 0)))
        sampled = self._sampled.get(own_hash, [])
        spans = sorted([*sampled, *copies])
        if spans and (is_record(piece) or (not sampled and _is_near_copy(piece, copies))):
            return [(0, len(text))]
        return spans


def _is_near_copy(piece: Piece, copies: list[Span]) -> bool:
    is_document = piece.starts_document and piece.ends_document
    return is_document and len(without(piece, copies).text) < len(piece.text) / 2


def is_crowded_out(alone: Sequence[ValidationText], in_mix: Sequence[ValidationText]) -> bool:
    """Whether the other sources of a mix hold so much of a source's sample that they must give it up.

    Where they hold little of it, that is left out of the score, so that training keeps its boilerplate.
    """
    return sum(text.scored_bytes for text in in_mix) < sum(text.scored_bytes for text in alone) / 2
