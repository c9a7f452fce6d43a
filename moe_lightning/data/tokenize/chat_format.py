"""Turns a chat into tokens through its tokenizer's template, and finds the answers among them."""

import re
import secrets
from bisect import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken

from moe_lightning.data.readers.chats import Chat, Message, Span, is_answer, plain_heading
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import UserError

# What no text holds. No token depends on it.
NONCE = f"\x00{secrets.token_hex(6)}"
PLACEHOLDER = f"{NONCE}?"
HIDDEN, MARKER = re.compile(rf"{NONCE}t(\d+);"), re.compile(rf"{NONCE}m(\d+);")
CLOSING = re.compile(rf"\s*{MARKER.pattern}|\s*")


class Rendered(NamedTuple):
    ids: np.ndarray
    in_answer: np.ndarray  # for each id
    ends_in_answer: bool  # and no marker closes that, so that end-of-text must


def overlapping(offsets: Sequence[Span], spans: Sequence[Sequence[int]]) -> np.ndarray:
    """Whether each token, given by its characters, has a part in one of the spans."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    found = np.zeros(len(starts), bool)
    for start, end in spans:
        # A tokenizer may trim the offsets of a token of spaces to nothing, at the token's end.
        found |= (ends > start) & (np.minimum(starts, ends - 1) < end)
    return found


def _shared_start(part: str, whole: str) -> int:
    """How many characters they begin with alike."""
    return bisect(range(1, len(part) + 1), False, key=lambda length: not whole.startswith(part[:length]))


class ChatFormat:
    """A special token's spelling is that token where the template writes it, and text in a message.

    So the spellings in messages are hidden from the template, and those that then appear are given names
    that only this class's own tokenizer knows.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert tokenizer.chat_template is not None
        self.tokenizer, self.template = tokenizer, tokenizer.chat_template
        self.backend = backend = tokenizer.to_backend()
        backend.post_processor = None
        added = backend.get_added_tokens_decoder()
        vocabulary = backend.get_vocab()
        special = [
            *tokenizer.special_spellings,
            *(token.content for token in added.values() if token.special),
        ]
        self.ids = {spelling: vocabulary[spelling] for spelling in special}
        self.spelling_of = {i: spelling for spelling, i in self.ids.items()}
        self.spellings = re.compile(
            "|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))) or "(?!)"
        )
        self.own_ids = np.arange(tokenizer.vocab_size + len(self.ids))
        for spelling, i in self.ids.items():
            token, name = added.get(i, AddedToken(spelling)), f"{NONCE}m{i};"
            if i in added and not token.special:  # or it would be found in messages
                backend.add_special_tokens([spelling])
            backend.add_tokens([AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)])
            self.own_ids[backend.token_to_id(name)] = i

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatFormat, (self.tokenizer,)  # another process has another NONCE

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.spellings.sub(lambda found: f"{NONCE}t{self.ids[found[0]]};", value)
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(inner) for key, inner in value.items()}
        return [self._hidden(inner) for inner in value] if isinstance(value, list) else value

    def _text(self, messages: list[Message], tools: Any = None, asks: bool = False) -> str:
        from moe_lightning.data.tokenize.chat_template import render  # jinja is slow to import

        variables = {"messages": messages, "tools": tools, "add_generation_prompt": asks}
        text = render(self.template, {**self.tokenizer.special_tokens, **variables})
        text = self.spellings.sub(lambda found: f"{NONCE}m{self.ids[found[0]]};", text)
        return HIDDEN.sub(lambda found: self.spelling_of[int(found[1])], text)

    def _answer(self, text: str, messages: list[Message], tools: Any, turn: int) -> Span:
        """What changes in `text` when the turn says something else, and the marker that closes it."""
        stand_in = {"role": "assistant", "content": PLACEHOLDER}
        other = self._text([*messages[:turn], stand_in, *messages[turn + 1 :]], tools)
        before, found, after = other.partition(PLACEHOLDER)
        if not found:
            raise UserError("the tokenizer's chat template leaves out an answer. Change the template")
        start = _shared_start(before, text)
        end = len(text) - _shared_start(after[::-1], text[start:][::-1])
        return start, CLOSING.match(text, end).end()  # type: ignore[union-attr]

    def encode(self, chat: Chat, prefix: str = "", asks: bool = False) -> Rendered:
        """With `asks`, it ends with the start of the assistant's next turn."""
        messages, tools = self._hidden(chat.messages), self._hidden(chat.tools)
        text = self._text(messages, tools, asks)
        turns = [n for n, each in enumerate(messages) if is_answer(each)] if chat.answers else []
        spans = [self._answer(text, messages, tools, turn) for turn in turns]
        encoding = self.backend.encode(prefix + text, add_special_tokens=False)
        in_answer = overlapping(encoding.offsets, [(a + len(prefix), b + len(prefix)) for a, b in spans])
        is_open = any(end == len(text) and not MARKER.search(text, start) for start, end in spans)
        return Rendered(self.own_ids[encoding.ids], in_answer, is_open)

    def closing_id(self) -> int | None:
        """The marker that the template writes after an answer, if it writes one."""
        text = self._text([{"role": "user", "content": "?"}, {"role": "assistant", "content": PLACEHOLDER}])
        found = CLOSING.match(text.partition(PLACEHOLDER)[2])
        return int(found[1]) if found and found[1] else None


def chat_prompt(tokenizer: Tokenizer, question: str) -> list[int]:
    """The ids of a user's turn, and of the start of the assistant's."""
    chat = Chat.of([{"role": "user", "content": question}], answers_only=False)
    if tokenizer.chat_template is None:
        return tokenizer.encode(chat + plain_heading("assistant"))
    tokenizer.encode(question)  # refuses a character that it does not know
    return ChatFormat(tokenizer).encode(chat, asks=True).ids.tolist()


def answer_ends(tokenizer: Tokenizer) -> list[int]:
    """The ids that end an answer, the usual one first."""
    closing = ChatFormat(tokenizer).closing_id() if tokenizer.chat_template else None
    return [i for i in dict.fromkeys([closing, tokenizer.eot_id]) if i is not None]
