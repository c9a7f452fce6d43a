"""Marks are flags in the high bits of a token, above its id.

They lie there so that they pass through stores, streams and windows together with the token. Throughout
`data`, "tokens" may carry marks and "ids" never do. Plain text in a store has none, unless it has start
tokens or its markers are read as tokens.
"""

from typing import Any, Protocol

import numpy as np

MARKED_DTYPE = np.dtype("<u4")
UNSCORED = 1 << 31  # the token is an input, but not a target
INSIDE_DOCUMENT = 1 << 30  # the token ends no document, even if it is the end-of-text token
STARTS_DOCUMENT = 1 << 29  # it begins a packed record, or what came before it went to another loader
PADDING = 1 << 28  # it fills a row of packed records
UNKNOWN = 1 << 27  # it stands in for a character that the model never saw, and is not scored
ID_BITS = UNKNOWN - 1
IGNORED_TARGET = -100
NO_TOKEN = -1  # as a `document_end`, it lets only marks begin a document


class Tokens(Protocol):
    """An array of tokens, or a part of a store."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: Any, /) -> np.ndarray: ...


def _can_hold_marks(tokens: np.ndarray) -> bool:
    return tokens.itemsize >= MARKED_DTYPE.itemsize


def ids_of(tokens: np.ndarray) -> np.ndarray:
    return tokens & ID_BITS if _can_hold_marks(tokens) else tokens


def with_mark(tokens: np.ndarray, where: np.ndarray, mark: int) -> np.ndarray:
    if not where.any():
        return tokens  # they keep their narrow type
    marked = tokens.astype(MARKED_DTYPE)
    marked[where] |= mark
    return marked


def translated(tokens: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Replaces each id with `table[id]`, and keeps the marks."""
    if not _can_hold_marks(tokens):
        return table.take(tokens)
    ids = ids_of(tokens)
    marks = tokens - ids
    return table.take(ids) | marks


def is_scored(tokens: np.ndarray) -> np.ndarray:
    return tokens < UNSCORED


def inputs_and_targets(windows: np.ndarray, document_end: int | None = None) -> dict[str, np.ndarray]:
    """A batch from windows of [..., time + 1] tokens. Given the end-of-text id, it has `document_ids`."""
    windows = windows.astype(np.int64)
    ids = ids_of(windows)
    targets = np.where(is_scored(windows), ids, IGNORED_TARGET)
    batch = {"input_ids": ids[..., :-1].copy(), "targets": targets[..., 1:].copy()}
    if document_end is not None:
        ends_document = (ids == document_end) & ((windows & INSIDE_DOCUMENT) == 0)
        is_marked = (windows & STARTS_DOCUMENT) != 0
        starts_document = ends_document[..., :-2] | is_marked[..., 1:-1]  # of each input but the first
        batch["document_ids"] = np.insert(starts_document, 0, False, axis=-1).cumsum(-1)
    return batch
