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
    is_by_setting: bool = True  # False if the record has its own prompt, which data.prompt does not name


@dataclass(slots=True)  # not frozen, since that would slow the reading of short records
class Piece:
    text: str  # it is empty only for an empty document
    starts_document: bool
    ends_document: bool
    structure: Chat | Prompted | TokenIds | None = None  # None for plain text

    def scored_key(self) -> bytes:
        """What is scored, for a hash. It is empty where that follows from the text and the settings."""
        structure = self.structure
        if isinstance(structure, TokenIds):
            if structure.scored is None or structure.scored.all():
                return b""
            return structure.scored.tobytes()
        if isinstance(structure, Chat) and structure.answers is not None and structure.has_unlearned_answer:
            return bytes(structure.learned)
        if isinstance(structure, Prompted) and not structure.is_by_setting:
            return str(structure.answers).encode()
        return b""


@dataclass
class Findings:
    """What the readers have met so far."""

    formats: set[str] = field(default_factory=set)
    features: set[str] = field(default_factory=set)  # what the files' content told of how to read them
    fields: list[str] = field(default_factory=list)  # those that text was taken from
    unread_fields: set[str] = field(default_factory=set)  # those beside a chat
    has_met_split_on: bool = False

    def add_field(self, name: str) -> None:
        if name not in self.fields:
            self.fields.append(name)

    def add_prompt(self, name: str) -> None:
        """Notes a field that is read before the text, though no setting names it."""
        self.features.add("prompts")
        if name not in self.fields:
            self.fields.insert(0, name)

    def add_chat(self, chat: Chat, unread_fields: Iterable[str]) -> None:
        self.unread_fields.update(unread_fields)
        if chat.tools:
            self.features.add("tools")
        if chat.answers is not None and chat.has_unlearned_answer:
            self.features.add("turns that are not learned")
        for message in chat.messages:
            if "tool_calls" in message:
                self.features.add("tools")
            if "reasoning_content" in message:
                self.features.add("reasoning")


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
