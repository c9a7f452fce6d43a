"""Tokens that are ids already, and how they are read from a record's `input_ids`."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from moe_lightning.errors import UserError

IDS_FIELD = "input_ids"
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # each has 1 for a token that is scored
# The fields of a record that are read with its ids.
BESIDE_IDS = ("attention_mask", "labels", "seq_lengths", "position_ids", *LOSS_MASKS)
PIECE_TOKENS = 1 << 13


@dataclass(frozen=True)
class TokenIds:
    ids: np.ndarray
    location: str  # its file and line, for an error
    is_record: bool  # a record is a document, whereas a file's tokens include their end-of-text tokens
    tokens_before: int = 0  # in its file
    scored: np.ndarray | None = None  # a flag for each id, or None if all are scored
    ends_document: bool = False  # by the index of its file

    @property
    def needs_end(self) -> bool:
        """Whether an end-of-text token must follow, unless the last id is one."""
        return self.is_record or self.ends_document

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


def read_record_ids(
    ids: list[Any], record: dict[str, Any], loss_on: str | None, location: str
) -> list[TokenIds]:
    """The record's documents, which are several if it is packed. Padding is dropped."""
    array = _integers(ids, len(ids), "the ids")
    kept = np.ones(len(ids), bool)
    if record.get("attention_mask") is not None:
        kept = _integers(record["attention_mask"], len(ids), "attention_mask") != 0
    scored = None if loss_on == "all" else _scored(array, record)
    if scored is None and loss_on == "answers":
        raise UserError("data.loss_on=answers needs labels beside the ids. Set it to all")
    documents = []
    for start, end in pairwise([0, *_later_starts(record, kept), len(ids)]):
        own = start + np.flatnonzero(kept[start:end])
        own_scored = None if scored is None else scored[own]
        documents.append(TokenIds(array[own], location, True, tokens_before=start, scored=own_scored))
    return [each for each in documents if len(each.ids)] or documents[:1]


def _later_starts(record: dict[str, Any], kept: np.ndarray) -> list[int]:
    """Where each document of a packed record begins, but the first. Packers have three ways to say that."""
    places = np.flatnonzero(kept)
    starts: set[int] = set()
    if record.get("attention_mask") is not None:  # it may number the documents
        numbers = np.array(record["attention_mask"], np.int64)[places]
        starts.update(places[1:][np.diff(numbers) != 0].tolist())
    if record.get("position_ids") is not None:
        positions = _integers(record["position_ids"], len(kept), "position_ids").astype(np.int64)[places]
        starts.update(places[1:][np.diff(positions) != 1].tolist())
    lengths = record.get("seq_lengths")
    if lengths is not None:
        are_lengths = isinstance(lengths, list) and all(type(each) is int and each > 0 for each in lengths)
        if not are_lengths or sum(lengths) not in (len(kept), len(places)):
            raise UserError(
                f"seq_lengths must be a list of lengths that add up to its {len(kept)} ids. Fix the record"
            )
        counted = places if sum(lengths) == len(places) else np.arange(len(kept))
        starts.update(counted[np.cumsum(lengths[:-1], dtype=np.int64)].tolist())
    return sorted(starts)


def _scored(ids: np.ndarray, record: dict[str, Any]) -> np.ndarray | None:
    """The tokens whose `labels` are not -100, and which no mask leaves out. None if there are neither."""
    flags = []
    for name in LOSS_MASKS:
        if record.get(name) is not None:
            flags.append(_integers(record[name], len(ids), name) != 0)
    if isinstance(record.get("labels"), list):  # a single label is the class of the text
        labels = _integers(record["labels"], len(ids), "labels")
        is_target = labels >= 0
        if (labels != ids)[is_target].any():
            raise UserError(
                "its labels are not its ids with -100 in places, so they are shifted or are another text. "
                "Save them unshifted, or set data.loss_on to all"
            )
        flags.append(is_target)
    return np.logical_and.reduce(flags) if flags else None


def _integers(values: Any, count: int, what: str) -> np.ndarray:
    if isinstance(values, list) and len(values) == count and set(map(type, values)) <= {int, bool}:
        array = np.array(values)
        if array.dtype.kind in "iub":  # a number beyond 64 bits gives another kind
            return array
    raise UserError(f"{what} must be a list of {count} whole numbers. Fix the record")
