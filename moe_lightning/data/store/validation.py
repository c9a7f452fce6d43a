"""The tokens that a stored source is validated on, without what is trained on. They are kept in the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_lightning.data.cache import cached, entry_folder
from moe_lightning.data.held_out.excerpts import (
    LONGEST_WORD,
    Excerpt,
    TextDigest,
    ValidationText,
    in_chunks,
    is_in_spread,
    share_trained_on,
    text_of,
)
from moe_lightning.data.packing import Documents
from moe_lightning.data.store.index import Selection, ends_of
from moe_lightning.data.store.tokens import TOKENS_FILE, Store, TokenRange
from moe_lightning.data.tokenize.marks import MARKED_DTYPE, Tokens, ids_of
from moe_lightning.data.tokenize.tokenizers import Tokenizer

DOCUMENTS_FILE = "documents.npz"
LONGEST_CHARACTER = 4  # bytes of UTF-8


class Scored(NamedTuple):
    tokens: Tokens
    documents: Documents
    left_out: float  # the share of the held-out text that is not scored, since it is trained on
    text_sha256: str


@dataclass(frozen=True)
class HeldOut:
    """The pieces of a store that are not trained on."""

    store: Store
    selection: Selection
    tokenizer: Tokenizer
    # A tail begins with the token in which its cut falls. These are that token's bytes before the cut.
    bytes_before_cut: int = 0

    def key(self) -> list[Any]:
        """A store's name covers its tokenizer, except for the ids of characters."""
        translation = self.store.tokens.translation
        return [selection_key(self.selection), None if translation is None else translation.tolist()]

    def texts(self, wanted_bytes: float) -> Iterator[ValidationText]:
        """About so many bytes from all over it."""
        return in_chunks(self._excerpts(wanted_bytes), self.tokenizer)

    def _excerpts(self, wanted_bytes: float) -> Iterator[Excerpt]:
        share = wanted_bytes / max(self.selection.text_bytes, 1)
        seen = 0
        for entries in self.selection.entries():
            chosen = entries[is_in_spread(np.arange(seen, seen + len(entries)), share)]
            seen += len(entries)
            runs_on = np.append(ends_of(chosen)[:-1] == chosen["start"][1:], False)[: len(chosen)]
            runs_on &= ~chosen["ends_document"]
            columns = chosen[["start", "tokens", "hash", "is_ids", "is_record"]].tolist()
            for (start, count, own_hash, is_ids, is_record), goes_on in zip(columns, runs_on, strict=True):
                tokens = self.store.tokens[start : start + count]
                text = text_of(tokens, self.tokenizer, is_ids)
                yield Excerpt(tokens, text, own_hash, is_ids, is_record, goes_on)

    def _uncommon_start(self, first: ValidationText) -> int:
        """How many bytes at the start of a tail another tokenizer may lack."""
        if self.selection.start == 0:
            return 0
        ids = ids_of(first.tokens[: first.excerpts.ends[0]])
        after_cut = int(self.tokenizer.token_bytes[ids].sum()) - self.bytes_before_cut
        # Half a character decodes to a stand-in of another length, so this counts from the excerpt's end.
        return max(int(first.text_ends[0]) - after_cut, 0) + LONGEST_CHARACTER

    def text_sha256(self) -> str:
        """The hash of all of it."""
        digest = TextDigest()
        for number, text in enumerate(self.texts(np.inf)):
            digest.add(text, skipped=0 if number else self._uncommon_start(text))
        return str(digest)

    def overlap(self, trained: Sequence[Selection], wanted_bytes: float) -> float:
        """The share of it that is trained on."""

        def measure(_: Path) -> dict[str, Any]:
            return {"share": share_trained_on(self.texts(wanted_bytes), trained)}

        key = [self.key(), [selection_key(each) for each in trained], wanted_bytes]
        return cached(entry_folder("overlap", key), measure)["share"]

    def scored(self, trained: Sequence[Selection], wanted_bytes: float, whole_words: bool = False) -> Scored:
        """With `whole_words`, no word is scored in part, so that all tokenizers score the very same bytes."""
        key = [self.key(), [selection_key(each) for each in trained], wanted_bytes]
        folder = entry_folder("validation", [*key, whole_words and LONGEST_WORD, self.bytes_before_cut])
        content = cached(folder, lambda new: self._write_scored(new, trained, wanted_bytes, whole_words))
        with np.load(folder / DOCUMENTS_FILE) as columns:
            documents = Documents(**columns)
        tokens = TokenRange(folder / TOKENS_FILE, MARKED_DTYPE.str, 0, content["tokens"])
        return Scored(tokens, documents, content["left_out"], content["text_sha256"])

    def _write_scored(
        self, folder: Path, trained: Sequence[Selection], wanted_bytes: float, whole_words: bool
    ) -> dict[str, Any]:
        documents: list[Documents] = []
        held_out_bytes = 0
        scored_bytes = 0
        digest = TextDigest()
        with (folder / TOKENS_FILE).open("wb") as file:
            for text in self.texts(wanted_bytes):
                rest = text.without_shared(trained)
                held_out_bytes += text.scored_bytes
                scored_bytes += rest.scored_bytes
                if whole_words:
                    is_left_out = rest.text != text.text
                    if not documents:  # the first token is an input only
                        is_left_out[: max(self._uncommon_start(text), 1)] = True
                    rest = text.without_words(is_left_out)
                digest.add(rest)
                tokens, own_documents = rest.scored_excerpts()
                file.write(tokens.astype(MARKED_DTYPE).data)
                documents.append(own_documents)
            count = file.tell() // MARKED_DTYPE.itemsize
        ends, is_record = Documents.end_to_end(documents)
        np.savez(folder / DOCUMENTS_FILE, ends=ends, is_record=is_record)
        left_out = (held_out_bytes - scored_bytes) / max(held_out_bytes, 1)
        return {"tokens": count, "left_out": left_out, "text_sha256": str(digest)}


def selection_key(selection: Selection) -> list[Any]:
    return [selection.folder.name, selection.side, selection.start, selection.stop]
