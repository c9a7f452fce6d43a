"""Reads JSON, JSON Lines, Parquet and Arrow files as numbered records, in constant memory."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from moe_lightning.data.readers.fields import TEXT_FIELDS, named_fields, normalized
from moe_lightning.data.readers.structured import BESIDE_THE_TEXT
from moe_lightning.data.sources.listing import Source
from moe_lightning.errors import UserError

MAX_RECORD_CHARACTERS = 1 << 26
CHUNK_CHARACTERS = 1 << 17
# A byte-order mark lies between records where files were joined with `cat`.
SPACE = re.compile("[ \t\n\ufeff]*")
BEFORE_AN_OBJECT = re.compile(r"[ \t\n]*,[ \t\n]*(?=\{)")


def too_large(where: str) -> UserError:
    return UserError(
        f"{where}: a record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Look for an unclosed quote, split the record, or save it as a plain text file, which has no limit"
    )


class _JsonScanner:
    """Hands a file to Python's decoder a value at a time, and counts lines.

    ijson would spare us this, but it turns half of a character into "?", refuses NaN and names no line.
    """

    def __init__(self, file: IO[str], name: str, start: str) -> None:
        self.file, self.name = file, name
        self.text, self.position, self.line = start, 0, 1
        self.decode = json.JSONDecoder().raw_decode

    def _read_more(self) -> bool:
        rest = self.text[self.position :]
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise too_large(f"{self.name}, line {self.line}")
        # Growing by a factor keeps the repeated parsing of a long record linear.
        more = self.file.read(
            min(max(CHUNK_CHARACTERS, 3 * len(rest)), MAX_RECORD_CHARACTERS + 1 - len(rest))
        )
        if more:
            self.text, self.position = rest + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not white space; nothing at the end of the file."""
        while True:
            end = SPACE.match(self.text, self.position).end()  # type: ignore[union-attr]
            self.line += self.text.count("\n", self.position, end)
            self.position = end
            if end < len(self.text) or not self._read_more():
                return self.text[end : end + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.position += found
        return found

    def value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = self.decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (cut_off and self._read_more()):
                    line = self.line + self.text.count("\n", self.position, error.pos)
                    noticed = f", noticed on line {line}" if line > self.line else ""
                    raise self.broken(
                        error.msg.removesuffix(" at").removesuffix(" starting") + noticed
                    ) from None
            except (RecursionError, ValueError):
                raise self.broken("nested too deeply, or a number is too long") from None
        line = self.line
        self.line += self.text.count("\n", self.position, end)
        self.position = end
        return line, value

    def whole_lines(self) -> Iterator[tuple[int, Any]]:
        """The quick way through JSON Lines: objects that fill a line each. It leaves all else to `value`."""
        text, start, line = self.text, self.position, self.line
        values = []
        with suppress(RecursionError, ValueError):
            while (stop := text.find("\n", start)) > 0 and text[start] == "{":
                value, end = self.decode(text, start)
                if end != stop:
                    break
                values.append(value)
                start = stop + 1
        self.position, self.line = start, line + len(values)
        return enumerate(values, line)

    def further_objects(self) -> list[tuple[int, Any]]:
        """The quick way through an array: the whole objects that follow a value."""
        text, counted, objects = self.text, self.position, []
        with suppress(RecursionError, ValueError):
            while comma := BEFORE_AN_OBJECT.match(text, self.position):
                value, self.position = self.decode(text, start := comma.end())
                self.line += text.count("\n", counted, start)
                counted = start
                objects.append((self.line, value))
        self.line += text.count("\n", counted, self.position)
        return objects

    def broken(self, reason: str) -> UserError:
        return UserError(
            f"{self.name}, line {self.line}: not valid JSON ({reason}). Fix or remove the record"
        )


def json_records(file: IO[str], name: str, start: str = "") -> Iterator[tuple[int, Any]]:
    """Values one after another, or in an array: the suffix does not tell which, as Dolma's .json.gz shows."""
    scanner = _JsonScanner(file, name, start)
    while first := scanner.peek():
        if first != "[":
            yield scanner.value()
            scanner.peek()
            yield from scanner.whole_lines()
            continue
        scanner.take("[")
        while not scanner.take("]"):
            yield scanner.value()
            yield from scanner.further_objects()
            if not scanner.take(",") and scanner.peek() != "]":
                raise scanner.broken(
                    "expected ',' or ']'" if scanner.peek() else "the file ends inside an array"
                )
        if scanner.peek():
            raise scanner.broken("more follows the array; JSON Lines needs an object on each line")


def arrow_records(file: IO[bytes], name: str, source: Source, kind: str) -> Iterator[tuple[int, Any]]:
    import pyarrow
    import pyarrow.parquet

    named = named_fields(source)
    wanted = {normalized(part) for field in named or TEXT_FIELDS for part in (field, field.partition(".")[0])}

    def needed(columns: list[str]) -> list[str]:
        found = [column for column in columns if normalized(column) in wanted]
        if len(found) < max(len(set(named)), 1) or source.prompt is not None:
            return columns  # for the message, the choice or the prompt
        return found + [each for each in columns if named and each in BESIDE_THE_TEXT and each not in found]

    number = 0
    try:
        if kind == "parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            batches = table.iter_batches(256, columns=needed(table.schema_arrow.names), use_threads=False)
        elif _starts_with(file, b"ARROW1"):
            batches = map((table := pyarrow.ipc.open_file(file)).get_batch, range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            for record in batch.select(needed(batch.schema.names)).to_pylist():
                number += 1
                if any(
                    isinstance(value, str) and len(value) > MAX_RECORD_CHARACTERS for value in record.values()
                ):
                    raise too_large(f"{name}, row {number}")
                yield number, record
    except pyarrow.ArrowException as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"cannot read {name} as {kind}: {reason}. If it is damaged, fetch it again"
        ) from error


def _starts_with(file: IO[bytes], magic: bytes) -> bool:
    if not file.seekable():
        return False
    found = file.read(len(magic)) == magic
    file.seek(0)
    return found
