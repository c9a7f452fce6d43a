"""Validation text, and how much of it is scored once what training has too is left out."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_64_intdigest

from moe_lightning.data.held_out.cutting import is_record
from moe_lightning.data.held_out.fingerprints import BREAK, HashSet, fingerprints_everywhere, shared_spans
from moe_lightning.data.packing import Documents
from moe_lightning.data.readers.chats import Chat
from moe_lightning.data.readers.pieces import Piece
from moe_lightning.data.readers.ready_tokens import TokenIds
from moe_lightning.data.tokenize.marks import UNSCORED, ids_of, is_scored, with_mark
from moe_lightning.data.tokenize.tokenizers import ByteTokenizer, CharTokenizer, Tokenizer, code_points

BYTES_AT_ONCE = 1 << 21  # of validation text. Comparing takes about 60 bytes of memory for each
# Only this many bytes for each of `val_tokens` are compared, from all over the held-out text.
BYTES_PER_SCORED_TOKEN = 8
LONGEST_WORD = 256  # bytes. Text without spaces must not be left out whole for one byte of it
GOLDEN_RATIO = (5**0.5 - 1) / 2
POWERS_OF_TEN = 10 ** np.arange(1, 10)


class TrainedText(Protocol):
    """What is known of a source's training text, a chunk at a time."""

    def hashes(self) -> Iterator[np.ndarray]:
        """Of its pieces, which are whole documents unless those are long."""

    def fingerprints(self) -> Iterator[np.ndarray]: ...


class Excerpt(NamedTuple):
    """A piece of validation text."""

    tokens: np.ndarray
    text: bytes
    hash: int  # of the piece's own text
    is_ids: bool  # then `text` has them in decimal
    is_record: bool
    runs_on: bool  # whether the next excerpt goes on in the same document, without a gap

    @classmethod
    def of(cls, piece: Piece, tokens: np.ndarray, tokenizer: Tokenizer, runs_on: bool) -> "Excerpt":
        text = piece.text.encode()
        own_hash = xxh3_64_intdigest(text)
        is_ids = isinstance(piece.structure, TokenIds)
        if is_ids or isinstance(piece.structure, Chat):
            text = text_of(tokens, tokenizer, is_ids)
        return cls(tokens, text, own_hash, is_ids, is_record(piece), runs_on)


def text_of(tokens: np.ndarray, tokenizer: Tokenizer, as_ids: bool) -> bytes:
    """The text that tokens stand for, without the special ones."""
    ids = ids_of(tokens)
    if as_ids:
        return "".join(f" {each}" for each in ids.tolist()).encode()
    ids = ids[tokenizer.token_bytes.take(ids) > 0]
    # These two decode a token at a time, which would be a tenth of `prepare`.
    if isinstance(tokenizer, ByteTokenizer):
        return ids.astype(np.uint8).tobytes()
    if isinstance(tokenizer, CharTokenizer):
        characters = code_points(tokenizer.alphabet).take(ids, mode="clip")
        return characters.astype("<u4").tobytes().decode("utf-32-le").encode()
    return tokenizer.decode(ids.tolist()).encode()


def is_in_spread(numbers: np.ndarray, share: float) -> np.ndarray:
    """Chooses about this share of consecutive numbers, evenly. A larger share includes a smaller one."""
    return numbers * GOLDEN_RATIO % 1 < share


def bytes_to_compare(val_tokens: int | None, share: float) -> float:
    if val_tokens is None:
        return np.inf
    return max(BYTES_PER_SCORED_TOKEN * val_tokens * share, 1 << 16)


@dataclass(frozen=True)
class ValidationText:
    """Excerpts end to end. In `text`, a break stands between them and for each byte that is not scored."""

    tokens: np.ndarray
    text: np.ndarray
    first_bytes: np.ndarray  # for each token, where it lies in `text`
    last_bytes: np.ndarray
    excerpts: Documents
    text_starts: np.ndarray  # for each excerpt
    text_ends: np.ndarray
    hashes: np.ndarray

    @classmethod
    def of(cls, excerpts: Sequence[Excerpt], tokenizer: Tokenizer) -> "ValidationText":
        tokens = np.concatenate([np.empty(0, np.uint8), *(each.tokens for each in excerpts)])
        counts = np.array([len(each.tokens) for each in excerpts], np.int64)
        lengths = np.array([len(each.text) for each in excerpts], np.int64)
        with_breaks = [each.text if each.runs_on else each.text + BREAK for each in excerpts]
        extents = np.array([len(each) for each in with_breaks], np.int64)
        starts = extents.cumsum() - extents

        ids = ids_of(tokens)
        sizes = tokenizer.token_bytes[ids]
        is_id = np.repeat([each.is_ids for each in excerpts], counts).astype(bool)
        sizes[is_id] = np.searchsorted(POWERS_OF_TEN, ids[is_id], "right") + 2  # the digits and a space
        first_bytes, last_bytes = _places(sizes, counts, starts, lengths)

        text = np.frombuffer(b"".join(with_breaks), np.uint8).copy()
        unscored = ~is_scored(tokens) & (sizes > 0)
        if unscored.any():
            text[_within(first_bytes[unscored], last_bytes[unscored] + 1, len(text))] = ord(BREAK)
        documents = Documents(counts.cumsum(), np.array([each.is_record for each in excerpts], bool))
        hashes = np.array([each.hash for each in excerpts], np.uint64)
        return cls(tokens, text, first_bytes, last_bytes, documents, starts, starts + lengths, hashes)

    @property
    def scored_bytes(self) -> int:
        return int(np.count_nonzero(self.text != ord(BREAK)))

    @property
    def is_excerpt_scored(self) -> np.ndarray:
        scored_before = np.append(0, is_scored(self.tokens).cumsum(dtype=np.int32))
        return scored_before[self.excerpts.ends] > scored_before[self.excerpts.starts]

    def without_shared(self, trained: Sequence[TrainedText]) -> "ValidationText":
        """Leaves out of the score each excerpt and each long passage that is trained on."""
        trained_hashes = (chunk for each in trained for chunk in each.hashes())
        is_copy = HashSet(self.hashes).intersection(trained_hashes).contains(self.hashes)
        is_shared = _within(self.text_starts[is_copy], self.text_ends[is_copy], len(self.text))

        text = self.text.tobytes()
        positions, own = fingerprints_everywhere(text)
        shared = HashSet(own).intersection(chunk for each in trained for chunk in each.fingerprints())
        for start, end in shared_spans(text, positions[shared.contains(own)]):
            is_shared[start:end] = True
        return self._without(is_shared)

    def _without(self, is_left_out: np.ndarray) -> "ValidationText":
        """`is_left_out` has a flag for each byte. A token that is partly left out is not scored."""
        is_touched = is_left_out[self.first_bytes] | is_left_out[self.last_bytes]
        tokens = with_mark(self.tokens, is_touched, UNSCORED)
        return replace(self, tokens=tokens, text=np.where(is_left_out, np.uint8(ord(BREAK)), self.text))

    def without_words(self, is_left_out: np.ndarray) -> "ValidationText":
        """Leaves out each word that has one of these bytes.

        A word begins with the white space after something visible. Subword tokenizers begin a token there
        too, so what remains is the same bytes for characters and subwords.
        """
        before = self.text[:-1]
        after = self.text[1:]
        begins_word = np.isin(after, list(b" \n")) & (before > ord(" "))
        begins_word |= (before == ord(BREAK)) | (after == ord(BREAK))
        words = np.append(0, begins_word.cumsum())
        is_touched = np.bincount(words, weights=is_left_out) > 0
        is_short = np.bincount(words) <= LONGEST_WORD
        return self._without(is_left_out | (is_touched & is_short)[words])

    def scored_excerpts(self) -> tuple[np.ndarray, Documents]:
        """The tokens of the excerpts that have something left to score."""
        kept = self.is_excerpt_scored
        counts = self.excerpts.ends - self.excerpts.starts
        documents = Documents(counts[kept].cumsum(), self.excerpts.is_record[kept])
        return self.tokens[np.repeat(kept, counts)], documents


def _places(
    sizes: np.ndarray, counts: np.ndarray, starts: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each token's first and last byte. A special token has none, and gets those of its neighbours."""
    first_bytes = np.empty(len(sizes), np.int32)
    last_bytes = np.empty(len(sizes), np.int32)
    done = 0
    for count, start, length in zip(counts.tolist(), starts.tolist(), lengths.tolist(), strict=True):
        own = slice(done, done + count)
        ends = np.zeros(count + 1, np.int64)
        sizes[own].cumsum(out=ends[1:])
        if ends[-1] != length:  # a separator was added, or the tokenizer alters the text
            ends = ends * length // max(ends[-1], 1)
        first_bytes[own] = start + np.minimum(ends[:-1], length - 1)
        last_bytes[own] = start + np.maximum(ends[1:] - 1, 0)
        done += count
    return first_bytes, last_bytes


def _within(starts: np.ndarray, ends: np.ndarray, size: int) -> np.ndarray:
    """For each of `size` positions, whether it lies in one of the spans."""
    if not len(starts):
        return np.zeros(size, bool)
    changes = np.bincount(starts, minlength=size + 1) - np.bincount(ends, minlength=size + 1)
    return changes.cumsum()[:size] > 0


def in_chunks(excerpts: Iterable[Excerpt], tokenizer: Tokenizer) -> Iterator[ValidationText]:
    chunk = []
    size = 0
    for excerpt in excerpts:
        chunk.append(excerpt)
        size += len(excerpt.text)
        if size >= BYTES_AT_ONCE:
            yield ValidationText.of(chunk, tokenizer)
            chunk = []
            size = 0
    if chunk:
        yield ValidationText.of(chunk, tokenizer)


class TextDigest:
    """A hash of the bytes that are scored, and of where they are broken off. No tokenizer has a say in it."""

    def __init__(self, texts: Iterable[ValidationText] = ()) -> None:
        self._hash = hashlib.sha256()
        self._has_begun = False
        for text in texts:
            self.add(text)

    def add(self, text: ValidationText, skipped: int = 0) -> None:
        data = text.text[skipped:].tobytes()
        if not self._has_begun:
            data = data.lstrip(BREAK)
            self._has_begun = bool(data)
        self._hash.update(data)

    def __str__(self) -> str:
        return self._hash.hexdigest()


def share_trained_on(texts: Iterable[ValidationText], trained: Sequence[TrainedText]) -> float:
    """The share of the scored bytes that training has too."""
    scored = 0
    shared = 0
    for text in texts:
        scored += text.scored_bytes
        shared += text.scored_bytes - text.without_shared(trained).scored_bytes
    return shared / max(scored, 1)
