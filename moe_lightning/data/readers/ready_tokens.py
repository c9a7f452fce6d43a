"""Reads tokens that are ids already: nanoGPT's .bin, NumPy's .npy, and a record's `input_ids`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from moe_lightning.errors import UserError

IDS_FIELD = "input_ids"
BESIDE_IDS = ("attention_mask", "labels")  # the fields of a record that are read with its ids
PIECE_TOKENS = 1 << 13


@dataclass(frozen=True)
class TokenIds:
    ids: np.ndarray
    location: str  # its file and line, for an error
    is_record: bool  # a record is a document, whereas a file's tokens include their end-of-text tokens
    tokens_before: int = 0  # in its file
    scored: np.ndarray | None = None  # a flag for each id, or None if all are scored

    def as_text(self) -> str:
        """The ids in decimal, which is the form that is shown and hashed."""
        return " ".join(map(str, self.ids.tolist()))

    def check_within(self, vocab_size: int) -> None:
        outside = np.flatnonzero((self.ids < 0) | (self.ids >= vocab_size))
        if len(outside) == 0:
            return
        first = outside[0]
        to_check = "data.tokenizer" if self.is_record else "data.tokenizer, data.token_dtype and data.format"
        raise UserError(
            f"{self.location}, token {self.tokens_before + first + 1:,}: the id {self.ids[first]} "
            f"is outside the vocabulary of {vocab_size:,}. Check {to_check}"
        )


def needs_vocabulary(tokens: TokenIds) -> UserError:
    return UserError(
        f"{tokens.location} holds token ids, and char and bpe are learned from text. "
        "Name the ids' vocabulary with --data.tokenizer: byte, a Hub name or a tokenizer.json"
    )


def is_ids(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and type(value[0]) is int


def read_record_ids(ids: list[Any], record: object, answers_only: bool, location: str) -> TokenIds:
    """Drops what `attention_mask` calls padding. The answers are the tokens whose `labels` are not -100."""
    beside = record if isinstance(record, dict) else {}
    mask = beside.get("attention_mask")
    labels = beside.get("labels")
    if answers_only and labels is None:
        raise UserError("data.loss_on=answers needs labels beside the ids. Set it to all")
    kept: slice | np.ndarray = slice(None)
    if mask is not None:
        kept = _integers(mask, len(ids), "attention_mask") != 0
    scored = None
    if answers_only:
        scored = _integers(labels, len(ids), "labels")[kept] >= 0
    return TokenIds(_integers(ids, len(ids), "the ids")[kept], location, is_record=True, scored=scored)


def _integers(values: Any, count: int, what: str) -> np.ndarray:
    if isinstance(values, list) and len(values) == count and set(map(type, values)) <= {int, bool}:
        array = np.array(values)
        if array.dtype.kind in "iub":  # a number beyond 64 bits gives another kind
            return array
    raise UserError(f"{what} must be a list of {count} whole numbers. Fix the record")


def read_token_file(file: IO[bytes], name: str, token_dtype: str) -> Iterator[tuple[TokenIds, bool]]:
    """The file's tokens, some thousands at a time, each time with whether they are the last."""
    declared_count = None
    dtype = np.dtype(token_dtype).newbyteorder("<")
    if ".npy" in name.lower()[-len(".npy.zstd") :]:
        declared_count, dtype = _read_npy_header(file, name)
    piece_bytes = PIECE_TOKENS * dtype.itemsize
    count = 0
    data = file.read(piece_bytes)
    while data:
        if len(data) % dtype.itemsize:
            raise UserError(
                f"{name} ends in the middle of a {dtype.name}. Check data.token_dtype and data.format"
            )
        ids = np.frombuffer(data, dtype)
        data = file.read(piece_bytes)
        if declared_count is None and count == 0 and _look_like_halves(ids):
            raise UserError(
                f"every second id of {name} is about 0, so its ids are wider than {dtype.name}. "
                "Set --data.token_dtype, say to uint32"
            )
        yield TokenIds(ids, name, is_record=False, tokens_before=count), not data
        count += len(ids)
    if declared_count is not None and declared_count != count:
        raise UserError(
            f"{name} has {count:,} tokens, and its header says {declared_count:,}. Fetch or save it again"
        )


def _look_like_halves(ids: np.ndarray) -> bool:
    """Ids that are read with too narrow a type alternate between a low half and a tiny high half."""
    return len(ids) >= 64 and ids[1::2].max() <= 3 < ids[::2].max()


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
