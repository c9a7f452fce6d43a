"""The order of a stream's windows, and the state from which that order goes on.

On each pass a lane deals its files, in a seeded order, to a few *strands*, and takes windows from them in
turn. It gathers those in *blocks*, and permutes each. A block is a function of the state at its start, so
that state and an offset resume it. File order is the case of one strand, and blocks of one window.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np

from moe_lightning.data.stream.source import Cursor, StreamedSource, encoded
from moe_lightning.data.tokenize.encoding import Encoder
from moe_lightning.data.tokenize.marks import AFTER_GAP, MARKED
from moe_lightning.data.windows import Mixer, scramble
from moe_lightning.errors import UserError
from moe_lightning.seeding import derive_seed

DEFAULT_SHUFFLE_BUFFER = 1 << 22
# Other numbers here would change the order of runs under way.
FILES_AT_ONCE = 8
SMALL_BUFFER, PLACES_IN_FILE, BYTES_PER_PLACE = 1 << 20, 8, 1 << 16

State = dict[str, Any]


@dataclass(frozen=True)
class Lane:
    number: int
    lanes: int
    encoder: Encoder
    context_length: int
    seed: int
    shuffle_buffer: int

    def permutation(self, size: int, *place: object) -> list[int]:
        key = np.array([derive_seed(self.seed, "stream", *place)], np.uint64)
        return scramble(key, np.arange(size, dtype=np.uint64)).argsort().tolist()


class _Share:
    """What one lane reads of one source."""

    def __init__(self, lane: Lane, source: StreamedSource, source_number: int) -> None:
        self.lane, self.source, self.source_number = lane, source, source_number
        self.owners = owners = source.owners(lane.lanes)
        trained = range(source.start.shard, len(source.shards))
        self.own = [index for index in trained if not owners or owners[index] == lane.number]
        self.open_files = min(len(self.own), FILES_AT_ONCE) if lane.shuffle_buffer else 1
        self.places = self._places_in_file()
        self.strands = self.open_files * self.places

    def _places_in_file(self) -> int:
        """A small block would hold only a few long documents, so several strands share a file's out."""
        shards = [self.source.shards[index] for index in self.own]
        if not 0 < self.lane.shuffle_buffer < SMALL_BUFFER or any("://" in each.path for each in shards):
            return 1
        size = sum(shard.size for shard in shards) // len(shards) // (1 if self.owners else self.lane.lanes)
        return max(min(size // BYTES_PER_PLACE, PLACES_IN_FILE), 1)

    def files(self, pass_number: int, strand: int) -> Sequence[int | None]:
        if not self.lane.shuffle_buffer:
            own = set(self.own)
            return [index if index in own else None for index in range(len(self.source.shards))]
        order = self.lane.permutation(len(self.own), "files", self.source_number, pass_number)
        return [self.own[index] for index in order[strand % self.open_files :: self.open_files]]

    def runs(self, pass_number: int, strand: int, at: Cursor | None) -> Iterator[tuple[Cursor, np.ndarray]]:
        """The tokens of each piece of a strand, from `at` or its start to the end of the pass."""
        lane = self.lane
        number, lanes = (0, 1) if self.owners else (lane.number, lane.lanes)
        if lane.shuffle_buffer:  # or the first lane would get every strand's first piece
            number = (number + strand + pass_number) % lanes
        at = at or (Cursor() if lane.shuffle_buffer else self.source.start)
        reader = strand // self.open_files * lanes + number
        pieces = self.source.pieces(reader, lanes * self.places, at, self.files(pass_number, strand))
        for cursor, run in encoded(pieces, lane.encoder):
            if cursor.assigned and not cursor.token:  # several readers share out the pieces
                run = run.astype(MARKED)
                run[:1] |= AFTER_GAP
            yield cursor, run


class _Strand:
    """Some files' tokens, end to end. What is too short for a window waits for the next pass."""

    def __init__(self, share: _Share, number: int, cursor: Sequence[int]) -> None:
        self.share, self.number = share, number
        self.pass_number, *at = cursor
        place = Cursor(at[0], at[1], at[2], tuple(at[3:])) if at else None
        self.runs = share.runs(self.pass_number, number, place)
        self.start = list(cursor)
        self.waiting: list[tuple[int, Cursor, np.ndarray]] = []  # pass, place and tokens of each piece
        self.used = 0  # of the first of them

    def window(self, last_pass: int) -> np.ndarray | None:
        """The next `context_length + 1` tokens. The last is also the first of the next window."""
        length = self.share.lane.context_length
        missing = self.used + length + 1 - sum(len(run) for _, _, run in self.waiting)
        while missing > 0:
            if found := next(self.runs, None):
                self.waiting.append((self.pass_number, *found))
                missing -= len(found[1])
            elif self.pass_number < last_pass:
                self.pass_number += 1
                self.start = [self.pass_number]
                self.runs = self.share.runs(self.pass_number, self.number, None)
            else:
                return None
        runs = [run for _, _, run in self.waiting]
        parts = [runs[0][self.used :], *runs[1:]]
        parts[-1] = parts[-1][: len(parts[-1]) + missing]
        self.waiting, self.used = self.waiting[-1:], len(runs[-1]) + missing - 1
        return np.concatenate(parts)

    def cursor(self) -> list[int]:
        if not self.waiting:
            return self.start
        pass_number, at, _ = self.waiting[0]
        return [pass_number, at.shard, at.piece, at.token + self.used, *at.assigned]


class _Blocks:
    """A lane's endless windows of one source."""

    def __init__(self, share: _Share, state: State | None) -> None:
        self.share, lane = share, share.lane
        self.size = max(int(lane.shuffle_buffer * share.source.share) // lane.context_length, 1)
        self.state = state = state or _first_state([[0]] * share.strands)
        self.strands = [_Strand(share, number, cursor) for number, cursor in enumerate(state["strands"])]
        self._enter_pass(state["pass"], list(state["taken"]))

    def _enter_pass(self, number: int, taken: list[int]) -> None:
        self.pass_number, self.taken, shards = number, taken, self.share.source.shards
        files = (self.share.files(number, strand) for strand in range(len(self.strands)))
        self.sizes = [max(sum(shards[i].size for i in each if i is not None), 1) for each in files]

    def _read_block(self) -> Iterator[np.ndarray]:
        """The strands give windows by their files' sizes, so that they end together. A pass ends a block."""
        for _ in range(self.size):
            for strand in sorted(self.strands, key=lambda s: self.taken[s.number] / self.sizes[s.number]):
                if (window := strand.window(self.pass_number)) is not None:
                    self.taken[strand.number] += 1
                    yield window
                    break
            else:
                lanes = self.share.lane.lanes
                if self.pass_number >= lanes and not any(strand.waiting for strand in self.strands):
                    raise UserError(
                        f"{self.share.source.name} has no text for one of {lanes} loaders. "
                        "Use --data.stream=false"
                    )
                self._enter_pass(self.pass_number + 1, [0] * len(self.strands))
                return

    def __iter__(self) -> Iterator[np.ndarray]:
        lane, start, block = self.share.lane, self.state, list(self._read_block())
        for number in count(start["block"]):
            following = {
                "block": number + 1,
                "offset": 0,
                "pass": self.pass_number,
                "taken": list(self.taken),
                "strands": [strand.cursor() for strand in self.strands],
            }
            place = "block", self.share.source_number, lane.number, number
            order = lane.permutation(len(block), *place) if len(block) > 1 else range(len(block))
            unread, read = self._read_block(), list[np.ndarray]()
            for offset in range(start["offset"], len(block)):
                read += islice(unread, 1)  # a window at a time, so that training never waits for a block
                self.state = {**start, "offset": offset + 1}
                yield block[order[offset]]
            start, block = following, [*read, *unread]


def _first_state(cursors: list[list[int]]) -> State:
    return {"block": 0, "offset": 0, "pass": 0, "taken": [0] * len(cursors), "strands": cursors}


def from_version_1(state: State) -> State:
    """That version read in file order, and had one cursor for each source."""
    return state and {"rows": state["rows"], "sources": [_first_state([[0, *at]]) for at in state["cursors"]]}


def lane_batches(
    sources: Sequence[StreamedSource], lane: Lane, rows: int, state: State
) -> Iterator[tuple[np.ndarray, State]]:
    """A lane's windows in batches of `rows`, each with the state that resumes after it."""
    states = state["sources"] if state else [None] * len(sources)
    blocks = [_Blocks(_Share(lane, source, n), states[n]) for n, source in enumerate(sources)]
    windows, mixer = [iter(each) for each in blocks], Mixer([source.share for source in sources])
    for first in count(state.get("rows", 0), rows):
        batch = np.stack([next(windows[mixer(row)[0]]) for row in range(first, first + rows)])
        yield batch, {"rows": first + rows, "sources": [each.state for each in blocks]}
