"""A source that is read straight from its files: what is held out, and how the rest is shared out.

Each loader of each process is a *lane*. The lanes share a source out among themselves without talking to
each other. `lanes.py` has the order in which each reads its share.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, tee

import numpy as np

from moe_lightning.data.readers.documents import read_file
from moe_lightning.data.readers.pieces import Piece
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.sources.mix import Listings, WeightedSource
from moe_lightning.data.sources.source import Source, SourceFile, no_text
from moe_lightning.data.tokenize.encoding import Encoder, in_batches
from moe_lightning.data.windows import too_short
from moe_lightning.errors import UserError

BATCH_CHARACTERS = 1 << 16
# Lanes take whole files if their bytes then differ by at most this ratio. Otherwise they share out pieces.
MAX_IMBALANCE = 1.05
# This many times `val_tokens` are read of a validation source. Its windows spread over that, as in a store.
VALIDATION_READ_FACTOR = 16


@dataclass(frozen=True)
class Position:
    """Where a token lies in a list of files."""

    file: int = 0
    piece: int = 0
    token: int = 0
    assigned: tuple[int, ...] = ()  # if several readers share the pieces, the characters that each has had


@dataclass(frozen=True)
class StreamedSource:
    name: str
    share: float
    source: Source
    files: Sequence[SourceFile]
    start: Position  # of the first token that is not held out
    validation: np.ndarray

    def pieces(
        self, start: Position, order: Sequence[int | None] | None = None, reader: int = 0, readers: int = 1
    ) -> Iterator[tuple[Position, Piece]]:
        """One reader's share of the pieces, from `start` on. Each goes to the reader that has had least.

        `order` has the indices of the files to read, where None is passed over. A position's `file` is then
        an index into `order`.
        """
        if order is None:
            order = range(len(self.files))
        assigned = list(start.assigned or [0] * readers)
        for file in range(start.file, len(order)):
            index = order[file]
            if index is None:
                continue
            first = (start.piece, start.token) if file == start.file else (0, 0)
            if index == self.start.file:
                first = max(first, (self.start.piece, self.start.token))
            first_piece, first_token = first
            numbered = enumerate(read_file(self.source, self.files[index]))
            for number, piece in islice(numbered, first_piece, None):
                if not piece.text:
                    continue
                owner = assigned.index(min(assigned))
                if owner == reader:
                    token = first_token if number == first_piece else 0
                    yield Position(file, number, token, tuple(assigned) if readers > 1 else ()), piece
                assigned[owner] += len(piece.text)

    def file_owners(self, lanes: int) -> dict[int, int] | None:
        """The lane of each training file, if whole files share the source out evenly."""
        lane_bytes = [0] * lanes
        owners = {}
        for index in range(self.start.file, len(self.files)):
            lane = lane_bytes.index(min(lane_bytes))
            owners[index] = lane
            lane_bytes[lane] += self.files[index].size
        # File sizes include the held-out part, so in a small corpus they overstate a lane's share.
        is_large = min(lane_bytes) > 100 * len(self.validation)
        is_even = max(lane_bytes) <= MAX_IMBALANCE * min(lane_bytes)
        return owners if is_large and is_even else None

    def check_length(self, encoder: Encoder, context_length: int) -> None:
        length = 0
        for _, tokens in tokenized(self.pieces(self.start), encoder):
            length += len(tokens)
            if length > context_length:
                return
        raise too_short(self.name, context_length)

    def check_lanes(self, lanes: int) -> None:
        """Every process makes this check, so that none waits for another that has nothing to read."""
        first_pieces = list(islice(self.pieces(self.start), lanes))
        if len(first_pieces) < lanes:
            raise UserError(
                f"{self.name} is too small to stream to {lanes} loaders once its validation part is held "
                "out. Use --data.stream=false"
            )


def tokenized(
    pieces: Iterator[tuple[Position, Piece]], encoder: Encoder
) -> Iterator[tuple[Position, np.ndarray]]:
    """Each piece's tokens, from its position on."""
    for_positions, for_encoding = tee(pieces)
    for batch in in_batches((piece for _, piece in for_encoding), BATCH_CHARACTERS):
        tokens, lengths = encoder.encode(batch)
        for piece_tokens in np.split(tokens, lengths.cumsum()[:-1]):
            position, _ = next(for_positions)
            yield position, piece_tokens[position.token :]


def open_source(
    entry: WeightedSource, listings: Listings, settings: DataSettings, encoder: Encoder
) -> StreamedSource:
    """Reads just enough to know the source's validation tokens."""

    def with_nothing_held_out(source: Source) -> StreamedSource:
        return StreamedSource(entry.name, entry.share, source, listings[source], Position(), np.empty(0))

    wanted = math.inf
    if settings.val_tokens is not None:
        wanted = max(round(settings.val_tokens * entry.share), 1) + 1  # the first token is no target
    train = with_nothing_held_out(entry.source)
    if entry.validation is not None:
        whole = with_nothing_held_out(entry.validation)
        validation, _ = _hold_out_start(whole, encoder, wanted * VALIDATION_READ_FACTOR, max_fraction=1)
        return replace(train, validation=validation)
    if settings.val_tokens is None and settings.val_fraction < 1:
        raise UserError(
            "a stream's length is unknown, so a fraction of it cannot be held out. "
            "Set data.val_tokens, or data.val_source"
        )
    validation, start = _hold_out_start(train, encoder, wanted, settings.val_fraction)
    return replace(train, start=start, validation=validation)


def _hold_out_start(
    stream: StreamedSource, encoder: Encoder, wanted: float, max_fraction: float
) -> tuple[np.ndarray, Position]:
    """The first `wanted` tokens, but at most `max_fraction` of all, and where training may begin."""
    positions = []
    pieces = []
    tokens_read = 0
    for position, tokens in tokenized(stream.pieces(Position()), encoder):
        positions.append(position)
        pieces.append(tokens)
        tokens_read += len(tokens)
        if tokens_read * max_fraction >= wanted:
            break
    if tokens_read == 0:
        raise no_text(stream.source)
    held_out = int(min(wanted, tokens_read * max_fraction))
    held_out = min(max(held_out, 2), tokens_read)
    validation = np.concatenate(pieces)[:held_out]

    ends = np.cumsum([len(tokens) for tokens in pieces])
    last = int(np.searchsorted(ends, held_out))
    # The rest of the last piece is not trained on either, unless that is most of the text.
    if ends[last] == held_out or ends[last] <= min(2 * held_out, tokens_read - 1):
        return validation, replace(positions[last], piece=positions[last].piece + 1)
    start_of_last = int(ends[last]) - len(pieces[last])
    return validation, replace(positions[last], token=held_out - start_of_last)
