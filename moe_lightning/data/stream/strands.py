"""How a lane reads its share of one source: in a few *strands*, which it has open at the same time.

On each pass over the source, the lane deals its files to its strands in a seeded order. A strand reads its
files end to end, and cuts their tokens into windows or packs their records into rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from moe_lightning.data.held_out.cutting import is_record
from moe_lightning.data.packing import joined, padded, parts_that_fit
from moe_lightning.data.stream.source import Position, StreamedSource, tokenized
from moe_lightning.data.tokenize.encoding import Encoder
from moe_lightning.data.tokenize.marks import MARKED_DTYPE, STARTS_DOCUMENT
from moe_lightning.data.windows import random_bits
from moe_lightning.seeding import derive_seed

# A saved cursor does not record these numbers, so changing one needs a new version of the cursor.
MAX_OPEN_FILES = 8
SMALL_BUFFER = 1 << 20
MAX_STRANDS_PER_FILE = 8
BYTES_PER_STRAND = 1 << 16


@dataclass(frozen=True)
class Lane:
    """One loader of one process."""

    number: int
    lanes: int
    encoder: Encoder
    context_length: int
    seed: int
    shuffle_buffer: int

    def permutation(self, size: int, *purpose: object) -> list[int]:
        key = np.array([derive_seed(self.seed, "stream", *purpose)], np.uint64)
        return random_bits(key, np.arange(size, dtype=np.uint64)).argsort().tolist()


class LaneShare:
    """What one lane reads of one source: files of its own, or else some of the pieces of every file."""

    def __init__(self, lane: Lane, source: StreamedSource, source_number: int) -> None:
        self.lane = lane
        self.source = source
        self.source_number = source_number
        owners = source.file_owners(lane.lanes)
        if owners is None:
            self.own_files = list(range(source.start.file, len(source.files)))
            self.lanes_per_file = lane.lanes
        else:
            self.own_files = [index for index, owner in owners.items() if owner == lane.number]
            self.lanes_per_file = 1
        self.open_files = min(len(self.own_files), MAX_OPEN_FILES) if lane.shuffle_buffer else 1
        self.strands_per_file = self._strands_per_file()
        self.strands = self.open_files * self.strands_per_file

    def _strands_per_file(self) -> int:
        """A small shuffle buffer would hold only a few long documents, so then a file gets several strands.

        Each of them reads the whole file, which would cost too much for a remote one.
        """
        files = [self.source.files[index] for index in self.own_files]
        if not 0 < self.lane.shuffle_buffer < SMALL_BUFFER or any(file.is_remote for file in files):
            return 1
        mean_bytes = sum(file.size for file in files) // len(files)
        own_bytes = mean_bytes // self.lanes_per_file
        return max(min(own_bytes // BYTES_PER_STRAND, MAX_STRANDS_PER_FILE), 1)

    def file_order(self, pass_number: int, strand: int) -> Sequence[int | None]:
        """The indices of a strand's files. In file order, None stands for a file of another lane."""
        if not self.lane.shuffle_buffer:
            own = set(self.own_files)
            return [index if index in own else None for index in range(len(self.source.files))]
        order = self.lane.permutation(len(self.own_files), "files", self.source_number, pass_number)
        return [self.own_files[index] for index in order[strand % self.open_files :: self.open_files]]

    def strand_bytes(self, pass_number: int, strand: int) -> int:
        order = self.file_order(pass_number, strand)
        return sum(self.source.files[index].size for index in order if index is not None)

    def read(
        self, pass_number: int, strand: int, start: Position | None
    ) -> Iterator[tuple[Position, np.ndarray]]:
        """The tokens of each piece of a strand, from `start` or its beginning to the end of the pass."""
        if start is None:
            start = Position() if self.lane.shuffle_buffer else self.source.start
        turn = self.lane.number
        if self.lane.shuffle_buffer:  # otherwise the first lane would get every strand's first piece
            turn += strand + pass_number
        strand_in_file = strand // self.open_files
        reader = strand_in_file * self.lanes_per_file + turn % self.lanes_per_file
        readers = self.strands_per_file * self.lanes_per_file
        pieces = self.source.reader.pieces(start, self.file_order(pass_number, strand), reader, readers)
        for position, piece, tokens in tokenized(pieces, self.lane.encoder):
            if self.source.is_packed:
                for first, length in parts_that_fit(tokens, is_record(piece), self.lane.context_length + 1):
                    yield replace(position, token=position.token + first), tokens[first : first + length]
                continue
            if readers > 1 and position.token == 0:
                tokens = tokens.astype(MARKED_DTYPE)
                tokens[:1] |= STARTS_DOCUMENT
            yield position, tokens


class _ReadPiece(NamedTuple):
    pass_number: int
    position: Position
    tokens: np.ndarray


class Strand:
    """Tokens that are too few for a window at the end of a pass wait for the next pass.

    Its state is [pass] at the start of a pass, and otherwise [pass, file, piece, token, *assigned].
    """

    def __init__(self, share: LaneShare, number: int, state: Sequence[int]) -> None:
        self.share = share
        self.number = number
        self.pass_number = state[0]
        position = None
        if len(state) > 1:
            position = Position(file=state[1], piece=state[2], token=state[3], assigned=tuple(state[4:]))
        self.unread = share.read(self.pass_number, number, position)
        self.state_before_reading = list(state)
        self.waiting: list[_ReadPiece] = []
        self.used = 0  # tokens of the first waiting piece

    def next_window(self, last_pass: int) -> np.ndarray | None:
        """The next `context_length + 1` tokens, or None if `last_pass` ends first."""
        width = self.share.lane.context_length + 1
        if self.share.source.is_packed:
            return self._next_row(width, last_pass)
        return self._next_cut(width, last_pass)

    def _read_until(self, wanted: int, last_pass: int) -> int:
        """Lets pieces wait until they have so many tokens, or `last_pass` ends. Returns their tokens."""
        available = sum(len(piece.tokens) for piece in self.waiting) - self.used
        while available < wanted:
            found = next(self.unread, None)
            if found is not None:
                position, tokens = found
                self.waiting.append(_ReadPiece(self.pass_number, position, tokens))
                available += len(tokens)
            elif self.pass_number < last_pass:
                self.pass_number += 1
                self.state_before_reading = [self.pass_number]
                self.unread = self.share.read(self.pass_number, self.number, None)
            else:
                break
        return available

    def _next_row(self, width: int, last_pass: int) -> np.ndarray | None:
        """The first record that does not fit begins the next row."""
        if self._read_until(width + 1, last_pass) <= width:
            return None
        *row, first_of_next = self.waiting
        self.waiting = [first_of_next]
        return padded(joined([piece.tokens for piece in row]), width)

    def _next_cut(self, wanted: int, last_pass: int) -> np.ndarray | None:
        """The last token of a window is also the first of the next."""
        available = self._read_until(wanted, last_pass)
        if available < wanted:
            return None
        last = self.waiting[-1]
        end_in_last = len(last.tokens) - (available - wanted)
        parts = [piece.tokens for piece in self.waiting]
        parts[-1] = parts[-1][:end_in_last]
        parts[0] = parts[0][self.used :]
        self.waiting = [last]
        self.used = end_in_last - 1
        return np.concatenate(parts)

    def state(self) -> list[int]:
        if not self.waiting:
            return self.state_before_reading
        pass_number, position, _ = self.waiting[0]
        return [pass_number, position.file, position.piece, position.token + self.used, *position.assigned]
