"""Packs records into rows, so that each is seen from its start. A row is `context_length + 1` tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moe_lightning.data.tokenize.marks import (
    INSIDE_DOCUMENT,
    MARKED_DTYPE,
    PADDING,
    STARTS_DOCUMENT,
    UNSCORED,
    Tokens,
    is_scored,
)
from moe_lightning.errors import UserError

OPEN_ROWS = 8  # a record goes into the first of these that has room


class Documents(NamedTuple):
    """How tokens divide into documents. One that is not a record may be cut anywhere."""

    ends: np.ndarray
    is_record: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return np.append(0, self.ends)[:-1]

    @classmethod
    def end_to_end(cls, several: Sequence["Documents"]) -> "Documents":
        lengths = np.concatenate([np.empty(0, np.int64), *(each.ends - each.starts for each in several)])
        return cls(
            lengths.cumsum(), np.concatenate([np.empty(0, bool), *(each.is_record for each in several)])
        )


@dataclass(frozen=True)
class RecordCounts:
    records: int = 0
    cut: int = 0  # after an earlier answer
    left_out: int = 0  # since not even the first answer fits

    def __add__(self, other: "RecordCounts") -> "RecordCounts":
        return RecordCounts(
            self.records + other.records, self.cut + other.cut, self.left_out + other.left_out
        )


def parts_that_fit(tokens: np.ndarray, is_record: bool, width: int) -> list[tuple[int, int]]:
    """The start and the length of each part of a document that goes into a row.

    A record that is too long ends with the last answer that fits whole.
    """
    if len(tokens) <= width:
        return [(0, len(tokens))]
    if not is_record:  # a part's first token is no target, so it is the last of the part before
        return [(start, min(width, len(tokens) - start)) for start in range(0, len(tokens) - 1, width - 1)]
    scored = is_scored(tokens[: width + 1])
    answer_ends = np.flatnonzero(scored[1:-1] & ~scored[2:]) + 2
    return [(0, int(answer_ends[-1]))] if len(answer_ends) else []


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The tokens of a row. Only where a part begins does a document begin, whatever ids it holds."""
    row = np.concatenate(parts).astype(MARKED_DTYPE) | INSIDE_DOCUMENT
    starts = np.cumsum([0, *map(len, parts[:-1])])
    row[starts] |= STARTS_DOCUMENT | UNSCORED
    return row


def padded(row: np.ndarray, width: int) -> np.ndarray:
    padding = np.full(width - len(row), PADDING | UNSCORED | INSIDE_DOCUMENT, MARKED_DTYPE)
    padding[:1] |= STARTS_DOCUMENT
    return np.concatenate([row, padding])


class Rows:
    """A source's documents in rows. Which of them share a row depends on their lengths alone."""

    def __init__(self, tokens: Tokens, documents: Documents, context_length: int) -> None:
        self.tokens = tokens
        self.width = context_length + 1
        starts = documents.starts
        lengths = documents.ends - starts
        self.needed = lengths[documents.is_record]  # the tokens that each record needs of a row
        is_too_long = lengths > self.width
        parts = []
        cut = 0
        left_out = 0
        for number in np.flatnonzero(is_too_long).tolist():
            start = int(starts[number])
            own = tokens[start : documents.ends[number]]
            found = parts_that_fit(own, documents.is_record[number], self.width)
            parts += [(start + offset, length) for offset, length in found]
            if not found:
                left_out += 1
            elif documents.is_record[number] and is_scored(own[found[0][1] :]).any():
                cut += 1
        self.counts = RecordCounts(len(self.needed), cut, left_out)

        whole = np.stack([starts, lengths], axis=1)[~is_too_long & (lengths > 1)]
        every = np.concatenate([whole, np.array(parts, np.int64).reshape(-1, 2)])
        every = every[every[:, 0].argsort()]
        rows = np.array(_first_fit(every[:, 1].tolist(), self.width), np.int64)
        self._parts = every[rows.argsort(kind="stable")]  # [parts, (start, length)], row after row
        self._first_parts = np.append(0, np.bincount(rows).cumsum())
        self.sizes = np.bincount(rows, every[:, 1]).astype(np.int64)  # of each row, without its padding

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: int) -> np.ndarray:
        """A row, without its padding."""
        parts = self._parts[self._first_parts[number] : self._first_parts[number + 1]].tolist()
        return joined([self.tokens[start : start + length] for start, length in parts])


def _first_fit(lengths: Iterable[int], width: int) -> list[int]:
    """The number of each part's row."""
    rows = []
    room: dict[int, int] = {}  # of the open rows
    opened = 0
    for length in lengths:
        row = next((row for row, free in room.items() if free >= length), opened)
        if row == opened:
            if len(room) == OPEN_ROWS:
                del room[min(room, key=room.__getitem__)]
            room[row] = width
            opened += 1
        room[row] -= length
        rows.append(row)
    return rows


def check_records(name: str, packed: Sequence[Rows]) -> RecordCounts:
    """Refuses a source of which most records are too long."""
    counts = sum((rows.counts for rows in packed), RecordCounts())
    too_long = counts.cut + counts.left_out
    if too_long > counts.records / 2 or any(rows.counts.left_out and not len(rows) for rows in packed):
        contexts = np.concatenate([rows.needed for rows in packed]) - 1
        most = int(np.quantile(contexts, 0.9, method="higher"))
        cure = (
            f"{most:,}"
            if most == contexts.max()
            else f"{most:,} for nine in ten, or {contexts.max():,} for all"
        )
        raise UserError(
            f"{too_long:,} of {counts.records:,} records of {name} do not fit into a context of "
            f"{packed[0].width - 1:,} tokens. Set model.arch.context_length to {cure}"
        )
    return counts
