"""Reads a remote file block by block, and waits for a server that fails for a while."""

import io
import os
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from moe_lightning.data.cache import fingerprint
from moe_lightning.errors import UserError, warn

BLOCK_BYTES = 1 << 22
PAUSES = (1, 2, 4, 8, 15, *[30] * 30)  # in seconds, on top of the client's own retries
# Of httpx, of requests and of Python: the Hub's client has used each, and they share no base class.
NETWORK_ERRORS = {"TransportError", "ChunkedEncodingError", "Timeout", "ConnectionError", "TimeoutError"}

Result = TypeVar("Result")
_has_connected = False


class Unreachable(UserError):
    """A remote file cannot be had now. What was built from it may still be in the cache."""


def outage(error: BaseException | None) -> str | None:
    """Whether the "server" or the "network" has failed. None for an error that waiting will not mend."""
    while error is not None:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return "server" if status in (408, 429) or status >= 500 else None
        if NETWORK_ERRORS & {kind.__name__ for kind in type(error).__mro__}:
            return "network"
        error = error.__cause__
    return None


def reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def patiently(request: Callable[[], Result], name: str) -> Result:
    """Try again through an outage, unless this process has never had a network."""
    global _has_connected
    pauses = iter(PAUSES)
    while True:
        try:
            result, _has_connected = request(), True
            return result
        except Exception as error:
            may_pass = outage(error) == "server" or (outage(error) == "network" and _has_connected)
            if not may_pass or (pause := next(pauses, None)) is None:
                raise
            warn(f"cannot reach {name}. Trying again for at least {sum(PAUSES) // 60} minutes")
            time.sleep(pause)


class RemoteFile(io.RawIOBase):
    """With `downloads`, a folder, each block is kept there and fetched only once."""

    def __init__(self, address: str, size: int, stamp: str, downloads: Path | None) -> None:
        self.address, self.size, self.position = address, size, 0
        self.kept = downloads and downloads / fingerprint(stamp or address)[:32]
        self.block = lru_cache(4)(self._block)  # a Parquet reader alternates between columns

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def close(self) -> None:
        self.block.cache_clear()
        super().close()

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.size:
            return 0
        number, start = divmod(self.position, BLOCK_BYTES)
        data = self.block(number)[start : start + len(buffer)]
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def _block(self, number: int) -> bytes:
        start = number * BLOCK_BYTES
        length, copy = min(BLOCK_BYTES, self.size - start), self.kept and self.kept.with_suffix(f".{start}")
        if copy and copy.exists() and copy.stat().st_size == length:
            return copy.read_bytes()
        try:
            data = patiently(lambda: self._fetch(start, length), self.address)
        except Exception as error:  # an HTTP library has types of its own
            raise Unreachable(
                f"cannot read {self.address}: {reason(error)}. Run the same command again later"
            ) from error
        if copy:
            with copy.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        return data

    def _fetch(self, start: int, length: int) -> bytes:
        import fsspec

        file_system, path = fsspec.url_to_fs(self.address)
        with file_system.open(path, "rb", cache_type="none", size=self.size) as file:
            file.seek(start)
            data = file.read(length)
        if len(data) != length:
            raise ConnectionError(f"{len(data):,} bytes came of {length:,}")
        return data
