"""Reads chats in the OpenAI and ShareGPT forms."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from moe_lightning.errors import UserError

USUAL_CHAT_FIELDS = ("messages", "conversations")
BESIDE_A_CHAT = ("system", "tools")  # the fields of a record that are read with its chat
ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
}

Message = dict[str, Any]
Span = tuple[int, int]  # the start and the end of some characters in a text


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Any
    text: str  # the plain form, which is counted and hashed, and is tokenised where there is no template
    answers: list[Span] | None  # the parts of `text` that are scored, or None if all of it is
    location: str  # its file and line, for an error

    @classmethod
    def of(cls, messages: list[Message], answers_only: bool, tools: Any = None, location: str = "") -> "Chat":
        turns = []
        answers = []
        start = 0
        for message in messages:
            heading = plain_heading(message["role"])
            turn = heading + _plain_content(message) + "\n"
            turns.append(turn)
            if is_answer(message):
                answers.append((start + len(heading), start + len(turn)))
            start += len(turn)
        return cls(messages, tools, "".join(turns), answers if answers_only else None, location)


def plain_heading(role: str) -> str:
    return f"{role.capitalize()}:\n"


def _plain_content(message: Message) -> str:
    lines = []
    if message["content"]:
        lines.append(message["content"])
    if message.get("tool_calls"):
        lines.append(json.dumps(message["tool_calls"], ensure_ascii=False, default=str))
    return "\n".join(lines)


def is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def is_chat(value: object) -> bool:
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    keys = value[0].keys()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def chat_fields(sample: Sequence[dict[str, Any]]) -> list[str]:
    """The fields that hold a chat. Those with a usual name are preferred."""
    names = (name for record in sample for name, value in record.items() if is_chat(value))
    found = list(dict.fromkeys(names))
    usual = [name for name in found if name in USUAL_CHAT_FIELDS]
    return usual or found


def read_chat(turns: list[Any], record: object, answers_only: bool, location: str) -> Chat:
    """The chat of `turns`, with the `system` and `tools` that its record has beside them."""
    beside = record if isinstance(record, dict) else {}
    messages = [_read_turn(turn, number) for number, turn in enumerate(turns, 1)]
    system = beside.get("system")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = beside.get("tools") or None
    try:
        if isinstance(tools, str):
            tools = json.loads(tools)
        return Chat.of(messages, answers_only, tools, location)
    except (ValueError, RecursionError):
        raise UserError("its tools are not valid JSON, or are nested too deeply. Fix the record") from None


def _read_turn(turn: object, number: int) -> Message:
    if not isinstance(turn, dict) or turn.keys().isdisjoint(["content", "value", "tool_calls"]):
        raise UserError(f"turn {number} has neither role and content, nor from and value. Fix the record")
    # A table gives every turn all keys, with null for those that it lacks.
    message = {key: value for key, value in turn.items() if value is not None}
    role = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content", ""))
    if str(role).lower() not in ROLES:
        raise UserError(f"turn {number} has the role {role!r:.40}. Use one of: {', '.join(ROLES)}")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"turn {number} holds something other than text. Fix or remove the record")
    return {**message, "role": ROLES[str(role).lower()], "content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
