"""Reads one turn of a chat, in the forms of OpenAI, ShareGPT and the usual tools for fine-tuning."""

import json
import re
from contextlib import suppress
from typing import Any

from moe_lightning.data.readers.chats import Message
from moe_lightning.data.readers.tool_calls import read_calls
from moe_lightning.errors import UserError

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
    "ipython": "tool",
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
CALL_KEYS = ("tool_calls", "function_call")
# Each key that says whether a turn is learned, with the value that says yes.
LEARN_KEYS = {
    "weight": True,
    "train": True,
    "training": True,
    "loss": True,
    "loss_mask": True,
    "step_loss_mask": True,
    "masked": False,
}
MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos", "files", "attachments")
# What these hold belongs to the chat, and no template would get it in a form that it knows.
UNREAD_KEYS = (*MEDIA_KEYS, "function_calls", "functions", "tool_results", "train_detail", "training_detail")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = ("thinking", "reasoning")
STARTS_LIKE_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt)["']""")

PLAIN_KEYS = {"role", "content"}
SPEECH_KEYS = {"content", "value", "refusal", *CALL_KEYS, *REASONING_KEYS}


def is_turn(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    if isinstance(value.get("role"), str):
        return not SPEECH_KEYS.isdisjoint(value)
    return isinstance(value.get("from"), str) and "value" in value


def role_of(turn: object) -> str | None:
    """None if it is no turn, or has no role that we know."""
    if not isinstance(turn, dict) or not is_turn(turn):
        return None
    return ROLES.get(str(turn.get("from") or turn.get("role")).strip().lower())


def turns_in(value: Any) -> list[Any] | None:
    """The turns of a value that is a list of them or a single one. A table may hold them as JSON."""
    if isinstance(value, str):
        return _turns_in_json(value)
    if not isinstance(value, list) or not value:
        return [value] if role_of(value) else None
    if isinstance(value[0], str) and value[0].startswith("{"):
        return _turns_in_json("[" + ",".join(map(str, value)) + "]")
    return value if is_turn(value[0]) else None


def _turns_in_json(text: str) -> list[Any] | None:
    if not STARTS_LIKE_TURNS.match(text) or not NAMES_A_ROLE.search(text):
        return None
    try:
        turns = json.loads(text)
    except (ValueError, RecursionError):
        return [text]  # `read_turn` refuses it
    return turns if role_of(turns[0]) else None


def read_turn(turn: object, answers_only: bool, is_from_table: bool) -> tuple[Message, bool]:
    """The turn's message, and whether it is an answer that is to be learned.

    Keys that we do not know are kept, since a template may know them.
    """
    if not isinstance(turn, dict):
        raise UserError(
            f"there is {turn!r:.40}, which is no JSON object. Save the turns as JSON Lines or Parquet"
        )
    is_plain = turn.keys() == PLAIN_KEYS and isinstance(turn["content"], str)
    if is_plain and turn["role"] in ("user", "assistant", "system"):  # most turns need no change
        return turn, turn["role"] == "assistant"
    if SPEECH_KEYS.isdisjoint(turn):
        keys = ", ".join(f"{key!r:.40}" for key in turn)
        raise UserError(f"it has neither role and content, nor from and value, but {keys}. Fix the record")
    message = {key: value for key, value in turn.items() if value is not None}
    speaker = str(message.pop("from", message.get("role"))).strip().lower()
    if speaker not in ROLES:
        raise UserError(f"it has the role {speaker!r:.40}. Use one of: {', '.join(ROLES)}")
    message["role"] = ROLES[speaker]
    if message.get("value") and message.get("content") and message["value"] != message["content"]:
        raise UserError("it has both 'content' and 'value'. Remove one of them")
    content = message.pop("value", "") or message.get("content", "")
    message["content"] = content
    is_learned = message["role"] == "assistant"
    if not isinstance(content, str):
        _read_content(message, answers_only)
    if speaker == "function_call":  # ShareGPT has the call as the turn's text
        with suppress(UserError):
            message["tool_calls"] = read_calls(message["content"], is_from_table)
            message["content"] = ""
    if len(message) > len(PLAIN_KEYS):
        is_learned = _take_learn_keys(message, answers_only)
        _read_other_keys(message, is_from_table)
    return message, is_learned


def _read_content(message: Message, answers_only: bool) -> None:
    """Replaces a list of parts, or a tool's result that is data, with text."""
    content = message["content"]
    if message["role"] == "tool" and not _are_parts(content):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
        return
    texts = []
    thoughts = []
    for part in content if isinstance(content, list) else [content]:
        kind, text = _read_part(part, answers_only)
        if kind in REASONING_PARTS:
            thoughts.append(text)
        else:
            texts.append(text)
    message["content"] = "".join(texts)
    if thoughts:
        message["reasoning_content"] = message.get("reasoning_content", "") + "".join(thoughts)


def _are_parts(content: object) -> bool:
    if not isinstance(content, list) or not content or not isinstance(content[0], dict):
        return False
    first = content[0]
    return first.keys() == {"text"} or first.get("type") in (*TEXT_PARTS, "image", "image_url", "audio")


def _read_part(part: object, answers_only: bool) -> tuple[str, str]:
    """The type and the text of a part of a turn's content."""
    if isinstance(part, str):
        return "text", part
    if not isinstance(part, dict):
        raise UserError(f"it holds {part!r:.40}, which is not text. Put quotes round it")
    kind = part.get("type") or "text"
    if kind not in (*TEXT_PARTS, *REASONING_PARTS):
        raise UserError(f"it holds a part of the type {kind!r:.40}, which is not text. Remove the record")
    for key, yes in LEARN_KEYS.items():
        if answers_only and part.get(key) not in (None, yes):
            raise UserError(
                f"a part of it has {key!r}, and only a whole turn can be left unlearned. "
                "Mark the turn, or set data.loss_on to all"
            )
    for key in ("text", "value", "content", kind):
        if isinstance(part.get(key), str):
            return kind, part[key]
    raise UserError("a part of it has no string under 'text' or 'value'. Fix the record")


def _take_learn_keys(message: Message, answers_only: bool) -> bool:
    """Removes them from the message, and returns whether it is learned."""
    is_answer = message["role"] == "assistant"
    is_learned = is_answer
    for key, yes in LEARN_KEYS.items():
        value = message.pop(key, None)
        if value is None or not answers_only:
            continue
        if is_answer and value not in (0, 1):
            raise UserError(
                f"its {key!r} is {value!r:.40}, and a turn is either learned or not. Make that 0 or 1"
            )
        # Many files give every turn a weight of 1 or no mask, and mean nothing by it.
        if not is_answer and value == yes and key in ("train", "training", "loss"):
            raise UserError(
                f"its {key!r} asks to learn a turn that is not the assistant's. "
                "Remove that, or set data.loss_on to all"
            )
        is_learned = is_learned and value == yes
    return is_learned


def _read_other_keys(message: Message, is_from_table: bool) -> None:
    for key in UNREAD_KEYS:
        if message.get(key):
            raise UserError(f"it has {key!r}, which cannot be trained on. Remove that key, or the record")

    refusal = message.pop("refusal", None)
    if isinstance(refusal, str):
        message["content"] += refusal

    # The key stays under its own name too, since templates differ in the name that they look for.
    thoughts = [message[key] for key in REASONING_KEYS if message.get(key)]
    if thoughts:
        if not all(isinstance(each, str) and each == thoughts[0] for each in thoughts):
            raise UserError("its reasoning is not one string. Give it once, as 'reasoning_content'")
        message["reasoning_content"] = thoughts[0]

    # Templates take a turn that has the key for a call, even if the list is empty.
    calls = [call for key in CALL_KEYS for call in read_calls(message.pop(key, None), is_from_table)]
    if calls:
        message["tool_calls"] = calls
