"""Decides, as a store is built, which of its text is trained on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from moe_lightning.data.held_out.calibration import sampler_for
from moe_lightning.data.held_out.cutting import cut_out
from moe_lightning.data.held_out.exclusion import Exclusion
from moe_lightning.data.held_out.sample import Sampler
from moe_lightning.data.readers.pieces import Piece
from moe_lightning.data.store.index import Side

Sides = dict[int, Side]  # by their number in a batch, for the pieces that are not trained on


class Excluded(NamedTuple):
    """Text that other sources of a mix are validated on. It is read only if the store must be built."""

    key: Any
    read: Callable[[], Exclusion]


@dataclass(frozen=True)
class Division:
    """By default all is on the training side, also an end that is held out later."""

    seed: int = 0
    fraction: float | None = None  # of a sample
    excluded: Excluded | None = None

    def key(self) -> list[Any]:
        return [self.seed, self.fraction, self.excluded and self.excluded.key]

    def begin(self, pieces: Iterator[Piece], max_tokens: int | None) -> tuple["Divider", Iterator[Piece]]:
        sampler = None
        if self.fraction is not None:
            sampler, pieces = sampler_for(pieces, self.seed, self.fraction, max_tokens)
        return Divider(sampler, self.excluded.read() if self.excluded else None), pieces


class Divider:
    def __init__(self, sampler: Sampler | None, exclusion: Exclusion | None) -> None:
        self.sampler = sampler
        self.exclusion = exclusion
        self._previous: Piece | None = None

    def divide(self, batch: list[Piece]) -> tuple[list[Piece], Sides]:
        """Cuts the pieces so that each lies on one side."""
        sampled = self.sampler.spans(batch) if self.sampler else {}
        parts = []
        sides: Sides = {}
        for number, piece in enumerate(batch):
            if number not in sampled and self.exclusion is None:
                parts.append(piece)
                continue
            for part, side in self._parts(piece, sampled.get(number, [])):
                if side is not Side.TRAINING:
                    sides[len(parts)] = side
                parts.append(part)
        return parts, sides

    def _parts(self, piece: Piece, sampled: list[tuple[int, int]]) -> Iterator[tuple[Piece, Side]]:
        if not piece.text:
            yield piece, Side.TRAINING
        for part, is_sampled in cut_out(piece, sampled):
            if is_sampled:
                yield part, Side.HELD_OUT
            elif self.exclusion is None:
                yield part, Side.TRAINING
            else:
                for inner, is_excluded in cut_out(part, self.exclusion.spans(part, self._previous)):
                    yield inner, Side.NEITHER if is_excluded else Side.TRAINING
                self._previous = part
