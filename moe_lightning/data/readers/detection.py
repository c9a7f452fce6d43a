"""Detects which field of some records is their text, where the settings name none."""

import re
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from moe_lightning.data.readers.chat_records import (
    ANSWER_FIELDS,
    COMPLETION_FIELD,
    PROMPT_FIELD,
    chat_fields,
    is_usual_chat_field,
)
from moe_lightning.data.readers.fields import (
    NUMBER_OR_DATE,
    USUAL_TEXT_FIELDS,
    Records,
    describe_fields,
    normalized,
    prompt_fields,
)
from moe_lightning.data.readers.nesting import strings_in
from moe_lightning.data.readers.ready_tokens import IDS_FIELD
from moe_lightning.data.readers.turns import role_of
from moe_lightning.data.sources.source import Source
from moe_lightning.errors import UserError

LABEL_FIELD = re.compile(r"(.*[\W_])?(id|idx|index|uuid|key|url|label)")
SAMPLE_RECORDS = 100


def detect_text_field(records: Records, name: str, source: Source) -> tuple[str | None, Records]:
    """The field, or None if the first records have no fields, and the records from their start again."""
    first = list(islice(records, 1))
    is_obvious = any(isinstance(record, dict) and _with_usual_name(record) for _, record in first)
    if not is_obvious:
        first += islice(records, SAMPLE_RECORDS)
    sample = [record for _, record in first if isinstance(record, dict) and record]
    field = _choose_field(sample, name, source) if sample else None
    return field, chain(first, records)


def detect_prompt(records: Records, source: Source) -> tuple[bool, Records]:
    """Whether the records' completions are read after their prompts, and the records from their start again.

    Whoever names the field of the completions, and asks for no answers, wants those texts alone.
    """
    if source.text_field is not None and source.loss_on != "answers":
        return False, records
    first = list(islice(records, SAMPLE_RECORDS))
    has_prompts = any(isinstance(record, dict) and PROMPT_FIELD in record for _, record in first)
    return has_prompts, chain(first, records)


def _with_usual_name(fields: Iterable[str]) -> list[str]:
    return [field for field in fields if normalized(field) in USUAL_TEXT_FIELDS]


def _choose_field(sample: list[dict[str, Any]], name: str, source: Source) -> str:
    in_prompt = {normalized(field) for field in prompt_fields(source)}
    if in_prompt:
        sample = [_without(record, in_prompt) for record in sample]
    fields = list(dict.fromkeys(chain.from_iterable(sample)))
    if role_of(sample[0]):
        raise UserError(
            f"the records of {name} are single turns. Save each chat as one record, with its turns under "
            "'messages', or read each turn's text as a document with --data.text_field"
        )
    try:
        candidates = _candidates(sample, fields)
    except UserError as error:
        raise UserError(f"cannot read a record of {name}: {error}") from None
    if len({normalized(field) for field in candidates}) == 1:
        return candidates[0]
    raise UserError(
        f"cannot tell which field of {name} is the text. Its fields are {describe_fields(fields)}. "
        r"Choose one with --data.text_field, or join several with --data.template '{a}\n{b}'"
    )


def _without(record: dict[str, Any], fields: set[str]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if normalized(key) not in fields}


def _candidates(sample: list[dict[str, Any]], fields: list[str]) -> list[str]:
    """The fields that are most likely to be the text. A completion is read with its prompt."""
    with_usual_name = _with_usual_name(fields)
    if with_usual_name:
        usual = [{key: value for key, value in each.items() if is_usual_chat_field(key)} for each in sample]
        return with_usual_name + chat_fields(usual)
    chats = chat_fields(sample)
    if any(map(is_usual_chat_field, chats)):
        return chats
    if PROMPT_FIELD in fields and COMPLETION_FIELD in fields:
        return [COMPLETION_FIELD]
    if chats:
        return chats
    if any(record.get(IDS_FIELD) for record in sample):
        return [IDS_FIELD]
    # An answer such as 42 is not prose, and would otherwise be lost beside its question.
    prose = _with_prose(sample, fields)
    answers = [field for field in fields if normalized(field) in ANSWER_FIELDS and field != "target"]
    return prose + answers if prose else []


def _with_prose(sample: list[dict[str, Any]], fields: list[str]) -> list[str]:
    """The fields that may be the text, though their names do not say so."""
    candidates = []
    strings = []  # the values that are strings, but no numbers or dates
    nested_strings: list[str] = []  # the strings within lists and mappings
    for record in sample:
        for field, value in record.items():
            if not isinstance(value, str):
                nested_strings += strings_in(value)
            elif not NUMBER_OR_DATE.fullmatch(value):
                strings.append(value)
                if field not in candidates:
                    candidates.append(field)

    if len(fields) == 1:
        if nested_strings:
            return fields
        candidates = fields
    # Beside prose in a list or a mapping, a plain string is usually a label. Not every script has spaces,
    # so the length decides too.
    if any(" " in text for text in nested_strings):
        return []
    if sum(map(len, nested_strings)) > sum(map(len, strings)):
        return []
    if not strings or all(LABEL_FIELD.fullmatch(normalized(field)) for field in candidates):
        return []
    is_word_list = len(fields) == 1 and all(text.isalpha() for text in strings)
    is_prose = any(not text.isascii() or len(text.split()) > 1 for text in strings)
    return candidates if is_word_list or is_prose else []
