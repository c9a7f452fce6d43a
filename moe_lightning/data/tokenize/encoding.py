"""Turns pieces of documents into tokens, with a separator or an end-of-text token between documents."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from moe_lightning.data.readers.chats import Chat, Span
from moe_lightning.data.readers.pieces import Piece, Prompted
from moe_lightning.data.readers.ready_tokens import TokenIds, needs_vocabulary
from moe_lightning.data.tokenize.alphabet import GrowingAlphabet
from moe_lightning.data.tokenize.chat_format import ChatFormat, TokenizedAnswers, overlapping, shifted
from moe_lightning.data.tokenize.marks import INSIDE_DOCUMENT, UNSCORED, with_mark
from moe_lightning.data.tokenize.tokenizers import SubwordTokenizer, Tokenizer
from moe_lightning.errors import UserError

BATCH_CHARACTERS = 1 << 19
CHARACTERS_PER_PIECE = 16  # are counted on top of its text, so that many empty documents fill a batch too


def in_batches(pieces: Iterable[Piece], characters: int = BATCH_CHARACTERS) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + CHARACTERS_PER_PIECE
        if size >= characters:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def is_plain(pieces: Sequence[Piece]) -> bool:
    """Whether they are text alone, with no chat, prompt or token ids among them."""
    structured = [piece for piece in pieces if piece.structure is not None]
    return not structured


def no_end_of_text() -> UserError:
    return UserError(
        r"the tokenizer has no end-of-text token to put between documents. Set --data.separator, say to '\n'"
    )


def _insert(ids: np.ndarray, positions: np.ndarray, token_id: int) -> np.ndarray:
    """Like `np.insert`, but faster, since it makes no mask over all of `ids`."""
    view = ids.data
    parts = [view[start:end] for start, end in pairwise([0, *positions.tolist(), len(ids)])]
    inserted = bytearray(np.array(token_id, ids.dtype).tobytes())
    return np.frombuffer(inserted.join(parts), ids.dtype)


@dataclass(frozen=True)
class Encoder:
    """Puts `separator` before each document, or without one an end-of-text token after each."""

    tokenizer: Tokenizer | GrowingAlphabet
    separator: str | None

    def encode(self, pieces: Sequence[Piece]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of all pieces, and how many belong to each."""
        if is_plain(pieces):
            return self._encode_plain(pieces)
        tokens = [self._encode_piece(piece) for piece in pieces]
        return np.concatenate(tokens), np.fromiter(map(len, tokens), np.int64)

    def _encode_plain(self, pieces: Sequence[Piece]) -> tuple[np.ndarray, np.ndarray]:
        if self.separator is not None:
            return self.tokenizer.encode_batch([self._separator_before(each) + each.text for each in pieces])
        ids, lengths = self.tokenizer.encode_batch([piece.text for piece in pieces])
        if self.tokenizer.eot_id is None:
            if any(piece.starts_document and piece.text for piece in pieces):
                raise no_end_of_text()
            return ids, lengths
        gets_eot = np.array([piece.ends_document and piece.text != "" for piece in pieces], bool)
        ids = _insert(ids, lengths.cumsum()[gets_eot], self.tokenizer.eot_id)
        lengths[gets_eot] += 1
        return ids, lengths

    def _separator_before(self, piece: Piece) -> str:
        if self.separator and piece.starts_document and piece.text:
            return self.separator
        return ""

    @property
    def _eot_id(self) -> int | None:
        """The token that ends each document, if one does."""
        return self.tokenizer.eot_id if self.separator is None else None

    def _encode_piece(self, piece: Piece) -> np.ndarray:
        structure = piece.structure
        if structure is None or not piece.text:
            tokens, _ = self._encode_plain([piece])
            return tokens

        eot_id = self._eot_id
        if isinstance(structure, TokenIds):
            tokens, scored = self._ready_ids(structure, self._separator_before(piece))
            needs_end = structure.needs_end and tokens[-1] != eot_id
            is_end_scored = scored[-1]
        else:
            tokens, scored, is_end_scored = self._tokenize_answers(piece, structure)
            needs_end = piece.ends_document
            if structure.answers is None:
                scored = np.ones_like(scored)
                is_end_scored = True
            if eot_id is not None:
                tokens = with_mark(tokens, tokens == eot_id, INSIDE_DOCUMENT)

        if needs_end and eot_id is not None:
            tokens = np.insert(tokens, len(tokens), eot_id)
            scored = np.append(scored, is_end_scored)
        elif needs_end and piece.starts_document and self.separator is None:
            raise no_end_of_text()
        return with_mark(tokens, ~scored, UNSCORED)

    def _ready_ids(self, ready: TokenIds, separator: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, after those of the separator, and which of them are scored."""
        tokenizer = self.tokenizer
        if not isinstance(tokenizer, Tokenizer):
            raise needs_vocabulary(ready)
        ready.check_within(tokenizer.vocab_size)
        ids = ready.ids.astype(tokenizer.dtype)
        if separator:
            separator_ids, _ = tokenizer.encode_batch([separator])
            ids = np.concatenate([separator_ids, ids])
        if ready.scored is None:
            return ids, np.ones(len(ids), bool)
        return ids, np.pad(ready.scored, (len(ids) - len(ready.ids), 0))

    @cached_property
    def _chat_format(self) -> ChatFormat | None:
        if isinstance(self.tokenizer, Tokenizer) and self.tokenizer.chat_template:
            return ChatFormat(self.tokenizer)
        return None

    def _tokenize_answers(self, piece: Piece, structure: Chat | Prompted) -> TokenizedAnswers:
        separator = self._separator_before(piece)
        if isinstance(structure, Chat) and self._chat_format is not None:
            try:
                result = self._chat_format.encode(structure, separator)
            except UserError as error:
                raise UserError(f"{structure.location}: {error}") from None
            return result._replace(ids=result.ids.astype(self._chat_format.tokenizer.dtype))
        answers = shifted(structure.answers or [], len(separator))
        return self._tokenize_without_template(separator + piece.text, answers)

    def _tokenize_without_template(self, text: str, answers: list[Span]) -> TokenizedAnswers:
        if isinstance(self.tokenizer, SubwordTokenizer):
            ids, offsets = self.tokenizer.encode_with_offsets(text)
            in_answer = overlapping(offsets, answers)
        else:  # no token spans two characters, so the text can be cut at the ends of each answer
            cuts = [0, *chain.from_iterable(answers), len(text)]
            ids, lengths = self.tokenizer.encode_batch([text[start:end] for start, end in pairwise(cuts)])
            part_is_answer = np.arange(len(lengths)) % 2 == 1
            in_answer = np.repeat(part_is_answer, lengths)
        ends_in_answer = any(end == len(text) for _, end in answers)
        return TokenizedAnswers(ids, in_answer, ends_in_answer)
