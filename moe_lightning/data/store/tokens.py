"""A store: one source's tokens in a flat file, which is written once and then memory-mapped."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_lightning.data.store.counts import Counts
from moe_lightning.data.store.index import Selection, Side, ends_of
from moe_lightning.data.tokenize.encoding import no_end_of_text
from moe_lightning.data.tokenize.marks import UNKNOWN, UNSCORED, ids_of, translated, with_mark
from moe_lightning.data.tokenize.tokenizers import CharTokenizer, Tokenizer, unknown_character
from moe_lightning.errors import UserError

TOKENS_FILE = "tokens.bin"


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
class SelectedTokens:
    """The tokens of one side of a store, as if nothing lay between them."""

    whole: TokenRange
    selection: Selection

    def __len__(self) -> int:
        return self.selection.tokens

    def __getitem__(self, part: slice | np.ndarray) -> np.ndarray:
        positions = np.arange(*part.indices(len(self))) if isinstance(part, slice) else part
        run_starts, skipped = self._runs
        return self.whole[positions + skipped[np.searchsorted(run_starts, positions, "right") - 1]]

    def __reduce__(self) -> tuple[Any, ...]:
        return SelectedTokens, (self.whole, self.selection)

    @cached_property
    def _runs(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each unbroken run begins among these tokens, and how many others lie before it."""
        run_starts = []
        skipped = []
        taken = 0
        for entries in self.selection.entries():
            own_starts = taken + entries["tokens"].cumsum(dtype=np.int64) - entries["tokens"]
            begins_run = entries["start"] != np.append(-1, ends_of(entries))[:-1]
            run_starts.append(own_starts[begins_run])
            skipped.append((entries["start"] - own_starts)[begins_run])
            taken += int(entries["tokens"].sum())
        return np.concatenate(run_starts), np.concatenate(skipped)


@dataclass(frozen=True)
class Store:
    name: str
    tokens: TokenRange
    counts: Counts
    offsets: list[Offset]  # at the start, about every million tokens, and at the end
    alphabet: str | None  # of a store of characters, in the order of their numbers
    unscored: int
    has_records: bool
    dropped_by_template: float  # the share of the chats' characters, such as the reasoning of earlier turns
    unknown: str = ""  # the characters for which the tokenizer has only stand-ins

    @classmethod
    def from_entry(cls, name: str, folder: Path, content: dict[str, Any]) -> "Store":
        counts = Counts(**content["counts"])
        offsets = [Offset(*offset) for offset in content["offsets"]]
        return cls(
            name=name,
            tokens=TokenRange(folder / TOKENS_FILE, content["dtype"], 0, offsets[-1].tokens),
            counts=counts,
            offsets=offsets,
            alphabet=content["alphabet"],
            unscored=content["unscored"],
            has_records=content["has_records"],
            dropped_by_template=content["dropped_by_template"],
        )

    def side(self, side: Side) -> Selection:
        return Selection(self.tokens.path.parent, side, 0, len(self.tokens))

    def tokens_of(self, selection: Selection) -> "TokenRange | SelectedTokens":
        if selection.tokens == selection.stop - selection.start:
            return replace(self.tokens, start=selection.start, stop=selection.stop)
        return SelectedTokens(self.tokens, selection)

    def in_vocabulary(self, tokenizer: Tokenizer, separator: str | None) -> "Store":
        """A store of characters serves any character tokenizer, such as that of a mix or of a trained run."""
        if self.alphabet is None:
            return self
        assert isinstance(tokenizer, CharTokenizer)
        if separator is None and tokenizer.eot_id is None:
            raise no_end_of_text()
        ids, is_unknown = tokenizer.encode_with_stand_ins(self.alphabet)
        translation = np.insert(with_mark(ids, is_unknown, UNKNOWN | UNSCORED), 0, tokenizer.eot_id or 0)
        unknown = "".join(compress(self.alphabet, is_unknown))
        return replace(self, tokens=replace(self.tokens, translation=translation), unknown=unknown)

    def check_trainable(self) -> None:
        """A model can be scored on a text with characters that it has no token for, but cannot learn it."""
        if self.unknown:
            raise UserError(f"{self.name}: {unknown_character(self.unknown[0])}")

    def start_of_tail(self, val_fraction: float, tokenizer: Tokenizer) -> tuple[int, int]:
        """The first token of the held-out end, and how many of its bytes lie before the cut.

        The cut is by bytes, so it is the same for all tokenizers.
        """
        total_bytes = self.offsets[-1].text_bytes
        train_bytes = total_bytes - round(val_fraction * total_bytes)
        within = self._tokens_within(train_bytes, tokenizer) if train_bytes else Offset(0, 0)
        cut = max(min(within.tokens, len(self.tokens) - 2), 0)  # validation needs an input and a target
        return cut, train_bytes - within.text_bytes

    def _tokens_within(self, text_bytes: int, tokenizer: Tokenizer) -> Offset:
        """The end of the tokens that lie wholly within the first `text_bytes` bytes."""
        index = bisect_right(self.offsets, text_bytes, key=lambda offset: offset.text_bytes)
        index = min(index, len(self.offsets) - 1)
        before = self.offsets[index - 1]
        after = self.offsets[index]
        ids = ids_of(self.tokens[before.tokens : after.tokens])
        ends = tokenizer.token_bytes.astype(np.int32)[ids].cumsum(dtype=np.int32)
        count = int(np.searchsorted(ends, np.int32(text_bytes - before.text_bytes), "right"))
        return Offset(before.tokens + count, before.text_bytes + (int(ends[count - 1]) if count else 0))
