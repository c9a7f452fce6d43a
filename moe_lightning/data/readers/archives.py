"""Opens compressed files, and the members of tar archives."""

import bz2
import gzip
import io
import lzma
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import PurePath
from typing import IO, Any

from moe_lightning.data.sources.formats import (
    LFS_POINTER_START,
    format_by_suffix,
    is_hidden,
    is_metadata_file,
    refuse_lfs_pointer,
)
from moe_lightning.errors import warn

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


def archive_members(file: IO[bytes], name: str, limit: int | None) -> Iterator[tuple[str, IO[bytes]]]:
    """The name and content of each member, or of the first `limit` by name.

    They come in the archive's order, since a compressed file can only be read from its start.
    """
    if limit is None:
        yield from _all_members(file, name)
        return
    names = sorted(member for member, _ in _all_members(file, name))
    remaining = set(names[:limit])
    file.seek(0)
    for member, content in _all_members(file, name):
        if member in remaining:
            yield member, content
            remaining.remove(member)
        if not remaining:
            return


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
