"""Opens compressed files, and the members of tar archives."""

import bz2
import gzip
import io
import lzma
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO, Any

from moe_lightning.data.sources.formats import (
    LFS_POINTER_START,
    format_by_suffix,
    is_hidden,
    is_metadata_file,
    refuse_lfs_pointer,
)
from moe_lightning.data.sources.source import Source
from moe_lightning.data.sources.splits import split_of, splits_in_layout
from moe_lightning.errors import UserError, warn

OPENERS: dict[str, Any] = {".gz": gzip.open, ".tgz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BUFFER_BYTES = 1 << 16


def decompress(file: IO[bytes], name: str) -> IO[bytes]:
    suffix = PurePath(name).suffix.lower()
    if suffix in (".zst", ".zstd"):
        import pyarrow  # zstandard's reader takes a file that was cut short for a whole one

        return pyarrow.CompressedInputStream(file, "zstd")
    if suffix in OPENERS:
        return OPENERS[suffix](file)
    return file


def archive_members(file: IO[bytes], name: str, source: Source) -> Iterator[tuple[str, IO[bytes]]]:
    """The name and content of each member, or of the first `max_shards` by name.

    They come in the archive's order, since a compressed file can only be read from its start.
    """
    wanted = None
    if source.max_shards is not None:
        wanted = set(_member_names(file, name)[: source.max_shards])
    may_have_parts = source.by_parts
    for member, content in _all_members(file, name):
        if wanted is not None and member not in wanted:
            continue
        # Listing the members takes a pass over the archive, so it waits until there is a reason.
        if may_have_parts and split_of(PurePath(member)) in ("validation", "test"):
            _refuse_parts(_member_names(file, name)[: source.max_shards], name)
            may_have_parts = False
        yield member, content
        if wanted is not None:
            wanted.remove(member)
            if not wanted:
                return


def _member_names(file: IO[bytes], name: str) -> list[str]:
    """They are sorted, and the file is left where it was."""
    if not file.seekable():
        raise UserError(f"{name} lies within another archive, so its members cannot be listed. Unpack it")
    position = file.tell()
    file.seek(0)
    names = sorted(member for member, _ in _all_members(file, name))
    file.seek(position)
    return names


def _refuse_parts(members: list[str], name: str) -> None:
    paths = [Path("/", member) for member in members]
    splits = splits_in_layout(paths, Path(os.path.commonpath([path.parent for path in paths])))
    if splits:
        held_out = (splits.get("test") or splits["validation"])[0].relative_to("/")
        raise UserError(
            f"{name} holds a train part and also {held_out}, which must not be trained on. "
            "Unpack it, and name the folder in data.source"
        )


class _ForwardOnly(io.RawIOBase):
    """Wraps a file so that it cannot seek, and stays open when the wrapper is closed."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _all_members(file: IO[bytes], name: str) -> Iterator[tuple[str, IO[bytes]]]:
    stream = decompress(io.BufferedReader(_ForwardOnly(file)), name)
    with tarfile.open(fileobj=stream, mode="r|", bufsize=BUFFER_BYTES) as archive:
        for member in archive:
            path = PurePath(member.name).as_posix()
            if not member.isfile() or is_hidden(path):
                continue
            content = archive.extractfile(member)
            assert isinstance(content, io.BufferedReader)
            refuse_lfs_pointer(content.peek(len(LFS_POINTER_START)), f"{name}/{path}")
            if is_metadata_file(path):
                warn(f"left out {path} in {name}, as not part of the corpus")
            elif format_by_suffix(path) == "parquet":  # its index is at its end, so its reader must seek
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(content, copy)
                    yield path, copy
            else:
                yield path, io.BufferedReader(_ForwardOnly(content), BUFFER_BYTES)
    while stream.read(1 << 20):  # a compressed file's checksum is checked only at its very end
        pass
