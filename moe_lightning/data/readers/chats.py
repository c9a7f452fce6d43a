"""A chat as it reaches a tokenizer, and its plain form."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]  # as transformers' `apply_chat_template` takes it, and its content is a string
Span = tuple[int, int]  # the start and the end of some characters in a text


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    learned: tuple[bool, ...]  # for each message, whether it is an answer that is to be learned
    tools: list[dict[str, Any]] | None
    text: str  # the plain form, which is counted and hashed, and is tokenised where there is no template
    answers: list[Span] | None  # the parts of `text` that are scored, or None if all of it is
    location: str  # its file and line, for an error

    @classmethod
    def of(
        cls,
        messages: list[Message],
        answers_only: bool,
        tools: list[dict[str, Any]] | None = None,
        location: str = "",
        learned: Sequence[bool] | None = None,
    ) -> "Chat":
        """Without `learned`, every turn of the assistant is learned."""
        if learned is None:
            learned = [message["role"] == "assistant" for message in messages]
        parts = []
        start = 0
        if tools:
            parts.append(plain_heading("tools") + _as_json(tools) + "\n")
            start = len(parts[0])
        answers = []
        for message, is_learned in zip(messages, learned, strict=True):
            heading = plain_heading(message["role"])
            turn = heading + _plain_content(message) + "\n"
            parts.append(turn)
            if is_learned:
                answers.append((start + len(heading), start + len(turn)))
            start += len(turn)
        text = "".join(parts)
        return cls(messages, tuple(learned), tools, text, answers if answers_only else None, location)

    @property
    def has_unlearned_answer(self) -> bool:
        roles = [message["role"] for message in self.messages]
        return sum(self.learned) < roles.count("assistant")


def plain_heading(role: str) -> str:
    return f"{role.capitalize()}:\n"


def _plain_content(message: Message) -> str:
    lines = []
    if message.get("reasoning_content"):
        lines.append(f"<think>{message['reasoning_content']}</think>")
    if message["content"]:
        lines.append(message["content"])
    if message.get("tool_calls"):
        lines.append(_as_json(message["tool_calls"]))
    return "\n".join(lines)


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
