"""Reads Megatron's .bin by its .idx, which gives the type of the ids and where each document starts.

After its header, the index has the length of each sequence (int32), the byte at which each starts (int64),
and the number of the first sequence of each document (int64). All numbers are little-endian.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import IO

import numpy as np

from moe_lightning.data.readers.pieces import Piece
from moe_lightning.data.readers.ready_tokens import PIECE_TOKENS, TokenIds
from moe_lightning.errors import UserError

SIGNATURE = b"MMIDIDX\0\0"
HEADER = np.dtype(
    [("signature", "V9"), ("version", "<u8"), ("dtype", "u1"), ("sequences", "<u8"), ("documents", "<u8")]
)
DTYPE_OF_CODE = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats
DOCUMENTS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class _Index:
    dtype: np.dtype
    sequence_starts: np.ndarray  # in bytes
    first_sequences: np.ndarray  # of each document
    total_bytes: int


def megatron_pieces(file: IO[bytes], name: str, index_path: Path) -> Iterator[Piece]:
    index = _read_index(index_path)
    size = os.fstat(file.fileno()).st_size
    if size != index.total_bytes:
        raise UserError(
            f"{name} has {size:,} bytes, and {index_path.name} says {index.total_bytes:,}. "
            "Fetch or save both again"
        )
    width = index.dtype.itemsize
    piece_bytes = PIECE_TOKENS * width
    for start, end in pairwise(chain([0], _document_starts(index, index_path), [size])):
        if end < start or end % width:
            raise _damaged(index_path)
        for first in range(start, end, piece_bytes):
            last = min(first + piece_bytes, end)
            ids = np.frombuffer(file.read(last - first), index.dtype)
            tokens = TokenIds(ids, name, False, tokens_before=first // width, ends_document=last == end)
            yield Piece(tokens.as_text(), first == start, last == end, tokens)


def _read_index(path: Path) -> _Index:
    if path.stat().st_size < HEADER.itemsize:
        raise _damaged(path)
    data = np.memmap(path, mode="r")
    signature, version, code, sequences, documents = np.frombuffer(data, HEADER, 1)[0].tolist()
    if signature != SIGNATURE or version != 1:
        raise UserError(
            f"{path} is not an index in Megatron's mmap format. Save the data in that format, "
            "or move the index away to read the ids by data.token_dtype"
        )
    if code not in DTYPE_OF_CODE:
        raise UserError(f"{path} says that its data are not whole numbers, so they are not token ids")
    lengths_at = HEADER.itemsize
    starts_at = lengths_at + 4 * sequences
    documents_at = starts_at + 8 * sequences
    if len(data) != documents_at + 8 * documents:
        raise _damaged(path)
    dtype = np.dtype(DTYPE_OF_CODE[code])
    lengths = np.frombuffer(data, "<i4", sequences, lengths_at)
    starts = np.frombuffer(data, "<i8", sequences, starts_at)
    total_bytes = int(starts[-1]) + int(lengths[-1]) * dtype.itemsize if sequences else 0
    return _Index(dtype, starts, np.frombuffer(data, "<i8", documents, documents_at), total_bytes)


def _document_starts(index: _Index, path: Path) -> Iterator[int]:
    sequences = len(index.sequence_starts)
    for first in range(0, len(index.first_sequences), DOCUMENTS_AT_ONCE):
        numbers = index.first_sequences[first : first + DOCUMENTS_AT_ONCE]
        if numbers.min() < 0 or numbers.max() > sequences:
            raise _damaged(path)
        starts = index.sequence_starts[numbers[numbers < sequences]]  # the last number is the end
        if starts.max(initial=0) > index.total_bytes:
            raise _damaged(path)
        yield from starts.tolist()


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged, or is not Megatron's index of a text. Fetch or save it again")
