"""Turns a chat into tokens through its tokenizer's template, and finds the answers among them."""

import re
import secrets
from bisect import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken

from moe_lightning.data.readers.chats import Chat, Message, Span, plain_heading
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import UserError

# A random string that no user's text contains. The temporary names below begin with it. All of them are
# replaced before any id is returned, so the ids are the same in every process.
NONCE = f"\x00{secrets.token_hex(6)}"
PLACEHOLDER = f"{NONCE}?"  # takes the place of an answer
ESCAPED = re.compile(rf"{NONCE}t(\d+);")  # a special token's spelling within a message
MARKER = re.compile(rf"{NONCE}m(\d+);")  # a special token that the template wrote
ANSWER_CLOSING = re.compile(rf"\s*{MARKER.pattern}|\s*")
MATCHES_NOTHING = "(?!)"


class TokenizedAnswers(NamedTuple):
    ids: np.ndarray
    in_answer: np.ndarray  # a flag for each id
    ends_in_open_answer: bool  # then the end-of-text token that follows closes the answer, and is scored


def overlapping(offsets: Sequence[Span], spans: Sequence[Span]) -> np.ndarray:
    """Whether each token, given by its characters, has a part in one of the spans."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    # A tokenizer may trim the offsets of a token of spaces to nothing, at the token's end.
    starts = np.minimum(starts, ends - 1)
    found = np.zeros(len(starts), bool)
    for start, end in spans:
        found |= (ends > start) & (starts < end)
    return found


def shifted(spans: Sequence[Span], characters: int) -> list[Span]:
    return [(start + characters, end + characters) for start, end in spans]


def _common_prefix_length(first: str, second: str) -> int:
    def differs_within(length: int) -> bool:
        return not second.startswith(first[:length])

    return bisect(range(1, len(first) + 1), False, key=differs_within)


def _marker(token_id: int) -> str:
    return f"{NONCE}m{token_id};"


class ChatFormat:
    """Applies a chat template. A special token's spelling is that token only where the template writes it.

    Within a message, the same spelling stays text. To tell the two apart, the spellings in messages are
    escaped before the template runs. Those that appear in its output are then replaced with markers, which
    only this class's copy of the tokenizer knows, and the escaped ones are restored.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert tokenizer.chat_template is not None
        self.tokenizer = tokenizer
        self.template = tokenizer.chat_template
        self.backend = tokenizer.to_backend()
        self.backend.post_processor = None

        added = self.backend.get_added_tokens_decoder()
        vocabulary = self.backend.get_vocab()
        special = tokenizer.special_spellings + [token.content for token in added.values() if token.special]
        self.id_of = {spelling: vocabulary[spelling] for spelling in special}
        self.spelling_of = {token_id: spelling for spelling, token_id in self.id_of.items()}
        longest_first = sorted(self.id_of, key=len, reverse=True)
        self.any_spelling = re.compile("|".join(map(re.escape, longest_first)) or MATCHES_NOTHING)

        # For each id of the backend, that of the tokenizer. They differ only for the markers.
        self.real_ids = np.arange(tokenizer.vocab_size + len(self.id_of))
        for spelling, token_id in self.id_of.items():
            token = added.get(token_id, AddedToken(spelling))
            if token_id in added and not token.special:  # the backend would otherwise find it in messages
                self.backend.add_special_tokens([spelling])
            marker = AddedToken(_marker(token_id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            self.backend.add_tokens([marker])
            self.real_ids[self.backend.token_to_id(marker.content)] = token_id

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatFormat, (self.tokenizer,)  # another process has another NONCE

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.any_spelling.sub(lambda found: f"{NONCE}t{self.id_of[found[0]]};", value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._escape(inner) for inner in value]
        return value

    def _render(self, messages: list[Message], tools: Any = None, add_generation_prompt: bool = False) -> str:
        from moe_lightning.data.tokenize.chat_template import render  # jinja is slow to import

        variables = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        text = render(self.template, {**self.tokenizer.special_tokens, **variables})
        text = self.any_spelling.sub(lambda found: _marker(self.id_of[found[0]]), text)
        return ESCAPED.sub(lambda found: self.spelling_of[int(found[1])], text)

    def _answer_span(self, text: str, messages: list[Message], tools: Any, turn: int) -> Span:
        """The part of `text` that changes when the turn says something else, with the marker after it."""
        changed = messages.copy()
        changed[turn] = {"role": "assistant", "content": PLACEHOLDER}
        before, found, after = self._render(changed, tools).partition(PLACEHOLDER)
        if not found:
            raise UserError("the tokenizer's chat template leaves out an answer. Change the template")
        start = _common_prefix_length(before, text)
        common_suffix_length = _common_prefix_length(after[::-1], text[start:][::-1])
        closing = ANSWER_CLOSING.match(text, len(text) - common_suffix_length)
        assert closing is not None
        return start, closing.end()

    def encode(self, chat: Chat, prefix: str = "", add_generation_prompt: bool = False) -> TokenizedAnswers:
        """With `add_generation_prompt`, the ids end with the start of the assistant's next turn."""
        messages = self._escape(chat.messages)
        tools = self._escape(chat.tools)
        text = self._render(messages, tools, add_generation_prompt)
        spans = []
        if chat.answers:
            turns = [turn for turn, is_learned in enumerate(chat.learned) if is_learned]
            spans = [self._answer_span(text, messages, tools, turn) for turn in turns]
        encoding = self.backend.encode(prefix + text, add_special_tokens=False)
        in_answer = overlapping(encoding.offsets, shifted(spans, len(prefix)))
        is_open = any(end == len(text) and not MARKER.search(text, start) for start, end in spans)
        return TokenizedAnswers(self.real_ids[encoding.ids], in_answer, is_open)

    def closing_id(self) -> int | None:
        """The special token that the template writes after an answer, if it writes one."""
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": PLACEHOLDER}]
        _, _, after = self._render(messages).partition(PLACEHOLDER)
        marker = MARKER.match(after.lstrip())
        return None if marker is None else int(marker[1])


def chat_prompt(tokenizer: Tokenizer, question: str) -> list[int]:
    """The ids of a user's turn, and of the start of the assistant's."""
    chat = Chat.of([{"role": "user", "content": question}], answers_only=False)
    if tokenizer.chat_template is None:
        return tokenizer.encode(chat.text + plain_heading("assistant"))
    tokenizer.encode(question)  # this refuses a character that the tokenizer does not know
    return ChatFormat(tokenizer).encode(chat, add_generation_prompt=True).ids.tolist()


def answer_ends(tokenizer: Tokenizer) -> list[int]:
    """The ids that end an answer, the usual one first."""
    closing = ChatFormat(tokenizer).closing_id() if tokenizer.chat_template else None
    distinct = dict.fromkeys([closing, tokenizer.eot_id])
    return [token_id for token_id in distinct if token_id is not None]
