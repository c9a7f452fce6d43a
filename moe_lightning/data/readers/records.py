"""Turns each record into a document: a text, a text after a prompt, a chat, or token ids."""

import re
from collections.abc import Iterator
from typing import Any

from moe_lightning.data.readers.chats import is_chat, read_chat
from moe_lightning.data.readers.detection import detect_text_field
from moe_lightning.data.readers.fields import Records, Template, as_text, named_fields, require_field
from moe_lightning.data.readers.nesting import expand_lists, unwrap_single_object
from moe_lightning.data.readers.pieces import NO_ANSWERS, PIECE_CHARACTERS, Findings, Piece, Prompted, cut
from moe_lightning.data.readers.ready_tokens import IDS_FIELD, is_ids, read_record_ids
from moe_lightning.data.sources.formats import format_to_read
from moe_lightning.data.sources.source import Source
from moe_lightning.errors import UserError, warn

JSON_SUFFIX = re.compile(r"\.json(\.\w+)?$", re.I)  # it may be compressed


def record_pieces(records: Records, name: str, source: Source, findings: Findings) -> Iterator[Piece]:
    """The pieces of each record's document. A null gives an empty document."""
    named = named_fields(source)
    if JSON_SUFFIX.search(name):
        records = unwrap_single_object(records, named)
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

    reader = _RecordReader(name, source, field, findings)
    for number, record in records:
        try:
            document = reader.read(record, number)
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

    if reader.template is not None and reader.template.found:
        absent = [each for each in named if each not in reader.template.found]
        if absent:
            warn(f"no record of {name} has the field {absent[0]!r} of data.template, so it is left empty")


class _RecordReader:
    """Reads the records of one file."""

    def __init__(self, name: str, source: Source, field: str | None, findings: Findings) -> None:
        self.name = name
        self.unit = "row" if format_to_read(source, name) in ("parquet", "arrow") else "line"
        self.field = field
        self.template = None if source.template is None else Template(source.template, findings)
        self.prompt = None if source.prompt is None else Template(source.prompt, findings)
        self.answers_only = source.loss_on == "answers"

    def location(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def read(self, record: Any, number: int) -> Piece:
        """The record's whole document."""
        if not isinstance(record, dict):
            value = record
        elif self.template is not None:
            value = self.template.fill(record)
        elif self.field in record:
            value = record[self.field]
        else:
            value = require_field(record, self.field or "text")

        if self.field == IDS_FIELD and value and not is_ids(value):
            raise UserError(
                f"{IDS_FIELD} must be a list of whole numbers, not {value!r:.40}. "
                "Save the ids as numbers, in JSON or Parquet, or name a text in --data.text_field"
            )
        if not isinstance(value, str):
            if is_chat(value) or is_ids(value):
                return self._chat_or_ids(value, record, number)
            what = f"the field {self.field!r}" if isinstance(record, dict) else "the record"
            value = as_text(value, what)
        if value and (self.answers_only or self.prompt is not None):
            return self._after_prompt(value, record)
        return Piece(value, True, True)

    def _chat_or_ids(self, value: list[Any], record: object, number: int) -> Piece:
        if self.prompt is not None:
            raise UserError("data.prompt goes before a text, not before a chat or token ids. Set it to null")
        if is_chat(value):
            chat = read_chat(value, record, self.answers_only, self.location(number))
            return Piece(chat.text, True, True, chat)
        tokens = read_record_ids(value, record, self.answers_only, self.location(number))
        return Piece(tokens.as_text(), True, True, tokens)

    def _after_prompt(self, answer: str, record: object) -> Piece:
        if self.prompt is None:
            raise UserError(NO_ANSWERS)
        prompt = self.prompt.fill(record)
        text = prompt + answer
        if self.answers_only:
            return Piece(text, True, True, Prompted(answers=[(len(prompt), len(text))]))
        return Piece(text, True, True)
