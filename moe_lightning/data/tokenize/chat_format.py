"""Turns a chat into tokens through transformers' `apply_chat_template`, and finds the answers among them."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer as Backend

from moe_lightning.data.readers.chats import Chat, Message, Span, plain_heading
from moe_lightning.data.tokenize.tokenizers import PublishedTokenizer, Tokenizer
from moe_lightning.data.tokenize.turns import CURE, Turns, random_digits
from moe_lightning.errors import UserError, require

# Some templates write today's date, and a chat's tokens must not change overnight.
FIXED_DATE = date(2025, 1, 1)
ASKS_FOR_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
ESCAPE = random_digits()  # it is gone before any id is made, so the ids are the same in every process


class TokenizedAnswers(NamedTuple):
    ids: np.ndarray
    in_answer: np.ndarray  # a flag for each id
    ends_in_open_answer: bool  # then the end-of-text token that follows closes the answer, and is scored
    left_out: int = 0  # the characters of the messages that the template dropped


def overlapping(offsets: Sequence[Span], spans: Sequence[Span]) -> np.ndarray:
    """Whether each token, given by its characters, has a part in one of the spans, which are in order."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    # A tokenizer may trim the offsets of a token of spaces to nothing, at the token's end.
    starts = np.minimum(starts, ends - 1)
    span_starts = np.array([start for start, _ in spans] + [np.inf])
    next_span = np.searchsorted([end for _, end in spans], starts, side="right")
    return span_starts[next_span] < ends


def shifted(spans: Sequence[Span], characters: int) -> list[Span]:
    return [(start + characters, end + characters) for start, end in spans]


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # the latter matches nothing


@lru_cache(8)
def _with_fixed_date(template: str) -> str:
    fixed = ASKS_FOR_DATE.sub(lambda call: json.dumps(FIXED_DATE.strftime(call[2])), template)
    require(
        "strftime_now(" not in fixed, "it computes the format of today's date, so its tokens would change"
    )
    return fixed


class ChatFormat:
    """A special token's spelling is that token only where the template writes it, and text in a message.

    transformers can tell the two apart too, but then gives no offsets, which finding the answers needs. So
    ESCAPE is put into each spelling in a message, and the tokenizer's normaliser takes it out again, after
    the special tokens have been found.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert isinstance(tokenizer, PublishedTokenizer)
        self.tokenizer = tokenizer
        self._theirs = tokenizer.in_transformers
        added = self._theirs.added_tokens_decoder.items()
        self._marker_ids = {token.content: token_id for token_id, token in added if token.special}
        self._marker = _any_of(self._marker_ids)
        self._start_of_marker = re.compile(f"(?={self._marker.pattern}).")

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatFormat, (self.tokenizer,)

    def encode(self, chat: Chat, prefix: str = "") -> TokenizedAnswers:
        turns = self._turns(chat.messages, chat.tools, self._closer)
        scored = []
        if chat.answers:
            scored = [turns.answer(turn) for turn, is_learned in enumerate(chat.learned) if is_learned]

        prefix = self._escape(prefix)
        text = prefix + turns.text
        ids, offsets = self._tokenize(text)
        scored = shifted(scored, len(prefix))
        in_answer = overlapping(offsets, scored)
        is_open = bool(scored) and scored[-1][1] == len(text) and not text.endswith(tuple(self._marker_ids))
        return TokenizedAnswers(np.array(ids), in_answer, is_open, turns.left_out())

    def prompt(self, messages: list[Message]) -> list[int]:
        """The ids of the messages, and of the start of the assistant's next turn."""
        self._turns(messages, None, self._marker)  # this refuses a template that loses a message
        ids, _ = self._tokenize(self._render(self._escape(messages), add_generation_prompt=True))
        return ids

    @cached_property
    def closing_id(self) -> int | None:
        """The special token that the template writes after an answer, if it writes one."""
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
        try:
            turns = self._turns(messages, None, closer=_any_of([]))
            start, end = turns.answer(1)
        except UserError:  # the template may need more than this, such as a system turn
            return None
        markers = self._marker.findall(turns.text, start, end)
        is_closed = markers and turns.text.endswith(markers[-1], start, end)
        return self._marker_ids[markers[-1]] if is_closed else None

    @cached_property
    def _closer(self) -> re.Pattern[str]:
        ids = [self.closing_id, *self.tokenizer.stop_ids]
        return _any_of(spelling for spelling, token_id in self._marker_ids.items() if token_id in ids)

    def _turns(self, messages: list[Message], tools: Any, closer: re.Pattern[str]) -> Turns:
        messages = self._escape(messages)
        template = self._template(tools)
        render = partial(self._render, tools=self._escape(tools), template=template)
        turns = Turns(messages, render, "add_generation_prompt" in template, self._marker, closer)
        without_tools = None
        if tools:
            with suppress(UserError):  # a template that fails without them uses them
                without_tools = self._render(messages, template=template)
        require(
            without_tools != turns.text, f"the tokenizer's chat template does not write the tools. {CURE}"
        )
        return turns

    def _template(self, tools: Any) -> str:
        try:
            return _with_fixed_date(self._theirs.get_chat_template(tools=tools))
        except ValueError as error:
            reason = str(error).partition("! ")[0]
            raise UserError(f"cannot use the tokenizer's chat template: {reason}. Use another") from error

    def _render(
        self,
        messages: list[Message],
        add_generation_prompt: bool = False,
        tools: Any = None,
        template: str | None = None,
    ) -> str:
        template = template or self._template(tools)
        try:
            text = self._theirs.apply_chat_template(
                messages,
                tools=tools,
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # a template's expressions can raise anything
            reason = " ".join(str(error).split())
            raise UserError(
                f"the tokenizer's chat template fails on this chat ({reason}). "
                "Change the chat, or the template"
            ) from error
        return str(text)

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._start_of_marker.sub(rf"\g<0>{ESCAPE}", value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._escape(inner) for inner in value]
        return value

    def _tokenize(self, text: str) -> tuple[list[int], list[Span]]:
        try:
            if ESCAPE in text:
                encoding = self._unescaping.encode(text, add_special_tokens=False)
            else:
                options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
                (encoding,) = self._theirs(text, **options).encodings
        except Exception:
            self.tokenizer.encode(
                self._marker.sub("", text.replace(ESCAPE, ""))
            )  # names an unknown character
            raise
        return encoding.ids, encoding.offsets

    @cached_property
    def _unescaping(self) -> Backend:
        definition = json.loads(self._theirs.backend_tokenizer.to_str())
        steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}]
        if definition["normalizer"] is not None:
            steps.append(definition["normalizer"])
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in definition["added_tokens"]:
            if token["special"]:
                token["normalized"] = False  # or it would be looked for after ESCAPE is gone
        return Backend.from_str(json.dumps(definition))


def chat_prompt(tokenizer: Tokenizer, question: str) -> list[int]:
    """The ids of a user's turn, and of the start of the assistant's."""
    chat = Chat.of([{"role": "user", "content": question}], answers_only=False)
    if tokenizer.chat_template is None:
        return tokenizer.encode(chat.text + plain_heading("assistant"))
    tokenizer.encode(question)  # this refuses a character that the tokenizer does not know
    return ChatFormat(tokenizer).prompt(chat.messages)


def answer_stop_ids(tokenizer: Tokenizer) -> list[int]:
    """The tokens that end an answer: the template's closing marker, and the model's stop tokens."""
    closing = ChatFormat(tokenizer).closing_id if tokenizer.chat_template else None
    if closing is None or closing in tokenizer.stop_ids:
        return tokenizer.stop_ids
    return [closing, *tokenizer.stop_ids]
