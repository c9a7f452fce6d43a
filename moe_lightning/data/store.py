"""The token store: a source's tokens in one flat file, written once and then memory-mapped."""

import warnings
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from moe_lightning.data.cache import cached, entry_folder
from moe_lightning.data.documents import Piece, read_source
from moe_lightning.data.encoding import Counts, Encoder, Tally, first_characters, in_batches, joined
from moe_lightning.data.sources import Shard, Source
from moe_lightning.data.tokenizers import CharTokenizer, Tokenizer
from moe_lightning.errors import SetupWarning, UserError


@dataclass(frozen=True)
class TokenRange:
    """Consecutive tokens of a store. It is sent to a loader's worker as a path, not as an array."""

    path: Path
    dtype: str
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice) -> np.ndarray:
        return self._mapped[part]

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenRange, (self.path, self.dtype, self.start, self.stop)

    @cached_property
    def _mapped(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, "r"))[self.start : self.stop]


@dataclass(frozen=True)
class Store:
    tokens: TokenRange
    counts: Counts
    marks: list[list[int]]  # [tokens, bytes] before each batch that was written, and after the last

    @classmethod
    def from_entry(cls, folder: Path, content: dict[str, Any]) -> "Store":
        tokens = TokenRange(folder / "tokens.bin", content["dtype"], 0, content["marks"][-1][0])
        return cls(tokens, Counts(**content["counts"]), content["marks"])

    def split(self, val_fraction: float, tokenizer: Tokenizer) -> tuple[TokenRange, TokenRange]:
        """The training part and the tail. Cutting by bytes, every tokenizer holds out the same text."""
        boundary = self.marks[-1][1] - round(val_fraction * self.marks[-1][1])
        index = min(bisect_right(self.marks, boundary, key=lambda mark: mark[1]), len(self.marks) - 1)
        (start, before), (stop, _) = self.marks[index - 1 : index + 1]
        ends = before + tokenizer.token_bytes[self.tokens[start:stop]].cumsum()
        cut = start + int(np.searchsorted(ends, boundary, "right")) if boundary else 0
        cut = max(min(cut, len(self.tokens) - 2), 0)  # scoring takes an input and a target
        path, dtype = self.tokens.path, self.tokens.dtype
        return TokenRange(path, dtype, 0, cut), TokenRange(path, dtype, cut, len(self.tokens))


def open_store(source: Source, shards: Sequence[Shard], encoder: Encoder, max_tokens: int | None) -> Store:
    """The store of these files under this tokenizer, built now if the cache lacks it."""
    key = [reading_key(source, shards), encoder.tokenizer.to_dict(), encoder.separator, max_tokens]
    folder = entry_folder("tokens", key)
    content = cached(folder, lambda partial: _build(partial, source, shards, encoder, max_tokens))
    for message in content["warnings"]:  # they hold for every run that uses the store
        warnings.warn(message, SetupWarning, stacklevel=2)
    return Store.from_entry(folder, content)


def reading_key(source: Source, shards: Sequence[Shard]) -> list[Any]:
    """All that decides a source's documents. How the user spelt the path does not."""
    return [{**asdict(source), "paths": None}, list(shards)]


def no_text(source: Source) -> UserError:
    return UserError(f"{source.name} is empty: it holds no text. Check data.source and data.text_field")


def _build(
    folder: Path, source: Source, shards: Sequence[Shard], encoder: Encoder, max_tokens: int | None
) -> dict[str, Any]:
    tally = Tally()
    marks = [[0, 0]]
    token_bytes = encoder.tokenizer.token_bytes
    # An alphabet is that of the prefix, so the rest of the last batch must not reach it.
    known = max_tokens if isinstance(encoder.tokenizer, CharTokenizer) else None
    with (
        warnings.catch_warnings(record=True, action="always", category=SetupWarning) as caught,
        closing(read_source(source, shards, "tokenising")) as pieces,
        (folder / "tokens.bin").open("wb") as file,
    ):
        for batch in in_batches(joined(first_characters(pieces, known) if known else pieces)):
            tokens, size = marks[-1]
            try:
                ids, lengths = encoder.encode(batch)
            except UserError as error:
                raise UserError(f"{source.name}: {error}") from None
            if max_tokens is not None and tokens + len(ids) >= max_tokens:
                ids = ids[: max_tokens - tokens]
                batch = _prefix(batch, ids, lengths, encoder)
            tally.add(batch)
            file.write(ids.data)
            marks.append([tokens + len(ids), size + int(token_bytes.take(ids).sum())])
            if marks[-1][0] == max_tokens:
                break
    if not marks[-1][0]:
        raise no_text(source)
    notes = list(dict.fromkeys(str(each.message) for each in caught if each.category is SetupWarning))[:10]
    expected = tally.text_bytes + len((encoder.separator or "").encode()) * (tally.documents - 1)
    if abs(marks[-1][1] - expected) > 0.01 * expected + 4:
        notes.append(
            f"the tokenizer alters {source.name}: its tokens stand for {marks[-1][1]:,} bytes, "
            f"and the text has {expected:,}. Bits per byte will not compare with another tokenizer's"
        )
    counts = asdict(tally.counts())
    return {
        "source": source.name,
        "dtype": encoder.tokenizer.dtype.str,
        "counts": counts,
        "marks": marks,
        "warnings": notes,
    }


def _prefix(batch: list[Piece], kept: np.ndarray, lengths: np.ndarray, encoder: Encoder) -> list[Piece]:
    """The pieces that the `kept` tokens stand for, so that the counts and the hash are the prefix's."""
    ends = lengths.cumsum()
    last = int(np.searchsorted(ends, len(kept)))
    text, starts, _ = batch[last]
    if ends[last] > len(kept):
        size = int(encoder.tokenizer.token_bytes[kept[ends[last] - lengths[last] :]].sum())
        size -= len((encoder.separator or "").encode()) if starts else 0
        text = text.encode()[: max(size, 0)].decode(errors="ignore")
    return [*batch[:last], (text, starts, True)] if text else batch[:last]
