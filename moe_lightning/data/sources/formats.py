"""Tells what a file holds: its format, or that it is no part of a corpus."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePath

from moe_lightning.data.sources.source import Source, SourceFile
from moe_lightning.errors import UserError

FORMAT_OF_SUFFIX = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".bin": "tokens",
    ".npy": "tokens",
    ".idx": "tokens",
    ".tar": "tar",
    ".tgz": "tar",
}
INDEX_SUFFIX = ".idx"  # Megatron's, beside a .bin
COMPRESSION_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
HIDDEN_NAME = re.compile(r"\.[^.]|__pycache__$|__MACOSX$")
METADATA_NAME = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_info|dataset_dict|state)\.json", re.I)
LFS_POINTER_START = b"version https://git-lfs.github.com/spec/"
MAX_LFS_POINTER_BYTES = 1024


def format_by_suffix(name: str) -> str:
    path = PurePath(name.lower())
    if path.suffix in COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    return FORMAT_OF_SUFFIX.get(path.suffix, "text")


def format_to_read(source: Source, name: str) -> str:
    """The format in which the source reads this file."""
    by_suffix = format_by_suffix(name)
    if by_suffix == "tar":  # data.format is that of its members
        return by_suffix
    if source.format == "tokens" and by_suffix != "text":  # the tokens may be a field of records
        return by_suffix
    return source.format or by_suffix


def index_beside(path: Path) -> Path | None:
    """The index of a .bin of Megatron, if the file is one."""
    if path.suffix == ".bin" and path.with_suffix(INDEX_SUFFIX).is_file():
        return path.with_suffix(INDEX_SUFFIX)
    return None


def indexed_file(path: Path) -> Path | None:
    """The .bin that a path stands for if it is its index, or the prefix by which Megatron names the pair."""
    tokens = Path(str(path).removesuffix(INDEX_SUFFIX) + ".bin")
    return tokens if tokens.is_file() and index_beside(tokens) else None


def with_indexes(files: Iterable[SourceFile]) -> list[SourceFile]:
    """An index is no file of the corpus, but stands for its .bin, which counts as changed when it changes."""
    listed = []
    for file in files:
        tokens = None
        if file.path.endswith((".bin", INDEX_SUFFIX)) and not file.is_remote:
            tokens = indexed_file(Path(file.path).with_suffix(INDEX_SUFFIX))
        if tokens is None:
            listed.append(file)
            continue
        statuses = [tokens.stat(), tokens.with_suffix(INDEX_SUFFIX).stat()]
        stamp = " ".join(f"{status.st_mtime_ns} {status.st_ctime_ns}" for status in statuses)
        listed.append(replace(file, path=str(tokens), size=statuses[0].st_size, stamp=stamp))
    return listed


def is_hidden(name: str) -> bool:
    return any(HIDDEN_NAME.match(part) for part in PurePath(name).parts)


def is_metadata_file(name: str) -> bool:
    return bool(METADATA_NAME.fullmatch(PurePath(name).name))


def refuse_lfs_pointer(first_bytes: bytes, name: str) -> None:
    if first_bytes.startswith(LFS_POINTER_START):
        raise UserError(
            f"{name} is a Git LFS pointer, and not the file itself. Fetch that with `git lfs pull`"
        )
