"""Reads a file of token ids: nanoGPT's .bin, NumPy's .npy, and the shards of llm.c and modded-nanogpt."""

import math
from collections.abc import Iterator
from typing import IO

import numpy as np

from moe_lightning.data.readers.pieces import Findings, Piece
from moe_lightning.data.readers.ready_tokens import PIECE_TOKENS, TokenIds
from moe_lightning.errors import UserError

# A shard of llm.c starts with 256 int32: a date as its magic number, a version, the count of tokens, and 0s.
SHARD_HEADER_BYTES = 1024
SHARD_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
DATES = range(2023_01_01, 2100_01_01)


def token_file_pieces(file: IO[bytes], name: str, token_dtype: str, findings: Findings) -> Iterator[Piece]:
    """The whole file is one document. Its own header overrules `token_dtype`."""
    declared_count = None
    dtype = np.dtype(token_dtype).newbyteorder("<")
    data = b""
    if ".npy" in name.lower()[-len(".npy.zstd") :]:
        declared_count, dtype = _read_npy_header(file, name)
    else:
        data = file.read(SHARD_HEADER_BYTES)
        if _is_shard_header(data):
            findings.features.add("llm.c's header")
            declared_count, dtype = _read_shard_header(data, name)
            data = b""

    piece_bytes = PIECE_TOKENS * dtype.itemsize
    count = 0
    data += file.read(piece_bytes - len(data))
    while data:
        if len(data) % dtype.itemsize:
            cure = "Check data.token_dtype and data.format" if declared_count is None else "Fetch it again"
            raise UserError(f"{name} ends in the middle of a {dtype.name}. {cure}")
        ids = np.frombuffer(data, dtype)
        data = file.read(piece_bytes)
        if declared_count is None and count == 0 and _look_like_halves(ids):
            raise UserError(
                f"every second id of {name} is about 0, so its ids are wider than {dtype.name}. "
                "Set --data.token_dtype, say to uint32"
            )
        tokens = TokenIds(ids, name, is_record=False, tokens_before=count)
        yield Piece(tokens.as_text(), count == 0, not data, tokens)
        count += len(ids)
    if declared_count is not None and declared_count != count:
        raise UserError(
            f"{name} has {count:,} tokens, and its header says {declared_count:,}. Fetch or save it again"
        )


def _look_like_halves(ids: np.ndarray) -> bool:
    """Ids that are read with too narrow a type alternate between a low half and a tiny high half."""
    return len(ids) >= 64 and ids[1::2].max() <= 3 < ids[::2].max()


def _is_shard_header(data: bytes) -> bool:
    if len(data) < SHARD_HEADER_BYTES:
        return False
    header = np.frombuffer(data, "<i4")
    return int(header[0]) in DATES and 0 < header[1] < 100 and not header[32:].any()


def _read_shard_header(data: bytes, name: str) -> tuple[int, np.dtype]:
    """The number of tokens, and their type."""
    magic, version, count = np.frombuffer(data, "<i4", 3).tolist()
    if (magic, version) not in SHARD_DTYPES:
        raise UserError(
            f"{name} has a header like llm.c's, but not that of a shard of tokens (magic number {magic}, "
            f"version {version}). It may hold weights or a benchmark: leave it out of data.source"
        )
    return count, np.dtype(SHARD_DTYPES[magic, version])


def _read_npy_header(file: IO[bytes], name: str) -> tuple[int, np.dtype]:
    """The number of tokens, and their type."""
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, by_columns, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, by_columns, dtype = np.lib.format.read_array_header_2_0(file)
    except ValueError as error:
        raise UserError(f"{name} is not a .npy file. If it has no header, rename it to .bin") from error
    if dtype.kind not in "iu" or (by_columns and len(shape) > 1):
        raise UserError(f"{name} must hold whole numbers, row after row. Save it with astype(int, order='C')")
    return math.prod(shape), dtype
