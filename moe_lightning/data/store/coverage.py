"""Whether the part that is held out from one end of a source stands for all of it."""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import PurePath

import numpy as np

from moe_lightning.data.sources.listing import BUILT_IN, Shard, Source
from moe_lightning.data.store.tokens import TokenRange
from moe_lightning.errors import warn

FEW = 5
SHARD_NUMBER = re.compile(r"\d{2,}")
SAMPLE_RUNS, RUN_TOKENS, BUCKETS = 256, 64, 127
MAX_DISTANCE = 0.2


def last_shards(shards: Sequence[Shard], fraction: float) -> list[Shard]:
    """Those that hold the last `fraction` of the bytes."""
    ends = list(accumulate(shard.size for shard in shards))
    return [shard for shard, end in zip(shards, ends, strict=True) if end > (1 - fraction) * ends[-1]]


def few_files(source: Source, shards: Sequence[Shard], held_out: Sequence[Shard]) -> str | None:
    """Numbered shards of one name count as one file, since they are cut from one text."""
    groupings: dict[str, Callable[[str], str]] = {
        "folders": lambda path: str(PurePath(path).parent),
        "files": lambda path: SHARD_NUMBER.sub("", path),
    }
    for kind, group in groupings.items():
        few, many = ({group(shard.path) for shard in each if shard.size} for each in (held_out, shards))
        if source.paths != (BUILT_IN,) and 0 < len(few) <= min(FEW, len(many) / 2):
            return f"comes from only {len(few)} of its {len(many):,} {kind}"
    return None


def other_topic(train: TokenRange, validation: TokenRange) -> str | None:
    """By the total variation distance between the two parts' frequencies of tokens."""

    def frequencies(tokens: TokenRange) -> np.ndarray:
        starts = np.linspace(tokens.start, tokens.stop - RUN_TOKENS, SAMPLE_RUNS, dtype=np.int64)
        offsets = (starts * np.dtype(tokens.dtype).itemsize).tolist()
        ids = np.concatenate(
            [np.fromfile(tokens.path, tokens.dtype, RUN_TOKENS, offset=at) for at in offsets]
        )
        return np.bincount(ids.astype(np.int64) % BUCKETS, minlength=BUCKETS) / len(ids)

    if min(len(train), len(validation)) < 64 * RUN_TOKENS:  # chance would decide
        return None
    distance = np.abs(frequencies(train) - frequencies(validation)).sum() / 2
    return "is unlike the rest, as when a text is sorted by topic" if distance > MAX_DISTANCE else None


def warn_of_coverage(name: str, finding: str | None, stream: bool) -> None:
    if finding:
        cure = (
            "data.val_source, or mix the files by weight" if stream else "data.val_seed=0 for a sample of all"
        )
        warn(f"the held-out part of {name} {finding}. Set --{cure}")
