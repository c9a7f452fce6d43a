"""What is known of a token beyond its id. It lies in the bits above the id, and so passes through stores,
streams and windows with it. Plain text in a store has no marks."""

import numpy as np

MARKED = np.dtype("<u4")
UNSCORED = 1 << 31  # it is an input, but no target
INSIDE_DOCUMENT = 1 << 30  # an end-of-text token that ends only a turn of a chat
AFTER_GAP = 1 << 29  # what came before it in its file may have gone to another loader
IGNORED_TARGET = -100


def ids_of(tokens: np.ndarray) -> np.ndarray:
    return tokens & (AFTER_GAP - 1) if tokens.itemsize >= MARKED.itemsize else tokens


def marked(ids: np.ndarray, where: np.ndarray, mark: int) -> np.ndarray:
    return ids.astype(MARKED) | (where * mark).astype(MARKED) if where.any() else ids


def translated(tokens: np.ndarray, table: np.ndarray) -> np.ndarray:
    """With `table[id]` for each id, and the same marks."""
    ids = ids_of(tokens)
    return table.take(ids) if ids is tokens else table.take(ids) | tokens - ids


def is_scored(tokens: np.ndarray) -> np.ndarray:
    return tokens < UNSCORED


def inputs_and_targets(windows: np.ndarray, document_end: int | None = None) -> dict[str, np.ndarray]:
    """Of [..., time + 1] tokens. With the id that ends a document, also `document_ids`."""
    windows = windows.astype(np.int64)
    ids = ids_of(windows)
    batch = {
        "input_ids": ids[..., :-1].copy(),
        "targets": np.where(is_scored(windows), ids, IGNORED_TARGET)[..., 1:].copy(),
    }
    if document_end is not None:
        ends = (ids == document_end) & (windows & INSIDE_DOCUMENT == 0)
        starts = ends[..., :-2] | (windows[..., 1:-1] & AFTER_GAP != 0)
        batch["document_ids"] = np.insert(starts, 0, False, axis=-1).cumsum(-1)
    return batch
