"""Tells the train, validation and test splits of a folder by the names of its files and subfolders."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

SPLIT_OF_WORD = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
    "eval": "test",
    "evaluation": "test",
}
CAMEL_CASE_BREAK = re.compile("(?<=[a-z])(?=[A-Z])")

Splits = dict[str | None, list[Path]]  # the files of each split, and under None those of no split


def split_of(path: PurePath) -> str | None:
    """The outermost name decides, and within it the last word: test/train_times.txt, dev_notes.train.txt."""
    for name in path.parts:
        words = re.findall("[a-z]+", CAMEL_CASE_BREAK.sub(" ", name).lower())
        for word in reversed(words):
            split = SPLIT_OF_WORD.get(word.removesuffix("set"))
            if split is not None:
                return split
    return None


def splits_in_layout(files: Sequence[Path], folder: Path) -> Splits:
    """The result is empty unless there is a train split and another."""
    splits: Splits = {}
    for file in files:
        splits.setdefault(split_of(file.relative_to(folder)), []).append(file)
    if "train" not in splits or not ("validation" in splits or "test" in splits):
        return {}
    unassigned = len(splits.get(None, ()))
    if 3 * unassigned > 2 * len(files):  # among books or source code, a few such words mean nothing
        return {}
    return splits
