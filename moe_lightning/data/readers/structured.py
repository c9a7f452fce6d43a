"""The records that are more than text: chats, ready tokens, and texts that follow a prompt."""

from collections.abc import Sequence
from typing import Any

from moe_lightning.data.readers.chats import Answered, chat_fields, is_chat, read_chat
from moe_lightning.data.readers.ready_tokens import BESIDE_IDS, IDS_FIELD, is_ids, record_ids
from moe_lightning.data.sources.listing import Source
from moe_lightning.errors import UserError

BESIDE_THE_TEXT = (*BESIDE_IDS, "system", "tools")  # fields that are read with a chat or with ids
NO_ANSWERS = (
    "data.loss_on=answers needs a chat, or a record with data.prompt, and this is plain text. "
    "Set one, or loss_on: all, which a mix takes for each source"
)


def structured_fields(sample: Sequence[dict[str, Any]]) -> list[str]:
    return chat_fields(sample) or [IDS_FIELD] * any(record.get(IDS_FIELD) for record in sample)


def read_structured(value: Any, record: object, source: Source, place: str) -> str | None:
    """The document, if `value` is a chat or a list of ids."""
    read = read_chat if is_chat(value) else record_ids if is_ids(value) else None
    if read and source.prompt is not None:
        raise UserError("data.prompt goes before a text, not before a chat or token ids. Set it to null")
    return read(value, record, source.loss_on == "answers", place) if read else None


def after_prompt(prompt: str | None, text: str, source: Source) -> str:
    if prompt is None:
        raise UserError(NO_ANSWERS)
    return Answered.after(prompt, text) if source.loss_on == "answers" else prompt + text
