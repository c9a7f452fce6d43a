"""Tells the train, validation and test parts of a folder by the names of its files and subfolders."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

PART_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def part_of(name: PurePath) -> str | None:
    """The outermost name decides, and within it the last word: test/train_times.txt, dev_notes.train.txt."""
    for each in name.parts:
        words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", each).lower())
        if parts := [
            PART_WORDS[word.removesuffix("set")] for word in words if word.removesuffix("set") in PART_WORDS
        ]:
            return parts[-1]
    return None


def by_part(files: Sequence[Path], folder: Path) -> dict[str | None, list[Path]]:
    """The files of each part, and under None the rest. Empty unless there is a train part and another."""
    parts: dict[str | None, list[Path]] = {}
    for file in files:
        parts.setdefault(part_of(file.relative_to(folder)), []).append(file)
    return parts if "train" in parts and parts.keys() & {"validation", "test"} else {}


def divided(files: Sequence[Path], folder: Path) -> dict[str | None, list[Path]]:
    """As `by_part`, but empty if such names are too rare to be a layout, as among books or source code."""
    parts = by_part(files, folder)
    return parts if 3 * len(parts.get(None, ())) <= 2 * len(files) else {}
