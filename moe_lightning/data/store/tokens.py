"""A store: one source's tokens in a flat file, which is written once and then memory-mapped."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_lightning.data.store.counts import Counts
from moe_lightning.data.store.overlap import DocumentRange
from moe_lightning.data.tokenize.encoding import no_end_of_text
from moe_lightning.data.tokenize.marks import ids_of, translated
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import UserError

TOKENS_FILE = "tokens.bin"
INDEX_FILE = "documents.bin"


class Offset(NamedTuple):
    """A position in a store, counted both in tokens and in the bytes of text that they stand for."""

    tokens: int
    text_bytes: int


@dataclass(frozen=True)
class TokenRange:
    """Consecutive tokens of a store. It is sent to a loader's worker as a path, not as an array."""

    path: Path
    dtype: str
    start: int
    stop: int
    translation: np.ndarray | None = None  # for characters: the tokenizer's id of each stored number

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice | np.ndarray) -> np.ndarray:
        tokens = self._mapped[part]
        return tokens if self.translation is None else translated(tokens, self.translation)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenRange, (self.path, self.dtype, self.start, self.stop, self.translation)

    @cached_property
    def _mapped(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, "r"))[self.start : self.stop]


@dataclass(frozen=True)
class Store:
    name: str
    tokens: TokenRange
    documents: DocumentRange
    counts: Counts
    offsets: list[Offset]  # at the start, about every million tokens, and at the end
    alphabet: str | None  # of a store of characters, in the order of their numbers
    unscored: int

    @classmethod
    def from_entry(cls, name: str, folder: Path, content: dict[str, Any]) -> "Store":
        counts = Counts(**content["counts"])
        offsets = [Offset(*offset) for offset in content["offsets"]]
        return cls(
            name=name,
            tokens=TokenRange(folder / TOKENS_FILE, content["dtype"], 0, offsets[-1].tokens),
            documents=DocumentRange(folder / INDEX_FILE, 0, counts.documents),
            counts=counts,
            offsets=offsets,
            alphabet=content["alphabet"],
            unscored=content["unscored"],
        )

    def in_vocabulary(self, tokenizer: Tokenizer, separator: str | None) -> "Store":
        """A store of characters serves any character tokenizer that knows them, such as that of a mix."""
        if self.alphabet is None:
            return self
        if separator is None and tokenizer.eot_id is None:
            raise no_end_of_text()
        try:
            character_ids = tokenizer.encode(self.alphabet)
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from None
        translation = np.array([tokenizer.eot_id or 0, *character_ids], tokenizer.dtype)
        return replace(self, tokens=replace(self.tokens, translation=translation))

    def split(self, val_fraction: float, tokenizer: Tokenizer) -> tuple[TokenRange, TokenRange]:
        """The training and validation parts. The cut is by bytes, so it is the same for all tokenizers."""
        total_bytes = self.offsets[-1].text_bytes
        train_bytes = total_bytes - round(val_fraction * total_bytes)
        cut = self._tokens_within(train_bytes, tokenizer) if train_bytes else 0
        cut = max(min(cut, len(self.tokens) - 2), 0)  # validation needs at least an input and a target
        return replace(self.tokens, stop=cut), replace(self.tokens, start=cut)

    def _tokens_within(self, text_bytes: int, tokenizer: Tokenizer) -> int:
        """How many tokens lie wholly within the first `text_bytes` bytes."""
        index = bisect_right(self.offsets, text_bytes, key=lambda offset: offset.text_bytes)
        index = min(index, len(self.offsets) - 1)
        before = self.offsets[index - 1]
        after = self.offsets[index]
        ids = ids_of(self.tokens[before.tokens : after.tokens])
        ends = tokenizer.token_bytes.astype(np.int32)[ids].cumsum(dtype=np.int32)
        return before.tokens + int(np.searchsorted(ends, np.int32(text_bytes - before.text_bytes), "right"))
