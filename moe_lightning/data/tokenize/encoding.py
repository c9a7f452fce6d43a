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
from moe_lightning.data.tokenize.marks import INSIDE_DOCUMENT, MARKED_DTYPE, UNSCORED, with_mark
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


def _insert(ids: np.ndarray, positions: np.ndarray, tokens: int | np.ndarray) -> np.ndarray:
    """Like `np.insert`, but faster, since it makes no mask over all of `ids`."""
    view = ids.data
    parts = [view[start:end] for start, end in pairwise([0, *positions.tolist(), len(ids)])]
    inserted = bytearray(np.array(tokens, ids.dtype).tobytes())
    return np.frombuffer(inserted.join(parts), ids.dtype)


def _refuse_rendered_chats(pieces: Sequence[Piece], markers: tuple[str, ...]) -> None:
    for piece in pieces:
        text = piece.text.strip()
        has_marker_at_an_end = text.startswith(markers) or text.endswith(markers)
        is_text = not isinstance(piece.structure, Chat)
        if is_text and has_marker_at_an_end and sum(map(text.count, markers)) > 1:
            raise UserError(
                f"the text {text[:40]!r} looks like a chat that a template has already written out. "
                "Set --data.markers=tokens to read its markers as tokens, or =text to spell them out"
            )


@dataclass
class Encoder:
    """Puts `separator` before each document. Without one, each lies between the tokenizer's start tokens, if
    it has any, and an end-of-text token. `markers` is the setting `data.markers`."""

    tokenizer: Tokenizer | GrowingAlphabet
    separator: str | None
    markers: str | None = None
    left_out: int = 0  # the characters that the chat template has dropped so far

    def __post_init__(self) -> None:
        if self.separator is not None and isinstance(self.tokenizer, Tokenizer) and self.tokenizer.start_ids:
            start = self.tokenizer.decode(self.tokenizer.start_ids)
            raise UserError(
                f"this model was trained with {start} before each document, and data.separator would leave "
                "that out. Set data.separator to null"
            )

    def encode(self, pieces: Sequence[Piece]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of all pieces, and how many belong to each."""
        tokenizer = self.tokenizer
        if self.markers is None and isinstance(tokenizer, SubwordTokenizer) and tokenizer.chat_template:
            _refuse_rendered_chats(pieces, tokenizer.special_spellings)
        if is_plain(pieces):
            return self._encode_plain(pieces)
        tokens = [self._encode_piece(piece) for piece in pieces]
        return np.concatenate(tokens), np.fromiter(map(len, tokens), np.int64)

    @cached_property
    def _text_tokenizer(self) -> Tokenizer | GrowingAlphabet:
        if self.markers != "tokens":
            return self.tokenizer
        if not isinstance(self.tokenizer, SubwordTokenizer):
            raise UserError(
                "data.markers=tokens needs a tokenizer that has markers, and char and byte do not"
            )
        return self.tokenizer.reading_markers()

    @property
    def marks_plain_text(self) -> bool:
        return bool(self._start_ids) or self.markers == "tokens"

    @cached_property
    def _start_ids(self) -> list[int]:
        return list(self.tokenizer.start_ids) if isinstance(self.tokenizer, Tokenizer) else []

    def _lacks_start(self, ids: np.ndarray) -> bool:
        """A text whose markers are read as tokens may bring its own start tokens."""
        return ids[: len(self._start_ids)].tolist() != self._start_ids

    def _within_document(self, ids: np.ndarray) -> np.ndarray:
        return ids if self._eot_id is None else with_mark(ids, ids == self._eot_id, INSIDE_DOCUMENT)

    def _encode_plain(self, pieces: Sequence[Piece]) -> tuple[np.ndarray, np.ndarray]:
        tokenizer = self._text_tokenizer
        if self.separator is not None:
            return tokenizer.encode_batch([self._separator_before(each) + each.text for each in pieces])
        ids, lengths = tokenizer.encode_batch([piece.text for piece in pieces])
        if self._start_ids:
            ids = self._with_start_tokens(pieces, ids, lengths)
        elif self.markers == "tokens":
            ids = self._within_document(ids)
        if tokenizer.eot_id is None:
            if any(piece.starts_document and piece.text for piece in pieces):
                raise no_end_of_text()
            return ids, lengths
        gets_eot = np.array([piece.ends_document and piece.text != "" for piece in pieces], bool)
        ids = _insert(ids, lengths.cumsum()[gets_eot], tokenizer.eot_id)
        lengths[gets_eot] += 1
        return ids, lengths

    def _with_start_tokens(self, pieces: Sequence[Piece], ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """It adds to `lengths`. They are not scored: a model that reads texts singly never predicts them."""
        starts = lengths.cumsum() - lengths
        gets_start = np.zeros(len(pieces), bool)
        for index, piece in enumerate(pieces):
            if piece.starts_document and piece.text:
                gets_start[index] = self._lacks_start(ids[starts[index] :])
        lengths[gets_start] += len(self._start_ids)
        start_tokens = self._within_document(np.array(self._start_ids, MARKED_DTYPE)) | UNSCORED
        return _insert(self._within_document(ids).astype(MARKED_DTYPE), starts[gets_start], start_tokens)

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
            if structure.needs_end:  # whatever ids it holds, it is one document
                inside = len(tokens) if needs_end else len(tokens) - 1
                tokens = np.concatenate([self._within_document(tokens[:inside]), tokens[inside:]])
        else:
            tokens, scored, is_end_scored, left_out = self._tokenize_answers(piece, structure)
            self.left_out += left_out
            needs_end = piece.ends_document
            if structure.answers is None:
                scored = np.ones_like(scored)
                is_end_scored = True
            tokens = self._within_document(tokens)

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
        tokenizer = self._text_tokenizer
        if isinstance(tokenizer, SubwordTokenizer):
            ids, offsets = tokenizer.encode_with_offsets(text)
            in_answer = overlapping(offsets, answers)
            if self._lacks_start(ids):
                ids = np.insert(ids, 0, self._start_ids)
                in_answer = np.pad(in_answer, (len(self._start_ids), 0))
        else:  # no token spans two characters, so the text can be cut at the ends of each answer
            cuts = [0, *chain.from_iterable(answers), len(text)]
            ids, lengths = tokenizer.encode_batch([text[start:end] for start, end in pairwise(cuts)])
            part_is_answer = np.arange(len(lengths)) % 2 == 1
            in_answer = np.repeat(part_is_answer, lengths)
        ends_in_answer = any(end == len(text) for _, end in answers)
        return TokenizedAnswers(ids, in_answer, ends_in_answer)
