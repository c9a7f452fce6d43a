"""A piece is what every reader gives: a document, or a part of a long one."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from moe_lightning.data.readers.chats import Chat, Span
from moe_lightning.data.readers.ready_tokens import TokenIds

PIECE_CHARACTERS = 1 << 15
# Subword tokenizers start a new word here anyway, so cutting here changes no token.
LAST_WORD_BREAK = re.compile(r".*\S(?= \S)|.*\S\n(?=\S)", re.S)
NEAR_THE_END = 256  # characters
NO_ANSWERS = (
    "data.loss_on=answers needs a chat, or a record with data.prompt, and this is plain text. "
    "Set data.prompt, or set loss_on to all, which a mix allows for each source"
)


@dataclass(frozen=True)
class Prompted:
    """Says that a text begins with a prompt, and that only what follows it is scored."""

    answers: list[Span]


@dataclass(slots=True)  # not frozen, since that would slow the reading of short records
class Piece:
    text: str  # it is empty only for an empty document
    starts_document: bool
    ends_document: bool
    structure: Chat | Prompted | TokenIds | None = None  # None for plain text


@dataclass
class Findings:
    """What the readers have met so far."""

    formats: set[str] = field(default_factory=set)
    fields: list[str] = field(default_factory=list)  # those that text was taken from

    def add_field(self, name: str) -> None:
        if name not in self.fields:
            self.fields.append(name)


def cut(chunks: Iterable[str]) -> Iterator[Piece]:
    """Cuts one document into pieces. The cuts depend on its text alone, and not on how it arrives."""
    text = ""
    start = 0
    is_first = True
    for chunk in chunks:
        text = text[start:] + chunk
        start = 0
        while len(text) - start > PIECE_CHARACTERS:
            end = _last_word_break(text, start, start + PIECE_CHARACTERS)
            yield Piece(text[start:end], is_first, False)
            start = end
            is_first = False
    yield Piece(text[start:], is_first, True)


def _last_word_break(text: str, start: int, limit: int) -> int:
    found = LAST_WORD_BREAK.match(text, limit - NEAR_THE_END, limit)
    if found is None:
        found = LAST_WORD_BREAK.match(text, start, limit)
    return limit if found is None else found.end()
