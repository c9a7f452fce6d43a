"""The order of a lane's windows, and the state from which that order goes on.

A lane takes windows from its strands in turn, gathers them in *blocks* of the shuffle buffer's size, and
permutes each block. A block is a function of the state at its start, so that state and an offset resume it.
File order is the case of one strand, and blocks of one window.
"""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

import numpy as np

from moe_lightning.data.stream.source import StreamedSource
from moe_lightning.data.stream.strands import Lane, LaneShare, Strand
from moe_lightning.data.windows import Mixer
from moe_lightning.errors import UserError

State = dict[str, Any]  # plain data, which goes into a checkpoint as it is


class _ShuffledWindows:
    """A lane's endless windows of one source. `state` resumes after the last one that was given out."""

    def __init__(self, share: LaneShare, state: State | None) -> None:
        self.share = share
        self.lane = share.lane
        buffer_tokens = int(self.lane.shuffle_buffer * share.source.share)
        self.block_windows = max(buffer_tokens // self.lane.context_length, 1)
        self.state: State = state or {
            "block": 0,
            "offset": 0,
            "pass": 0,
            "taken": [0] * share.strands,
            "strands": [[0]] * share.strands,
        }
        self.strands = [Strand(share, number, each) for number, each in enumerate(self.state["strands"])]
        self._enter_pass(self.state["pass"], list(self.state["taken"]))

    def _enter_pass(self, number: int, taken: list[int]) -> None:
        self.pass_number = number
        self.taken = taken  # the windows that each strand has given in this pass
        self.strand_bytes = [max(self.share.strand_bytes(number, each.number), 1) for each in self.strands]

    def _progress(self, strand: Strand) -> float:
        return self.taken[strand.number] / self.strand_bytes[strand.number]

    def _next_window(self) -> np.ndarray | None:
        """The strand that is furthest behind gives it, so that all end together. None ends the pass."""
        for strand in sorted(self.strands, key=self._progress):
            window = strand.next_window(self.pass_number)
            if window is not None:
                self.taken[strand.number] += 1
                return window
        return None

    def _read_block(self) -> Iterator[np.ndarray]:
        """The windows of the next block, which is cut short by the end of a pass."""
        for _ in range(self.block_windows):
            window = self._next_window()
            if window is None:
                self._check_has_text()
                self._enter_pass(self.pass_number + 1, [0] * len(self.strands))
                return
            yield window

    def _check_has_text(self) -> None:
        """A file's first piece goes to another lane on each pass, so every lane has had its turn by now."""
        lanes = self.lane.lanes
        if self.pass_number >= lanes and not any(strand.waiting for strand in self.strands):
            raise UserError(
                f"{self.share.source.name} has no text for one of {lanes} loaders. Use --data.stream=false"
            )

    def _state_at_start_of(self, block_number: int) -> State:
        return {
            "block": block_number,
            "offset": 0,
            "pass": self.pass_number,
            "taken": list(self.taken),
            "strands": [strand.state() for strand in self.strands],
        }

    def _order_of(self, block_number: int, size: int) -> Sequence[int]:
        if size <= 1:
            return range(size)
        return self.lane.permutation(size, "block", self.share.source_number, self.lane.number, block_number)

    def __iter__(self) -> Iterator[np.ndarray]:
        start = self.state
        block = list(self._read_block())
        while True:
            next_start = self._state_at_start_of(start["block"] + 1)
            order = self._order_of(start["block"], len(block))
            # The next block is read a window at a time, so that training never waits for a whole one.
            unread = self._read_block()
            next_block: list[np.ndarray] = []
            for offset in range(start["offset"], len(block)):
                next_block.extend(islice(unread, 1))
                self.state = {**start, "offset": offset + 1}
                yield block[order[offset]]
            next_block.extend(unread)
            start = next_start
            block = next_block


def lane_batches(
    sources: Sequence[StreamedSource], lane: Lane, rows: int, state: State
) -> Iterator[tuple[np.ndarray, State]]:
    """A lane's windows in batches of `rows`, each with the state that resumes after it.

    An empty state is the start.
    """
    shuffled = []
    for number, source in enumerate(sources):
        source_state = state["sources"][number] if state else None
        shuffled.append(_ShuffledWindows(LaneShare(lane, source, number), source_state))
    windows = [iter(each) for each in shuffled]
    mixer = Mixer([source.share for source in sources])
    for first_row in count(state.get("rows", 0), rows):
        batch = []
        for row in range(first_row, first_row + rows):
            source_number, _ = mixer(row)
            batch.append(next(windows[source_number]))
        yield np.stack(batch), {"rows": first_row + rows, "sources": [each.state for each in shuffled]}
