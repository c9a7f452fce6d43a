"""Turns pieces of documents into one run of tokens, and counts what went in."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from operator import itemgetter

import numpy as np

from moe_lightning.data.cache import fingerprint
from moe_lightning.data.readers.chats import Answered, Chat
from moe_lightning.data.readers.documents import Piece
from moe_lightning.data.readers.ready_tokens import TokenIds, needs_vocabulary
from moe_lightning.data.tokenize.chat_format import ChatFormat, Rendered, overlapping
from moe_lightning.data.tokenize.marks import INSIDE_DOCUMENT, UNSCORED, marked
from moe_lightning.data.tokenize.tokenizers import SubwordTokenizer, Tokenizer, code_points
from moe_lightning.errors import UserError

BATCH_CHARACTERS = 1 << 19


@dataclass(frozen=True)
class Counts:
    documents: int
    empty_documents: int
    characters: int
    text_bytes: int
    data_sha256: str


def in_utf8(pieces: Iterable[Piece]) -> list[tuple[bytes, bool]]:
    """The text of each piece that has any, and whether it ends a document."""
    return [(text.encode(), ends) for text, _, ends in pieces if text]


class DocumentCounter:
    """Counts documents, and hashes each as its UTF-8 and then 0xFF, a byte that UTF-8 never holds."""

    def __init__(self, separator: str | None) -> None:
        self.documents = self.empty_documents = self.characters = self.text_bytes = 0
        self.joined_bytes = 0  # with the separators
        self._separator_bytes = len((separator or "").encode())
        self._hash = hashlib.sha256()
        self._hasher = ThreadPoolExecutor(1)  # hashing needs no GIL, so it runs beside the parsing
        self._hashing: Future[None] | None = None

    def add(self, pieces: Sequence[Piece], encoded: Sequence[tuple[bytes, bool]]) -> None:
        """`encoded` is `in_utf8(pieces)`."""
        filled = [piece for piece in pieces if piece[0]]
        data = b"".join([text + b"\xff" if ends else text for text, ends in encoded])
        if self._hashing:
            self._hashing.result()
        self._hashing = self._hasher.submit(self._hash.update, data)
        texts, starts, ends = zip(*filled, strict=True) if filled else ((), (), ())
        self.documents += sum(ends)
        self.empty_documents += len(pieces) - len(filled)
        self.characters += sum(len(text) for text in texts if type(text) is not TokenIds)
        self.text_bytes += len(data) - sum(ends)
        self.joined_bytes += len(data) - sum(ends) + sum(starts) * self._separator_bytes

    def finish(self) -> Counts:
        self._hasher.shutdown()
        return Counts(
            self.documents, self.empty_documents, self.characters, self.text_bytes, self._hash.hexdigest()
        )


def in_batches(pieces: Iterable[Piece], characters: int = BATCH_CHARACTERS) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0]) + 16  # so that a run of empty documents fills a batch too
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def joined(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Unmark the start of the first document, since nothing separates it from an earlier one."""
    pieces = iter(pieces)
    first = []
    for text, _, ends in pieces:
        first.append((text, False, ends))
        if text:
            break
    return chain(first, pieces)


class GrowingAlphabet:
    """Numbers characters from 1 as they first appear, so that finding the alphabet needs no extra pass."""

    eot_id = 0

    def __init__(self) -> None:
        self.characters = ""
        self._ids = np.zeros(sys.maxunicode + 1, np.uint8)

    def encode_batch(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        codes = code_points("".join(texts))
        if codes.itemsize == self._ids.itemsize == 1:  # twice as fast as `take`
            ids = np.frombuffer(bytearray(codes.data).translate(self._ids[:256].tobytes()), np.uint8)
        else:
            ids = self._ids.take(codes)
        if not ids.all():
            new = list(dict.fromkeys(codes[ids == 0].tolist()))
            known = len(self.characters)
            self.characters += "".join(map(chr, new))
            self._ids = self._ids.astype(
                np.min_scalar_type(len(self.characters)).newbyteorder("<"), copy=False
            )
            self._ids[new] = np.arange(known, len(self.characters)) + 1
            ids = self._ids.take(codes)
        return ids, np.fromiter(map(len, texts), np.int64)

    @property
    def token_bytes(self) -> np.ndarray:
        return np.array([0, *(len(character.encode()) for character in self.characters)])


def no_end_of_text() -> UserError:
    return UserError(
        r"the tokenizer has no end-of-text token to put between documents. Set --data.separator, say to '\n'"
    )


def is_plain(pieces: Sequence[Piece]) -> bool:
    """Whether they are text alone, with no chat, answer or ready token among them."""
    return set(map(type, map(itemgetter(0), pieces))) <= {str}


def inserted(ids: np.ndarray, places: np.ndarray, token: int) -> np.ndarray:
    """`np.insert`, without the mask that it makes over all of `ids`."""
    view, cuts = ids.data, pairwise([0, *places.tolist(), len(ids)])
    between = bytearray(np.array(token, ids.dtype).tobytes())
    return np.frombuffer(between.join([view[start:end] for start, end in cuts]), ids.dtype)


@dataclass(frozen=True)
class Encoder:
    """Puts `separator` before each document that is marked as starting, or else end-of-text after each."""

    tokenizer: Tokenizer | GrowingAlphabet
    separator: str | None

    def texts(self, pieces: Sequence[Piece]) -> list[str]:
        separator = self.separator or ""
        return [separator + text if starts and text else text for text, starts, _ in pieces]

    def encode(self, pieces: Sequence[Piece]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of all pieces, and how many belong to each."""
        if is_plain(pieces):
            return self._encode_plain(pieces)
        runs = [self._encode_one(piece) for piece in pieces]
        return np.concatenate(runs), np.fromiter(map(len, runs), np.int64)

    def _encode_plain(self, pieces: Sequence[Piece]) -> tuple[np.ndarray, np.ndarray]:
        ids, lengths = self.tokenizer.encode_batch(self.texts(pieces))
        if self.separator is not None:
            return ids, lengths
        if self.tokenizer.eot_id is None:
            if any(starts and text for text, starts, _ in pieces):
                raise no_end_of_text()
            return ids, lengths
        ends = np.array([ends and bool(text) for text, _, ends in pieces], bool)
        return inserted(ids, lengths.cumsum()[ends], self.tokenizer.eot_id), lengths + ends

    @cached_property
    def chat_format(self) -> ChatFormat | None:
        tokenizer = self.tokenizer
        return ChatFormat(tokenizer) if isinstance(tokenizer, Tokenizer) and tokenizer.chat_template else None

    @cached_property
    def chat_key(self) -> str:
        """What decides a chat's tokens, beyond the vocabulary."""
        return fingerprint(self.chat_format and self.chat_format.tokenizer.to_dict())

    def _encode_one(self, piece: Piece) -> np.ndarray:
        text, starts, ends = piece
        if not (text and isinstance(text, Answered | TokenIds)):
            return self._encode_plain([piece])[0]
        separator = self.separator if starts and self.separator else ""
        eot = self.tokenizer.eot_id if self.separator is None else None
        if isinstance(text, TokenIds):
            ids, scored = self._ready_ids(text, separator)
            scores_end, ends = scored[-1], text.is_record and ids[-1] != eot
        else:
            ids, scored, scores_end = self._answered_ids(text, separator)
            if text.answers is None:
                scored, scores_end = np.ones_like(scored), True
            ids = marked(ids, ids == self.tokenizer.eot_id, INSIDE_DOCUMENT) if eot is not None else ids
        if ends and eot is not None:
            ids, scored = np.insert(ids, len(ids), eot), np.append(scored, scores_end)
        elif ends and starts and self.separator is None:
            raise no_end_of_text()
        return marked(ids, ~scored, UNSCORED)

    def _ready_ids(self, text: TokenIds, separator: str) -> tuple[np.ndarray, np.ndarray]:
        tokenizer = self.tokenizer
        if not isinstance(tokenizer, Tokenizer):
            raise needs_vocabulary(text)
        text.check_within(tokenizer.vocab_size)
        before = tokenizer.encode_batch([separator])[0] if separator else np.empty(0, tokenizer.dtype)
        ids = np.concatenate([before, text.ids.astype(tokenizer.dtype)])
        return ids, np.ones(len(ids), bool) if text.scored is None else np.pad(text.scored, (len(before), 0))

    def _answered_ids(self, text: Answered, separator: str) -> Rendered:
        tokenizer = self.tokenizer
        if isinstance(text, Chat) and self.chat_format and isinstance(tokenizer, Tokenizer):
            try:
                rendered = self.chat_format.encode(text, separator)
            except UserError as error:
                raise UserError(f"{text.place}: {error}") from None
            return rendered._replace(ids=rendered.ids.astype(tokenizer.dtype))
        whole, spans = (
            separator + text,
            np.array(text.answers or [], np.int64).reshape(-1, 2) + len(separator),
        )
        if isinstance(tokenizer, SubwordTokenizer):
            ids, offsets = tokenizer.encode_with_offsets(whole)
            in_answer = overlapping(offsets, spans.tolist())
        else:  # no token spans two characters
            cuts = pairwise([0, *spans.flatten().tolist(), len(whole)])
            ids, lengths = tokenizer.encode_batch([whole[start:end] for start, end in cuts])
            in_answer = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
        return Rendered(ids, in_answer, len(whole) in spans[:, 1])
