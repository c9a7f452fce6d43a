"""A source that is read straight from its files: what is held out, and how the rest is shared out.

Each worker of each process is a *lane*. The lanes share a source out among themselves without talking to
each other. `lanes.py` has the order in which each reads its share.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice, tee

import numpy as np

from moe_lightning.data.readers.documents import Piece, read_shard
from moe_lightning.data.settings import DataSettings, WeightedSource
from moe_lightning.data.sources.listing import Shard, Source, list_shards
from moe_lightning.data.store.tokens import no_text
from moe_lightning.data.tokenize.encoding import Encoder, in_batches
from moe_lightning.data.windows import too_short
from moe_lightning.errors import UserError

BATCH_CHARACTERS = HEAD_BYTES = 1 << 16
# Lanes take whole files if their bytes then differ by at most this ratio. Otherwise they share out pieces.
MAX_IMBALANCE = 1.05
# A validation source is read for this many times `val_tokens`. Its windows spread over that, as in a store.
VALIDATION_REACH = 16


@dataclass(frozen=True)
class Cursor:
    """The place of a token in a list of files. `assigned` counts each reader's characters before it."""

    shard: int = 0
    piece: int = 0
    token: int = 0
    assigned: tuple[int, ...] = ()


@dataclass(frozen=True)
class StreamedSource:
    name: str
    share: float
    source: Source
    shards: list[Shard]
    start: Cursor  # the first token that is not held out
    validation: np.ndarray
    head: str | None = None  # a hash of its first bytes, which tells it from other files of its sizes

    def pieces(
        self, reader: int, readers: int, at: Cursor, files: Sequence[int | None] | None = None
    ) -> Iterator[tuple[Cursor, Piece]]:
        """One reader's share of the pieces, from `at` on. `files` index the shards; None is passed over."""
        files = range(len(self.shards)) if files is None else files
        assigned = list(at.assigned or [0] * readers)
        for place in range(at.shard, len(files)):
            if (index := files[place]) is None:
                continue
            first = (at.piece, at.token) if place == at.shard else (0, 0)
            if index == self.start.shard:
                first = max(first, (self.start.piece, self.start.token))
            pieces = enumerate(read_shard(self.source, self.shards[index]))
            for number, piece in islice(pieces, first[0], None):
                if not piece[0]:
                    continue
                if (owner := assigned.index(min(assigned))) == reader:
                    token = first[1] if number == first[0] else 0
                    yield Cursor(place, number, token, tuple(assigned) if readers > 1 else ()), piece
                assigned[owner] += len(piece[0])

    def owners(self, lanes: int) -> list[int] | None:
        """The lane of each file, if whole files share the source out evenly."""
        sizes = [0] * lanes
        owners = [-1] * self.start.shard
        for shard in self.shards[self.start.shard :]:
            owners.append(sizes.index(min(sizes)))
            sizes[owners[-1]] += shard.size
        # File sizes include the held-out part, so in a small corpus they overstate a lane's share.
        large = min(sizes) > 100 * len(self.validation)
        return owners if large and max(sizes) <= MAX_IMBALANCE * min(sizes) else None

    def check_length(self, encoder: Encoder, context_length: int) -> None:
        lengths = (len(run) for _, run in encoded(self.pieces(0, 1, self.start), encoder))
        if not any(total > context_length for total in accumulate(lengths)):
            raise too_short(self.name, context_length)

    def check_lanes(self, lanes: int) -> None:
        """Every process makes this check, so that none waits for another that has nothing to read."""
        if len(list(islice(self.pieces(0, 1, self.start), lanes))) < lanes:
            raise UserError(
                f"{self.name} is too small to stream to {lanes} loaders once its validation part is held "
                "out. Use --data.stream=false"
            )


def open_stream(entry: WeightedSource, settings: DataSettings, encoder: Encoder) -> StreamedSource:
    """List a source's files, and read just enough to know its validation tokens."""

    def whole(source: Source) -> StreamedSource:
        return StreamedSource(entry.name, entry.share, source, list_shards(source), Cursor(), np.empty(0))

    stream = whole(entry.source)
    stream = replace(stream, head=_head(stream.shards[0]))
    fraction = 1 if entry.validation else settings.val_fraction
    if settings.val_tokens is None and fraction < 1:
        raise UserError(
            "a stream's length is unknown, so a fraction of it cannot be held out. "
            "Set data.val_tokens, or data.val_source"
        )
    wanted = np.inf if settings.val_tokens is None else max(round(settings.val_tokens * entry.share), 1) + 1
    if entry.validation and settings.rules > 1:
        wanted *= VALIDATION_REACH
    head = whole(entry.validation) if entry.validation else stream
    cursors, runs, seen = [], [], 0
    for cursor, ids in encoded(head.pieces(0, 1, Cursor()), encoder):
        cursors.append(cursor)
        runs.append(ids)
        if (seen := seen + len(ids)) * fraction >= wanted:  # hold out at most `val_fraction`
            break
    if not seen:
        raise no_text(head.source)
    held = min(max(int(min(wanted, seen * fraction)), 2), seen)
    validation = np.concatenate(runs)[:held]
    if entry.validation:
        return replace(stream, validation=validation)
    ends = np.cumsum([len(ids) for ids in runs])
    last = int(np.searchsorted(ends, held))
    cursor = replace(cursors[last], assigned=())
    # Hold out the rest of the last document too, unless that is most of the text.
    if ends[last] == held or ends[last] <= min(2 * held, seen - 1):
        start = replace(cursor, piece=cursor.piece + 1)
    else:
        start = replace(cursor, token=int(held - ends[last] + len(runs[last])))
    return replace(stream, start=start, validation=validation)


def _head(shard: Shard) -> str | None:
    if not os.path.isfile(shard.path):
        return None
    with open(shard.path, "rb") as file:
        return hashlib.sha256(file.read(HEAD_BYTES)).hexdigest()


def encoded(placed: Iterator[tuple[Cursor, Piece]], encoder: Encoder) -> Iterator[tuple[Cursor, np.ndarray]]:
    cursors, pieces = tee(placed)
    for batch in in_batches((piece for _, piece in pieces), BATCH_CHARACTERS):
        ids, lengths = encoder.encode(batch)
        for run, (cursor, _) in zip(np.split(ids, lengths.cumsum()[:-1]), cursors, strict=False):
            yield cursor, run[cursor.token :]
