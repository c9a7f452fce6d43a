"""The fields of a record: which of them the settings name, and how their values are looked up."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from moe_lightning.data.readers.pieces import Findings
from moe_lightning.data.readers.ready_tokens import IDS_FIELD
from moe_lightning.data.sources.source import Source, unescape
from moe_lightning.errors import UserError

USUAL_TEXT_FIELDS = ("text", "story", "content")
PLACEHOLDER = re.compile(r"\{([^{}\"'\n]+)\}")
NUMBER_OR_DATE = re.compile(
    r"[-+\d\s.,:/%]*|[-+]?[\d.]+e[-+]?\d+|\d{4}-\d\d-\d\dT[-+\d:.Z]+|true|false", re.I
)
FIELDS_IN_AN_ERROR = 30
MISSING = object()

Records = Iterator[tuple[int, Any]]  # each record with the number of its line or row


def normalized(field: str) -> str:
    """A field's name in lower case and without surrounding spaces."""
    return field.strip().casefold()


def named_fields(source: Source) -> list[str]:
    """The fields that the settings ask for. There are none if the text's field is to be detected."""
    if source.format == "tokens":
        return [source.text_field or IDS_FIELD]
    if source.text_field is not None:
        return [source.text_field]
    if source.template is None:
        return []
    names = PLACEHOLDER.findall(source.template)
    if not names:
        raise UserError(r"data.template names no field. Write fields in braces: '{question}\n{answer}'")
    return names


def prompt_fields(source: Source) -> list[str]:
    return PLACEHOLDER.findall(source.prompt or "")


def keys_with_text(keys: Iterable[str], named: list[str]) -> list[str]:
    """The keys that are named fields or start their dotted paths. With none named, the usual ones count."""
    wanted = set()
    for field in named or USUAL_TEXT_FIELDS:
        wanted.add(normalized(field))
        wanted.add(normalized(field.partition(".")[0]))
    return [key for key in keys if normalized(key) in wanted]


def look_up(record: dict[str, Any], field: str) -> Any:
    """A field's value: by its exact name, in any letter case, or down a dotted path. Otherwise MISSING."""
    if field in record:
        return record[field]
    matches = [key for key in record if normalized(key) == normalized(field)]
    if len(matches) == 1:
        return record[matches[0]]
    outer, _, inner = field.partition(".")
    if inner and isinstance(record.get(outer), dict):
        return look_up(record[outer], inner) if record[outer] else None
    return MISSING


def require_field(record: dict[str, Any], field: str) -> Any:
    """Like `look_up`, but a missing field is an error. An empty record has null in every field."""
    if not record:
        return None
    value = look_up(record, field)
    if value is not MISSING:
        return value
    outer, _, inner = field.partition(".")
    if inner and isinstance(record.get(outer), dict):
        return require_field(record[outer], inner)  # so that the error lists the inner fields
    raise UserError(
        f"there is no field {field!r}, only {describe_fields(list(record))}. "
        "Fix the record, or choose with --data.text_field or --data.template"
    )


class Template:
    """Text with fields in braces. A record may lack some of the fields, but not all."""

    def __init__(self, template: str, findings: Findings) -> None:
        self.parts = PLACEHOLDER.split(unescape(template))  # literal text and field names alternate
        self.names = self.parts[1::2]
        self.only_joins = bool(self.names) and not "".join(self.parts[::2]).strip()
        self.only_field = self.names[0] if self.only_joins and len(self.names) == 1 else None
        self.findings = findings
        self.found: set[str] = set()  # the fields that some record has had

    def fill(self, record: object) -> str:
        if not self.names:
            return self.parts[0]
        if not isinstance(record, dict):
            raise UserError(f"the record has no fields, so none is {self.names[0]!r}. Change data.prompt")
        values = [look_up(record, name) for name in self.names]
        if all(value is MISSING for value in values):
            require_field(record, self.names[0])
        texts = [self._text_of(name, value) for name, value in zip(self.names, values, strict=True)]
        if not any(texts):
            return ""
        filled = self.parts.copy()
        filled[1::2] = texts
        return "".join(filled)

    def note_found(self, names: Iterable[str]) -> None:
        for name in names:
            self.found.add(name)
            self.findings.add_field(name)

    def _text_of(self, name: str, value: Any) -> str:
        if value is MISSING:
            return ""
        if name not in self.found:
            self.note_found([name])
        if value is None or isinstance(value, list | dict | bytes):
            return as_text(value, f"the field {name!r}")
        return str(value)


def as_text(value: Any, what: str) -> str:
    """The text of a value that is not a string: a null is empty, and a list of strings is paragraphs."""
    if value is None:
        return ""
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n\n".join(value)
    kinds: dict[type, str] = {list: "a list", dict: "a mapping", bytes: "bytes"}
    kind = kinds.get(type(value)) or f"the value {value!s:.40}"
    raise UserError(
        f"{what} holds {kind}, not text. Fix it, or name another in --data.text_field or --data.template, "
        "where a.b is the field b within a"
    )


def describe_fields(fields: list[str]) -> str:
    shown = [repr(field[:60]) for field in fields[:FIELDS_IN_AN_ERROR]]
    if len(fields) > FIELDS_IN_AN_ERROR:
        shown.append("...")
    return ", ".join(shown)
