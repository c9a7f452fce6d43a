"""The token store: a source's tokens in one flat file, written once and then memory-mapped."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from moe_lightning.data.cache import cached, cached_with_warnings, entry_folder
from moe_lightning.data.readers.documents import Piece, read_source
from moe_lightning.data.readers.fields import named_fields
from moe_lightning.data.sources.listing import Shard, Source, format_of
from moe_lightning.data.store.overlap import ENTRY, INDEX, DocumentRange, IndexWriter
from moe_lightning.data.store.progress import Journal, kept_until_done
from moe_lightning.data.tokenize.encoding import (
    Counts,
    DocumentCounter,
    Encoder,
    GrowingAlphabet,
    in_batches,
    in_utf8,
    is_plain,
    joined,
    no_end_of_text,
)
from moe_lightning.data.tokenize.marks import ids_of, is_scored, translated
from moe_lightning.data.tokenize.tokenizers import SubwordTokenizer, Tokenizer, for_plain_text
from moe_lightning.errors import UserError, warn

MARK_TOKENS = 1 << 20
# At its default, each is left out of a key, so that the stores from before it existed are still found.
ADDED_READING_KEYS = ("split_on", "sample", "prompt", "loss_on", "token_dtype")


@dataclass(frozen=True)
class TokenRange:
    """Consecutive tokens of a store. It is sent to a loader's worker as a path, not as an array."""

    path: Path
    dtype: str
    start: int
    stop: int
    ids: np.ndarray | None = None  # in a store of characters, the tokenizer's id for each stored number

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice | np.ndarray) -> np.ndarray:
        return self._mapped[part] if self.ids is None else translated(self._mapped[part], self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenRange, (self.path, self.dtype, self.start, self.stop, self.ids)

    @cached_property
    def _mapped(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, "r"))[self.start : self.stop]


@dataclass(frozen=True)
class Store:
    name: str
    tokens: TokenRange
    counts: Counts
    marks: list[list[int]]  # [tokens, bytes of text] so far: at the start, now and then, and at the end
    alphabet: str | None
    unscored: int

    @classmethod
    def from_entry(cls, name: str, folder: Path, content: dict[str, Any]) -> "Store":
        tokens = TokenRange(folder / "tokens.bin", content["dtype"], 0, content["marks"][-1][0])
        return cls(
            name,
            tokens,
            Counts(**content["counts"]),
            content["marks"],
            content["alphabet"],
            content.get("unscored", 0),
        )

    def in_vocabulary(self, tokenizer: Tokenizer, separator: str | None) -> "Store":
        """A store of characters serves any character tokenizer that knows them, such as that of a mix."""
        if self.alphabet is None:
            return self
        if separator is None and tokenizer.eot_id is None:
            raise no_end_of_text()
        try:
            ids = np.array([tokenizer.eot_id or 0, *tokenizer.encode(self.alphabet)], tokenizer.dtype)
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from None
        return replace(self, tokens=replace(self.tokens, ids=ids))

    def split(self, val_fraction: float, tokenizer: Tokenizer) -> tuple[TokenRange, TokenRange]:
        """The training and validation parts. The cut is by bytes, so it is the same for all tokenizers."""
        boundary = self.marks[-1][1] - round(val_fraction * self.marks[-1][1])
        index = min(bisect_right(self.marks, boundary, key=lambda mark: mark[1]), len(self.marks) - 1)
        (start, before), (stop, _) = self.marks[index - 1 : index + 1]
        ends = tokenizer.token_bytes.astype(np.int32)[ids_of(self.tokens[start:stop])].cumsum(dtype=np.int32)
        cut = start + int(np.searchsorted(ends, np.int32(boundary - before), "right")) if boundary else 0
        cut = max(min(cut, len(self.tokens) - 2), 0)  # scoring takes an input and a target
        return replace(self.tokens, stop=cut), replace(self.tokens, start=cut)


def open_store(
    source: Source,
    shards: Sequence[Shard],
    tokenizer: Tokenizer | None,
    separator: str | None,
    max_tokens: int | None,
) -> Store:
    """The store of these files, built now if the cache lacks it. Without a tokenizer it holds characters."""
    key = [
        reading_key(source, shards),
        tokenizer and for_plain_text(tokenizer.to_dict()),
        separator,
        max_tokens,
    ]
    encoder = Encoder(tokenizer or GrowingAlphabet(), separator)

    def build(partial: Path) -> dict[str, Any]:
        with kept_until_done(partial.with_suffix(".progress")) as progress:
            return _build(partial / "tokens.bin", source, shards, encoder, max_tokens, progress)

    content = cached_with_warnings(folder := entry_folder("tokens", key), build)
    # Only reading tells whether there are chats. If so, a store made with another template is not ours.
    if "chat_key" in content and content["chat_key"] != encoder.chat_key:
        content = cached_with_warnings(folder := entry_folder("tokens", [*key, encoder.chat_key]), build)
    return Store.from_entry(source.name, folder, content)


def reading_key(source: Source, shards: Sequence[Shard]) -> list[Any]:
    """The part of a cache key that decides a source's documents, however its path was spelt."""
    settings = {**asdict(source), "paths": None}
    del settings["without"]
    is_text = {source.format or "text", *(format_of(shard.path) for shard in shards)} == {"text"}
    if source.reading_rules == 1 or (is_text and not named_fields(source)):  # which all rules read alike
        del settings["reading_rules"]
    for key in ADDED_READING_KEYS:
        if settings[key] == getattr(Source, key):
            del settings[key]
    return [settings, [_file_key(shard, source.reading_rules) for shard in shards]]


def _file_key(shard: Shard, rules: int) -> Shard:
    """An address on the Hub holds the commit, which changes with any file. Version 1 went by that."""
    if "://" not in shard.path or not shard.stamp:
        return shard
    return replace(shard, stamp="") if rules == 1 else replace(shard, path=PurePath(shard.path).name)


def document_index(store: Store, source: Source, shards: Sequence[Shard]) -> DocumentRange:
    """That of the store. For one that was built without it, the text is read once more."""

    def build(partial: Path) -> dict[str, Any]:
        index = IndexWriter(partial / INDEX)
        with closing(read_source(source, shards, "indexing")) as pieces:
            for batch in in_batches(pieces):
                index.add(in_utf8(batch))
                if index.path.stat().st_size >= store.counts.documents * ENTRY.itemsize:
                    break
        return {}

    folder = store.tokens.path.parent
    if not (folder / INDEX).exists():
        cached(folder := entry_folder("documents", folder.name), build)
    return DocumentRange(folder / INDEX, 0, store.counts.documents)


def no_text(source: Source) -> UserError:
    if source.sample:
        return UserError(
            f"data.val_seed leaves no document of {source.name} to "
            f"{'validate' if source.sample.held_out else 'train'} on. Change it or data.val_fraction"
        )
    return UserError(f"{source.name} is empty: it holds no text. Check data.source and data.text_field")


def _build(
    path: Path,
    source: Source,
    shards: Sequence[Shard],
    encoder: Encoder,
    max_tokens: int | None,
    progress: Path,
) -> dict[str, Any]:
    tokenizer, counter = encoder.tokenizer, DocumentCounter(encoder.separator)
    marks, dtype = [[0, 0]], np.dtype(np.uint8)
    index, journal = IndexWriter(path.with_name(INDEX)), Journal(encoder, progress)
    tokens = size = highest = unscored = 0
    all_plain = True
    with closing(read_source(source, shards, "tokenising", progress)) as pieces:
        for batch in in_batches(joined(pieces)):
            ids, lengths = journal.encode(batch)
            all_plain = all_plain and is_plain(batch)
            if max_tokens is not None and tokens + len(ids) >= max_tokens:
                ids = ids[: max_tokens - tokens]
                batch = _prefix(batch, ids, lengths, encoder)
            counter.add(batch, encoded := in_utf8(batch))
            index.add(encoded)
            dtype = _append(path, dtype, ids)
            if not all_plain:
                unscored, ids = unscored + int((~is_scored(ids)).sum()), ids_of(ids)
            if tokens >= marks[-1][0] + MARK_TOKENS and len(ids):
                marks.append([tokens, size])
            tokens, highest = tokens + len(ids), max(highest, int(ids.max(initial=0)))
            if isinstance(tokenizer, SubwordTokenizer) or not all_plain:  # then tokens and text may differ
                size += int(tokenizer.token_bytes.take(ids).sum())
            else:
                size = counter.joined_bytes
            if tokens == max_tokens:
                break
    if not tokens:
        raise no_text(source)
    if all_plain and abs(size - counter.joined_bytes) > 0.01 * counter.joined_bytes + 8:
        warn(
            f"the tokenizer alters {source.name}: its tokens stand for {size:,} bytes, and the text has "
            f"{counter.joined_bytes:,}. Bits per byte will not compare with another tokenizer's"
        )
    return {
        "source": source.name,
        "dtype": dtype.str,
        "alphabet": tokenizer.characters[:highest] if isinstance(tokenizer, GrowingAlphabet) else None,
        "counts": asdict(counter.finish()),
        "marks": [*marks, [tokens, size]],
        **({} if all_plain else {"unscored": unscored, "chat_key": encoder.chat_key}),
    }


def _append(path: Path, dtype: np.dtype, ids: np.ndarray) -> np.dtype:
    """Add to a file of `dtype`, and first widen it if the ids have outgrown that. Returns its type."""
    ids = ids.astype(np.promote_types(dtype, ids.dtype), copy=False)
    if ids.dtype != dtype and path.exists():
        narrow = path.rename(path.with_suffix(".narrow"))
        with narrow.open("rb") as old, path.open("wb") as new:
            while chunk := old.read(1 << 20):
                new.write(np.frombuffer(chunk, dtype).astype(ids.dtype).data)
        narrow.unlink()
    with path.open("ab") as file:
        file.write(ids.data)
    return ids.dtype


def _prefix(batch: list[Piece], kept: np.ndarray, lengths: np.ndarray, encoder: Encoder) -> list[Piece]:
    """The pieces that the `kept` tokens stand for, so that the counts and the hash are the prefix's."""
    ends = lengths.cumsum()
    last = int(np.searchsorted(ends, len(kept)))
    text, starts, _ = batch[last]
    if ends[last] > len(kept):
        size = int(encoder.tokenizer.token_bytes[ids_of(kept[ends[last] - lengths[last] :])].sum())
        size -= len((encoder.separator or "").encode()) if starts else 0
        text = text.encode()[: max(size, 0)].decode(errors="ignore")
    return [*batch[:last], (text, starts, True)] if text else batch[:last]
