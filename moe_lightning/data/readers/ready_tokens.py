"""Reads tokens that are ids already: nanoGPT's .bin, NumPy's .npy, and a record's `input_ids`."""

import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from moe_lightning.errors import UserError

IDS_FIELD, BESIDE_IDS = "input_ids", ("attention_mask", "labels")
PIECE_TOKENS = 1 << 13


class TokenIds(str):
    """As text it is the ids in decimal, which is what is shown and hashed."""

    ids: np.ndarray
    place: str  # for an error
    before: int  # the tokens of its file that come before it
    scored: np.ndarray | None  # for each id; all, if None
    is_record: bool  # a document, where a file's tokens have their end-of-text tokens already

    @classmethod
    def of(
        cls, ids: np.ndarray, place: str, before: int | None, scored: np.ndarray | None = None
    ) -> "TokenIds":
        text = cls(" ".join(map(str, ids.tolist())))
        text.ids, text.place, text.scored = ids, place, scored
        text.before, text.is_record = before or 0, before is None
        return text

    def check_within(self, vocab_size: int) -> None:
        if len(outside := np.flatnonzero((self.ids < 0) | (self.ids >= vocab_size))):
            raise UserError(
                f"{self.place}, token {self.before + outside[0] + 1:,}: the id {self.ids[outside[0]]} "
                f"is outside the vocabulary of {vocab_size:,}. Check data.tokenizer"
                + ("" if self.is_record else ", data.token_dtype and data.format")
            )


def needs_vocabulary(tokens: TokenIds) -> UserError:
    return UserError(
        f"{tokens.place} holds token ids, and char and bpe are learned from text. Name the ids' vocabulary "
        "with --data.tokenizer: byte, a Hub name or a tokenizer.json"
    )


def is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is int


def record_ids(ids: list[Any], record: object, answers_only: bool, place: str) -> TokenIds:
    """Without what `attention_mask` calls padding. The answers are the tokens whose `labels` are not -100."""
    mask, labels = (record.get(name) if isinstance(record, dict) else None for name in BESIDE_IDS)
    if answers_only and labels is None:
        raise UserError("data.loss_on=answers needs labels beside the ids. Set it to all")
    kept = slice(None) if mask is None else _integers(mask, len(ids), "attention_mask") != 0
    scored = _integers(labels, len(ids), "labels")[kept] >= 0 if answers_only else None
    return TokenIds.of(_integers(ids, len(ids), "the ids")[kept], place, None, scored)


def _integers(values: Any, count: int, what: str) -> np.ndarray:
    is_whole = isinstance(values, list) and set(map(type, values)) <= {int, bool}
    if not is_whole or len(values) != count or (array := np.array(values)).dtype.kind not in "iub":
        raise UserError(f"{what} must be a list of {count} whole numbers. Fix the record")
    return array


def read_token_file(file: IO[bytes], name: str, token_dtype: str) -> Iterator[tuple[TokenIds, bool, bool]]:
    """The pieces of one document, which holds the tokens as they are."""
    count, dtype = None, np.dtype(token_dtype).newbyteorder("<")
    if ".npy" in name.lower()[-9:]:  # it may be compressed too
        count, dtype = _npy_header(file, name)
    before, size = 0, PIECE_TOKENS * dtype.itemsize
    data = file.read(size)
    while data:
        if len(data) % dtype.itemsize:
            raise UserError(
                f"{name} ends in the middle of a {dtype.name}. Check data.token_dtype and data.format"
            )
        ids, data = np.frombuffer(data, dtype), file.read(size)
        if count is None and not before and len(ids) >= 64 and ids[1::2].max() <= 3 < ids[::2].max():
            raise UserError(
                f"every second id of {name} is about 0, so its ids are wider than {dtype.name}. "
                "Set --data.token_dtype, say to uint32"
            )
        yield TokenIds.of(ids, name, before), not before, not data
        before += len(ids)
    if count not in (None, before):
        raise UserError(
            f"{name} has {before:,} tokens, and its header says {count:,}. Fetch or save it again"
        )


def _npy_header(file: IO[bytes], name: str) -> tuple[int, np.dtype]:
    try:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        )
        shape, by_columns, dtype = read(file)
    except ValueError as error:
        raise UserError(f"{name} is not a .npy file. If it has no header, rename it to .bin") from error
    if dtype.kind not in "iu" or (by_columns and len(shape) > 1):
        raise UserError(f"{name} must hold whole numbers, row after row. Save it with astype(int, order='C')")
    return math.prod(shape), dtype
