"""Checks whether the end of a store, which is held out, is like the rest of it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from moe_lightning.data.sources.source import SourceFile
from moe_lightning.data.store.tokens import TokenRange

SAMPLES = 256
SAMPLE_TOKENS = 64
MIN_TOKENS = 64 * SAMPLE_TOKENS  # with fewer, chance would decide
BUCKETS = 127
MAX_DISTANCE = 0.2


def last_files(files: Sequence[SourceFile], fraction: float) -> list[SourceFile]:
    """The files that hold the last `fraction` of the bytes."""
    ends = list(accumulate(file.size for file in files))
    cut = (1 - fraction) * ends[-1]
    return [file for file, end in zip(files, ends, strict=True) if end > cut]


def describe_other_topic(train: TokenRange, validation: TokenRange) -> str | None:
    """A finding, if the total variation distance between the two parts' token frequencies is large."""
    if min(len(train), len(validation)) < MIN_TOKENS:
        return None
    distance = np.abs(_frequencies(train) - _frequencies(validation)).sum() / 2
    if distance <= MAX_DISTANCE:
        return None
    return "is unlike the rest, as when a text is sorted by topic"


def _frequencies(tokens: TokenRange) -> np.ndarray:
    starts = np.linspace(tokens.start, tokens.stop - SAMPLE_TOKENS, SAMPLES, dtype=np.int64)
    offsets = (starts * np.dtype(tokens.dtype).itemsize).tolist()
    samples = [np.fromfile(tokens.path, tokens.dtype, SAMPLE_TOKENS, offset=offset) for offset in offsets]
    buckets = np.concatenate(samples).astype(np.int64) % BUCKETS
    return np.bincount(buckets, minlength=BUCKETS) / len(buckets)
