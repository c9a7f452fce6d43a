"""Reads a remote file block by block."""

import io
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

from moe_lightning.data.cache import fingerprint
from moe_lightning.data.sources.retries import first_line, with_retries
from moe_lightning.data.sources.source import SourceFile
from moe_lightning.errors import UserError

BLOCK_BYTES = 1 << 22
BLOCKS_IN_MEMORY = 4  # a Parquet reader alternates between columns


class Unreachable(UserError):
    """A remote file cannot be fetched now. What was built from it may still be in the cache."""


class RemoteFile(io.RawIOBase):
    """With `downloads`, a folder, each block is kept there, so that a later process need not fetch it again.

    fsspec's caches do not serve here: its block cache keeps a closed file's blocks in memory until the
    garbage collector runs, and its cache on disk does not record which blocks a killed process had fetched.
    """

    def __init__(self, file: SourceFile, downloads: Path | None) -> None:
        self.file = file
        self.downloads = downloads
        self.position = 0
        self.block = lru_cache(BLOCKS_IN_MEMORY)(self._load_block)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.file.size}
        self.position = origins[whence] + offset
        return self.position

    def close(self) -> None:
        self.block.cache_clear()
        super().close()

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.file.size:
            return 0
        number, start = divmod(self.position, BLOCK_BYTES)
        data = self.block(number)[start : start + len(buffer)]
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def _load_block(self, number: int) -> bytes:
        start = number * BLOCK_BYTES
        length = min(BLOCK_BYTES, self.file.size - start)
        if self.downloads is None:
            return self._download(start, length)
        name = fingerprint(self.file.stamp or self.file.path)[:32]
        copy = self.downloads / f"{name}.{start}"
        if copy.exists() and copy.stat().st_size == length:
            return copy.read_bytes()
        data = self._download(start, length)
        with copy.open("wb") as written:
            written.write(data)
            written.flush()
            os.fsync(written.fileno())
        return data

    def _download(self, start: int, length: int) -> bytes:
        try:
            return with_retries(lambda: self._request(start, length), self.file.path)
        except Exception as error:  # an HTTP library has types of its own
            raise Unreachable(
                f"cannot read {self.file.path}: {first_line(error)}. Run the same command again later"
            ) from error

    def _request(self, start: int, length: int) -> bytes:
        import fsspec

        file_system, path = fsspec.url_to_fs(self.file.path)
        with file_system.open(path, "rb", cache_type="none", size=self.file.size) as remote:
            remote.seek(start)
            data = remote.read(length)
        if len(data) != length:
            raise ConnectionError(f"only {len(data):,} of {length:,} bytes arrived")
        return data
