"""A source that is read straight from its files, and how it is shared out.

Each loader of each process is a *lane*. The lanes share a source out among themselves without talking to
each other. `lanes.py` has the order in which each reads its share.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee

import numpy as np

from moe_lightning.data.corpus import Validation
from moe_lightning.data.held_out.cutting import is_record, without
from moe_lightning.data.held_out.excerpts import ValidationText
from moe_lightning.data.held_out.exclusion import Exclusion
from moe_lightning.data.readers.documents import read_file
from moe_lightning.data.readers.pieces import Piece
from moe_lightning.data.sources.source import Source, SourceFile
from moe_lightning.data.tokenize.encoding import Encoder, in_batches
from moe_lightning.data.windows import too_short
from moe_lightning.errors import UserError

BATCH_CHARACTERS = 1 << 16
# Lanes take whole files if their bytes then differ by at most this ratio. Otherwise they share out pieces.
MAX_IMBALANCE = 1.05


@dataclass(frozen=True)
class Position:
    """Where a token lies in a list of files."""

    file: int = 0
    piece: int = 0
    token: int = 0
    assigned: tuple[int, ...] = ()  # if several readers share the pieces, the characters that each has had


@dataclass(frozen=True)
class SourceReader:
    """Reads a source's training text."""

    source: Source
    files: Sequence[SourceFile]
    start: Position = Position()  # of the first token that is not held out
    exclusion: Exclusion | None = None
    refuses_records: bool = False  # since the source is cut into windows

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
            previous = None
            for number, piece in enumerate(read_file(self.source, self.files[index])):
                if number >= first_piece and piece.text:
                    owner = assigned.index(min(assigned))
                    if owner == reader and (kept := self._for_training(piece, previous, index)).text:
                        token = first_token if number == first_piece else 0
                        yield Position(file, number, token, tuple(assigned) if readers > 1 else ()), kept
                    assigned[owner] += len(piece.text)
                previous = piece

    def _for_training(self, piece: Piece, previous: Piece | None, file: int) -> Piece:
        if self.refuses_records and is_record(piece):
            raise UserError(
                f"{self.files[file].path} holds chats or prompts, and {self.source.name} began as plain "
                "text. Make them two sources of a mix, or use --data.stream=false"
            )
        if self.exclusion is not None and (spans := self.exclusion.spans(piece, previous)):
            return without(piece, spans)
        return piece


@dataclass(frozen=True)
class StreamedSource:
    name: str
    share: float
    reader: SourceReader
    is_packed: bool
    validation: Validation
    held_out: Sequence[ValidationText]
    held_out_margin: int  # a lane with more bytes than this hardly misses what is held out

    @property
    def files(self) -> Sequence[SourceFile]:
        return self.reader.files

    @property
    def start(self) -> Position:
        return self.reader.start

    def file_owners(self, lanes: int) -> dict[int, int] | None:
        """The lane of each training file, if whole files share the source out evenly."""
        lane_bytes = [0] * lanes
        owners = {}
        for index in range(self.start.file, len(self.files)):
            lane = lane_bytes.index(min(lane_bytes))
            owners[index] = lane
            lane_bytes[lane] += self.files[index].size
        # File sizes include the held-out part, so in a small corpus they overstate a lane's share.
        is_large = min(lane_bytes) > self.held_out_margin
        is_even = max(lane_bytes) <= MAX_IMBALANCE * min(lane_bytes)
        return owners if is_large and is_even else None

    def check_length(self, encoder: Encoder, context_length: int) -> None:
        length = 0
        for _, _, tokens in tokenized(self.reader.pieces(self.start), encoder):
            length += len(tokens)
            if length > context_length or self.is_packed:
                return
        raise too_short(self.name, context_length)

    def check_lanes(self, lanes: int) -> None:
        """Every process makes this check, so that none waits for another that has nothing to read."""
        first_pieces = list(islice(self.reader.pieces(self.start), lanes))
        if len(first_pieces) < lanes:
            raise UserError(
                f"{self.name} is too small to stream to {lanes} loaders once its validation part is held "
                "out. Use --data.stream=false"
            )


def encoded(pieces: Iterable[Piece], encoder: Encoder) -> Iterator[tuple[Piece, np.ndarray]]:
    """Each piece with its tokens."""
    for batch in in_batches(pieces, BATCH_CHARACTERS):
        tokens, lengths = encoder.encode(batch)
        yield from zip(batch, np.split(tokens, lengths.cumsum()[:-1]), strict=True)


def tokenized(
    pieces: Iterator[tuple[Position, Piece]], encoder: Encoder
) -> Iterator[tuple[Position, Piece, np.ndarray]]:
    """Each piece with its tokens from its position on."""
    for_positions, for_encoding = tee(pieces)
    for piece, tokens in encoded((piece for _, piece in for_encoding), encoder):
        position, _ = next(for_positions)
        yield position, piece, tokens[position.token :]
