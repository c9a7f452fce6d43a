"""Finds the text in a record."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from moe_lightning.data.readers.nesting import records_within, spread, strings_in
from moe_lightning.data.readers.ready_tokens import IDS_FIELD, is_ids
from moe_lightning.data.readers.structured import after_prompt, read_structured, structured_fields
from moe_lightning.data.sources.listing import Source, format_in, unescape
from moe_lightning.errors import UserError, warn

TEXT_FIELDS = ("text", "story", "content")
PLACEHOLDER = re.compile(r"\{([^{}\"'\n]+)\}")
NUMBER_OR_DATE = re.compile(
    r"[-+\d\s.,:/%]*|[-+]?[\d.]+e[-+]?\d+|\d{4}-\d\d-\d\dT[-+\d:.Z]+|true|false", re.I
)
ID_FIELD = re.compile(r"(.*[\W_])?(id|idx|index|uuid|key|url|label)")
SAMPLE_RECORDS = 100
MISSING = object()

Records = Iterator[tuple[int, Any]]  # each with its line or row


@dataclass
class Findings:
    """What the readers have met so far."""

    formats: set[str] = field(default_factory=set)
    fields: list[str] = field(default_factory=list)  # those that text was taken from

    def add_field(self, name: str) -> None:
        if name not in self.fields:
            self.fields.append(name)


def normalized(field: str) -> str:
    """A field's name in lower case and without surrounding spaces."""
    return field.strip().casefold()


def named_fields(source: Source) -> list[str]:
    """The fields that the settings ask for; empty if the text's field is to be detected."""
    if source.format == "tokens":
        return [source.text_field or IDS_FIELD]
    if source.template is None:
        return [] if source.text_field is None else [source.text_field]
    if not (names := PLACEHOLDER.findall(source.template)):
        raise UserError(r"data.template names no field. Write fields in braces: '{question}\n{answer}'")
    return names


def prompt_fields(source: Source) -> list[str]:
    return PLACEHOLDER.findall(source.prompt or "")


def record_texts(records: Records, name: str, source: Source, findings: Findings) -> Iterator[str]:
    """The document of each numbered record; an empty one for a null."""
    unit = "row" if format_in(source, name) in ("parquet", "arrow") else "line"
    named = named_fields(source)
    field = named[0] if named and source.template is None else None
    if source.reading_rules > 1 and re.search(r"\.json(\.\w+)?$", name, re.I):
        records = _unwrapped(records, named)
    for path in named:
        records = _spread(records, path) if "." in path else records
    if not named:
        sample = list(islice(records, 1))
        if not (sample and isinstance(sample[0][1], dict) and _text_fields(list(sample[0][1]))):
            sample += islice(records, SAMPLE_RECORDS)
        filled = [record for _, record in sample if isinstance(record, dict) and record]
        field = _choose_field(filled, name, source) if filled else None
        records = chain(sample, records)
    template, prompt = _Template(source.template or "", findings), _Template(source.prompt or "", findings)
    has_answers = source.prompt is not None or source.loss_on == "answers"
    if field is not None:
        findings.add_field(field)
    for number, record in records:
        try:
            if not isinstance(record, dict):
                text = record
            elif source.template is not None:
                text = template.fill(record)
            else:
                text = record[field] if field in record else _require(record, field or "text")
            if field == IDS_FIELD and source.reading_rules > 1 and text and not is_ids(text):
                raise UserError(
                    f"{IDS_FIELD} must be a list of whole numbers, not {text!r:.40}. "
                    "Save the ids as numbers, in JSON or Parquet, or name a text in --data.text_field"
                )
            if isinstance(text, list):
                found = read_structured(text, record, source, f"{name}, {unit} {number}")
                text = text if found is None else found
            if not isinstance(text, str):
                text = _as_text(text, f"the field {field!r}" if isinstance(record, dict) else "the record")
            if has_answers and text and type(text) is str:
                text = after_prompt(None if source.prompt is None else prompt.fill(record), text, source)
            if not text.isascii():
                text.encode()
        except UserError as error:
            raise UserError(f"{name}, {unit} {number}: {error}") from None
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise UserError(
                f"{name}, {unit} {number}: {half!a} is half of a character. Fix the record"
            ) from None
        yield text
    if template.found and (absent := [each for each in named if each not in template.found]):
        warn(f"no record of {name} has the field {absent[0]!r} of data.template, so it is left empty")


def _unwrapped(records: Records, named: list[str]) -> Records:
    first = list(islice(records, 2))
    if len(first) != 1 or not isinstance(first[0][1], dict):
        return chain(first, records)
    line, whole = first[0]
    wanted = {normalized(part) for each in named or TEXT_FIELDS for part in (each, each.partition(".")[0])}
    text_keys = [key for key in whole if normalized(key) in wanted]
    return ((line, record) for record in records_within(whole, text_keys))


def _spread(records: Records, path: str) -> Records:
    return ((number, each) for number, record in records for each in spread(record, path))


def _text_fields(fields: list[str]) -> list[str]:
    return [field for field in fields if normalized(field) in TEXT_FIELDS]


def _choose_field(sample: list[dict[str, Any]], name: str, source: Source) -> str:
    if in_prompt := set(map(normalized, prompt_fields(source))):
        sample = [{key: each[key] for key in each if normalized(key) not in in_prompt} for each in sample]
    fields = list(dict.fromkeys(chain.from_iterable(sample)))
    structured = structured_fields(sample) if source.reading_rules > 1 else []
    try:
        candidates = _text_fields(fields) or structured or _worded_fields(sample, fields, source)
    except UserError as error:
        raise UserError(f"cannot read a record of {name}: {error}") from None
    if len({normalized(field) for field in candidates}) == 1:
        return candidates[0]
    raise UserError(
        f"cannot tell which field of {name} is the text. Its fields are {_listing(fields)}. "
        r"Choose one with --data.text_field, or join several with --data.template '{a}\n{b}'"
    )


def _worded_fields(sample: list[dict[str, Any]], fields: list[str], source: Source) -> list[str]:
    """The fields that may be the text, though their names do not say so."""
    items = [item for record in sample for item in record.items()]
    words = [item for item in items if isinstance(item[1], str) and not NUMBER_OR_DATE.fullmatch(item[1])]
    nested = [text for _, value in items if not isinstance(value, str) for text in strings_in(value)]
    # Beside a list or a mapping, such as a chat's messages, the one plain string is usually a label.
    beside_prose = any(" " in text for text in nested)
    worded = fields if len(fields) == 1 else [] if beside_prose else list(dict(words))
    if source.reading_rules == 1 or (len(fields) == 1 and nested):
        return worded
    # Not every script has spaces, so length decides too.
    if sum(map(len, nested)) > sum(len(text) for _, text in words):
        return []
    is_word_list = len(fields) == 1 and all(text.isalpha() for _, text in words)
    is_text = any(is_word_list or not text.isascii() or len(text.split()) > 1 for _, text in words)
    return worded if is_text and not all(ID_FIELD.fullmatch(normalized(each)) for each in worded) else []


def _look_up(record: dict[str, Any], field: str) -> Any:
    """A field's value: by its exact name, in any letter case, or down a dotted path. Otherwise MISSING."""
    if field in record:
        return record[field]
    matches = [key for key in record if normalized(key) == normalized(field)]
    if len(matches) == 1:
        return record[matches[0]]
    outer, _, inner = field.partition(".")
    if inner and isinstance(record.get(outer), dict):
        return _look_up(record[outer], inner) if record[outer] else None
    return MISSING


def _require(record: dict[str, Any], field: str) -> Any:
    if (value := _look_up(record, field) if record else None) is not MISSING:
        return value
    outer, _, inner = field.partition(".")
    if inner and isinstance(record.get(outer), dict):
        return _require(record[outer], inner)
    raise UserError(
        f"there is no field {field!r}, only {_listing(list(record))}. "
        "Fix the record, or choose with --data.text_field or --data.template"
    )


class _Template:
    """A record may lack some of a template's fields, but not all."""

    def __init__(self, template: str, findings: Findings) -> None:
        self.parts = PLACEHOLDER.split(unescape(template) or "")  # literal text and field names alternate
        self.findings = findings
        self.found: set[str] = set()

    def fill(self, record: object) -> str:
        filled, names = self.parts.copy(), self.parts[1::2]
        if not names:
            return filled[0]
        if not isinstance(record, dict):
            raise UserError(f"the record has no fields, so none is {names[0]!r}. Change data.prompt")
        values = [_look_up(record, name) for name in names]
        if all(value is MISSING for value in values):
            _require(record, names[0])
        for index, (name, value) in enumerate(zip(names, values, strict=True)):
            if value is MISSING:
                value = None
            elif name not in self.found:
                self.found.add(name)
                self.findings.add_field(name)
            is_plain = value is not None and not isinstance(value, list | dict | bytes)
            filled[2 * index + 1] = str(value) if is_plain else _as_text(value, f"the field {name!r}")
        return "".join(filled) if any(filled[1::2]) else ""


def _as_text(value: Any, what: str) -> str:
    """Of a value that is not a string: a null is empty, and a list of strings is a text's paragraphs."""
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


def _listing(fields: list[str]) -> str:
    return ", ".join(repr(field[:60]) for field in fields[:30]) + (", ..." if len(fields) > 30 else "")
