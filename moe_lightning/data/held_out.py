"""Warnings about the validation text that hold for a store and a stream alike."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from moe_lightning.data.sources.source import BUILT_IN, Source, SourceFile
from moe_lightning.errors import warn

FEW = 5
SERIAL_NUMBER = re.compile(r"\d{2,}")


def describe_few_files(
    source: Source, files: Sequence[SourceFile], held_out: Sequence[SourceFile]
) -> str | None:
    """A finding, if the held-out text comes from few of the source's folders or files."""
    if source.paths == (BUILT_IN,):  # its files are shuffled
        return None
    for kind, group_of in (("folders", _folder), ("files", _unnumbered_name)):
        all_groups = {group_of(file) for file in files if file.size}
        held_out_groups = {group_of(file) for file in held_out if file.size}
        if 0 < len(held_out_groups) <= min(FEW, len(all_groups) / 2):
            return f"comes from only {len(held_out_groups)} of its {len(all_groups):,} {kind}"
    return None


def _folder(file: SourceFile) -> str:
    return str(PurePath(file.path).parent)


def _unnumbered_name(file: SourceFile) -> str:
    """Numbered files of one name count as one file, since they are cut from one text."""
    return SERIAL_NUMBER.sub("", file.path)


def warn_if_unrepresentative(name: str, finding: str | None, cure: str) -> None:
    if finding is not None:
        warn(f"the held-out part of {name} {finding}. {cure}")


def warn_of_leak(leak: str | None) -> None:
    if leak is not None:
        warn(f"{leak}, so the validation loss rewards memorising. Remove the duplicates")
