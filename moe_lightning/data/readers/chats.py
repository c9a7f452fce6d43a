"""Chats in the OpenAI and ShareGPT forms, and other documents of which only a part is an answer."""

import json
from collections.abc import Sequence
from typing import Any

from moe_lightning.errors import UserError

CHAT_FIELDS = ("messages", "conversations")
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation"), "tool"),
}

Message = dict[str, Any]
Span = tuple[int, int]


class Answered(str):
    """A document's text, of which only `answers` is scored; all of it, if that is None."""

    answers: list[Span] | None

    @classmethod
    def after(cls, prompt: str, answer: str) -> "Answered":
        text = cls(prompt + answer)
        text.answers = [(len(prompt), len(text))]
        return text


class Chat(Answered):
    """As text it is the plain form, which is counted and hashed, and is used where there is no template."""

    messages: list[Message]
    tools: Any
    place: str  # for an error

    @classmethod
    def of(cls, messages: list[Message], answers_only: bool, tools: Any = None, place: str = "") -> "Chat":
        turns, answers, end = [], [], 0
        for message in messages:
            heading, calls = plain_heading(message["role"]), message.get("tool_calls")
            said = [message["content"], calls and json.dumps(calls, ensure_ascii=False, default=str)]
            turns.append(heading + "\n".join(filter(None, said)) + "\n")
            if is_answer(message):
                answers.append((end + len(heading), end + len(turns[-1])))
            end += len(turns[-1])
        chat = cls("".join(turns))
        chat.messages, chat.tools, chat.place = messages, tools, place
        chat.answers = answers if answers_only else None
        return chat


def plain_heading(role: str) -> str:
    return f"{role.capitalize()}:\n"


def is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def is_chat(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (
        {"role", "content"} <= first.keys() or {"from", "value"} <= first.keys()
    )


def chat_fields(sample: Sequence[dict[str, Any]]) -> list[str]:
    found = list({name: None for record in sample for name, value in record.items() if is_chat(value)})
    return [name for name in found if name in CHAT_FIELDS] or found


def read_chat(turns: list[Any], record: object, answers_only: bool, place: str) -> Chat:
    """The chat of `turns`, with the `system` and `tools` that its record has beside them."""
    beside = record if isinstance(record, dict) else {}
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    if (system := beside.get("system")) and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = beside.get("tools") or None
    try:
        return Chat.of(messages, answers_only, json.loads(tools) if isinstance(tools, str) else tools, place)
    except (ValueError, RecursionError):
        raise UserError("its tools are not valid JSON, or are nested too deeply. Fix the record") from None


def _message(turn: object, number: int) -> Message:
    if not isinstance(turn, dict) or not turn.keys() & {"content", "value", "tool_calls"}:
        raise UserError(f"turn {number} has neither role and content, nor from and value. Fix the record")
    # A table gives every turn all keys, with null for those that it lacks.
    message = {key: value for key, value in turn.items() if value is not None}
    role, content = message.pop("from", message.get("role")), message.pop("value", message.get("content", ""))
    if str(role).lower() not in ROLES:
        raise UserError(f"turn {number} has the role {role!r:.40}. Use one of: {', '.join(ROLES)}")
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"turn {number} holds something other than text. Fix or remove the record")
    return {**message, "role": ROLES[str(role).lower()], "content": content}
