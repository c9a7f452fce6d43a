"""Turns each record into a document: a text, a text after a prompt, a chat, or token ids."""

import re
from collections.abc import Iterator
from typing import Any

from moe_lightning.data.readers.chat_records import (
    COMPLETION_FIELD,
    PROMPT_FIELD,
    READ_FIELDS,
    as_turns,
    question_beside,
    read_chat,
    refuse_bad_example,
)
from moe_lightning.data.readers.detection import detect_prompt, detect_text_field
from moe_lightning.data.readers.fields import (
    USUAL_TEXT_FIELDS,
    Records,
    Template,
    as_text,
    look_up,
    named_fields,
    normalized,
    require_field,
)
from moe_lightning.data.readers.nesting import expand_lists, unwrap_single_object
from moe_lightning.data.readers.pieces import NO_ANSWERS, PIECE_CHARACTERS, Findings, Piece, Prompted, cut
from moe_lightning.data.readers.ready_tokens import IDS_FIELD, is_ids, read_record_ids
from moe_lightning.data.readers.turns import turns_in
from moe_lightning.data.sources.formats import format_to_read
from moe_lightning.data.sources.source import Source
from moe_lightning.errors import UserError

JSON_SUFFIX = re.compile(r"\.json(\.\w+)?$", re.I)  # it may be compressed


def record_pieces(records: Records, name: str, source: Source, findings: Findings) -> Iterator[Piece]:
    """The pieces of each record's document. A null gives an empty document."""
    named = named_fields(source)
    if JSON_SUFFIX.search(name):
        records = unwrap_single_object(records, named, findings)
    for path in named:
        if "." in path:
            records = expand_lists(records, path)
    field = None
    if not named:
        field, records = detect_text_field(records, name, source)
    elif source.template is None:
        field = named[0]
    if field is not None:
        findings.add_field(field)

    has_own_prompt = False
    if field == COMPLETION_FIELD and source.prompt is None:
        has_own_prompt, records = detect_prompt(records, source)

    reader = _RecordReader(name, source, field, has_own_prompt, findings)
    record = None
    for number, record in records:
        try:
            document = reader.read(record, number)
            if isinstance(document, list):
                yield from document
                continue
            text = document.text
            if not text.isascii():
                text.encode()  # JSON can spell half of a surrogate pair, which this refuses
        except UserError as error:
            raise UserError(f"{reader.location(number)}: {error}") from None
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise UserError(
                f"{reader.location(number)}: {half!a} is half of a character. Fix the record"
            ) from None
        if len(text) <= PIECE_CHARACTERS or document.structure is not None:
            yield document  # only plain text can be tokenised in pieces
        else:
            yield from cut([text])
    if isinstance(record, dict):
        reader.refuse_renamed_field(record)


class _RecordReader:
    """Reads the records of one file."""

    def __init__(
        self, name: str, source: Source, field: str | None, has_own_prompt: bool, findings: Findings
    ) -> None:
        self.name = name
        self.is_table = format_to_read(source, name) in ("parquet", "arrow")
        self.field = field
        self.findings = findings
        self.template = None if source.template is None else Template(source.template, findings)
        self.prompt = None if source.prompt is None else Template(source.prompt, findings)
        self.loss_on = source.loss_on
        self.answers_only = source.loss_on != "all"  # where a record has answers
        self.has_own_prompt = has_own_prompt
        self.is_text_field = field is not None and normalized(field) in USUAL_TEXT_FIELDS
        has_answers = self.prompt is not None or source.loss_on == "answers" or field == COMPLETION_FIELD
        self.is_plain = field != IDS_FIELD and not has_answers

    def location(self, number: int) -> str:
        unit = "row" if self.is_table else "line"
        return f"{self.name}, {unit} {number}"

    def read(self, record: Any, number: int) -> Piece | list[Piece]:
        """The record's whole document. A record of token ids gives a list, since it may hold several."""
        if not isinstance(record, dict):
            return self._document(record, {}, number, "the record")
        if self.template is not None:
            return self._from_template(self.template, record, number)
        value = record[self.field] if self.field in record else require_field(record, self.field or "text")
        if self.is_plain and isinstance(value, str) and (self.is_text_field or not turns_in(value)):
            return Piece(value, True, True)  # the usual case, which is kept short for speed
        return self._document(value, record, number, f"the field {self.field!r}")

    def _document(self, value: Any, record: dict[str, Any], number: int, what: str) -> Piece | list[Piece]:
        if is_ids(value):
            return self._ids(value, record, number)
        if self.field == IDS_FIELD and value:
            raise UserError(
                f"{IDS_FIELD} must be a list of whole numbers, not {value!r:.40}. "
                "Save the ids as numbers, in JSON or Parquet, or name a text in --data.text_field"
            )
        field = self.field or ""
        if not (self.is_text_field and isinstance(value, str)):
            refuse_bad_example(record, field)
            turns = turns_in(value)
            if turns is not None:
                if isinstance(value, str) or (isinstance(value, list) and isinstance(value[0], str)):
                    self.findings.features.add("turns in a string")
                return self._chat(turns, [field], record, number)
        if not isinstance(value, str):
            value = as_text(value, what)
        return self._text(value, [field], record, number)

    def _from_template(self, template: Template, record: dict[str, Any], number: int) -> Piece:
        """A template that only joins fields joins their turns too."""
        if template.only_joins:
            values = [look_up(record, name) for name in template.names]
            if not isinstance(values[0], str) and all(map(turns_in, values)):
                template.note_found(template.names)
                if template.names == [PROMPT_FIELD, COMPLETION_FIELD]:
                    return self._chat(as_turns(values[1], "assistant"), [COMPLETION_FIELD], record, number)
                turns = [turn for value in values for turn in as_turns(value, "user")]
                return self._chat(turns, template.names, record, number)
        return self._text(template.fill(record), template.names, record, number)

    def _ids(self, ids: list[Any], record: dict[str, Any], number: int) -> list[Piece]:
        if self.prompt is not None:
            raise UserError("data.prompt goes before a text, not before token ids. Set it to null")
        documents = read_record_ids(ids, record, self.loss_on, self.location(number))
        if len(documents) > 1:
            self.findings.features.add("several documents in a record")
        return [Piece(tokens.as_text(), True, True, tokens) for tokens in documents]

    def _text(self, text: str, fields: list[str], record: dict[str, Any], number: int) -> Piece:
        """A text, after its prompt if it has one. After a prompt of turns, it is the assistant's turn."""
        if not text:
            return Piece("", True, True)
        if self.prompt is None and not self.has_own_prompt:
            if self.loss_on == "answers":
                raise UserError(NO_ANSWERS)
            return Piece(text, True, True)
        prompt_field = PROMPT_FIELD if self.prompt is None else self.prompt.only_field
        if prompt_field is not None and turns_in(look_up(record, prompt_field)):
            return self._chat([{"role": "assistant", "content": text}], fields, record, number)
        prompt = self._own_prompt(record) if self.prompt is None else self.prompt.fill(record)
        whole = prompt + text
        if self.answers_only:
            prompted = Prompted([(len(prompt), len(whole))], is_by_setting=self.prompt is not None)
            return Piece(whole, True, True, prompted)
        return Piece(whole, True, True)

    def _own_prompt(self, record: dict[str, Any]) -> str:
        self.findings.add_prompt(PROMPT_FIELD)
        prompt = require_field(record, PROMPT_FIELD)
        return prompt if isinstance(prompt, str) else as_text(prompt, f"the field {PROMPT_FIELD!r}")

    def _chat(self, turns: list[Any], fields: list[str], record: dict[str, Any], number: int) -> Piece:
        """`turns` come from these fields of the record."""
        prompt, prompt_fields = self._prompt_of_chat(turns, fields[0], record)
        beside = _fields_beside(record, prompt_fields + fields)
        location = self.location(number)
        chat = read_chat(prompt, turns, fields[0], beside, self.answers_only, self.is_table, location)
        self.findings.add_chat(chat, [name for name in beside if name not in READ_FIELDS])
        if beside.get("system_prompt"):
            self.findings.features.add("system prompts")
        return Piece(chat.text, True, True, chat)

    def _prompt_of_chat(
        self, turns: list[Any], field: str, record: dict[str, Any]
    ) -> tuple[list[Any], list[str]]:
        """The turns that go before these, and the fields that they come from."""
        if self.prompt is None:
            prompt_field = question_beside(turns, field, record)
            if prompt_field is None:
                return [], []
            self.findings.add_prompt(prompt_field)
            return as_turns(record[prompt_field], "user"), [prompt_field]
        prompt_field = self.prompt.only_field
        if prompt_field is None:
            raise UserError(
                "before a chat, data.prompt must be just the field of the earlier turns, as in '{prompt}'. "
                "Change it, or set it to null"
            )
        self.prompt.note_found([prompt_field])
        return as_turns(require_field(record, prompt_field), "user"), [prompt_field]

    def refuse_renamed_field(self, last: dict[str, Any]) -> None:
        """A whole file may lack a template's field, unless its records have other prose in its place."""
        templates = [each for each in (self.template, self.prompt) if each is not None]
        absent = [name for each in templates for name in each.names if each.found and name not in each.found]
        read = {normalized(name) for each in templates for name in each.names}
        read.add(normalized(self.field or ""))
        for key, value in last.items():
            if absent and normalized(key) not in read and isinstance(value, str) and " " in value:
                raise UserError(
                    f"no record of {self.name} has the field {absent[0]!r}, and its {key!r} is not read. "
                    "Change --data.template or --data.prompt, which a mix allows for each source"
                )


def _fields_beside(record: dict[str, Any], read: list[str]) -> dict[str, Any]:
    """The fields that are not on the paths in `read`, also those of a mapping that a path leads through."""
    beside = dict(record)
    for path in read:
        if path in beside:
            del beside[path]
            continue
        outer = path.rpartition(".")[0]
        around = look_up(record, outer) if outer else None
        if isinstance(around, dict):
            beside |= around
        on_path = {normalized(part) for part in path.split(".")}
        beside = {name: value for name, value in beside.items() if normalized(name) not in on_path}
    return beside
