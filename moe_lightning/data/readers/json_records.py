"""Reads JSON and JSON Lines files as numbered records, in constant memory."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from moe_lightning.data.readers import limits
from moe_lightning.errors import UserError

# A byte-order mark lies between records where files were joined with `cat`.
SPACE = re.compile("[ \t\n\ufeff]*")
COMMA_BEFORE_AN_OBJECT = re.compile(r"[ \t\n]*,[ \t\n]*(?=\{)")
# An error this close to the end of what has been read may only mean that the value goes on.
NEAR_THE_END = 16


class _JsonScanner:
    """Hands a file to Python's decoder a value at a time, and counts lines.

    ijson would spare us this, but it turns half of a character into "?", refuses NaN and names no line.
    """

    def __init__(self, file: IO[str], name: str, already_read: str) -> None:
        self.file = file
        self.name = name
        self.text = already_read
        self.position = 0
        self.line = 1
        self.decode = json.JSONDecoder().raw_decode

    def _read_more(self) -> bool:
        rest = self.text[self.position :]
        if len(rest) > limits.MAX_RECORD_CHARACTERS:
            raise limits.record_too_long(f"{self.name}, line {self.line}")
        # Growing by a factor keeps the repeated parsing of a long record linear.
        wanted = max(limits.CHUNK_CHARACTERS, 3 * len(rest))
        allowed = limits.MAX_RECORD_CHARACTERS + 1 - len(rest)
        more = self.file.read(min(wanted, allowed))
        if not more:
            return False
        self.text = rest + more
        self.position = 0
        return True

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """The next character that is not white space. It is empty at the end of the file."""
        while True:
            space = SPACE.match(self.text, self.position)
            assert space is not None
            self._move_to(space.end())
            if self.position < len(self.text):
                return self.text[self.position]
            if not self._read_more():
                return ""

    def skip(self, character: str) -> bool:
        """Moves past the next character if it is this one."""
        if self.peek() != character:
            return False
        self.position += 1
        return True

    def next_value(self) -> tuple[int, Any]:
        """The value that starts here, and its line."""
        while True:
            try:
                value, end = self.decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                is_cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.text) - NEAR_THE_END
                if not (is_cut_off and self._read_more()):
                    raise self.invalid(self._describe(error)) from None
            except (RecursionError, ValueError):
                raise self.invalid("nested too deeply, or a number is too long") from None
        line = self.line
        self._move_to(end)
        return line, value

    def _describe(self, error: json.JSONDecodeError) -> str:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        line = self.line + self.text.count("\n", self.position, error.pos)
        if line > self.line:
            reason += f", noticed on line {line}"
        return reason

    def whole_lines(self) -> Iterator[tuple[int, Any]]:
        """The fast path for JSON Lines: objects that fill a line each. All else is left to `next_value`."""
        text = self.text
        start = self.position
        values = []
        with suppress(RecursionError, ValueError):
            while True:
                line_end = text.find("\n", start)
                if line_end < 0 or text[start] != "{":
                    break
                value, end = self.decode(text, start)
                if end != line_end:
                    break
                values.append(value)
                start = line_end + 1
        numbered = enumerate(values, self.line)
        self.position = start
        self.line += len(values)
        return numbered

    def further_objects(self) -> list[tuple[int, Any]]:
        """The fast path for an array: the whole objects that follow a value."""
        text = self.text
        counted_to = self.position
        objects = []
        with suppress(RecursionError, ValueError):
            while comma := COMMA_BEFORE_AN_OBJECT.match(text, self.position):
                start = comma.end()
                value, self.position = self.decode(text, start)
                self.line += text.count("\n", counted_to, start)
                counted_to = start
                objects.append((self.line, value))
        self.line += text.count("\n", counted_to, self.position)
        return objects

    def invalid(self, reason: str) -> UserError:
        return UserError(
            f"{self.name}, line {self.line}: not valid JSON ({reason}). Fix or remove the record"
        )


def json_records(file: IO[str], name: str, already_read: str = "") -> Iterator[tuple[int, Any]]:
    """Values one after another, or in an array. The suffix does not tell which, as Dolma's .json.gz shows."""
    scanner = _JsonScanner(file, name, already_read)
    while scanner.peek():
        if not scanner.skip("["):
            yield scanner.next_value()
            scanner.peek()  # this moves to the start of the next line
            yield from scanner.whole_lines()
            continue
        while not scanner.skip("]"):
            yield scanner.next_value()
            yield from scanner.further_objects()
            if not scanner.peek():
                raise scanner.invalid("the file ends inside an array")
            if not scanner.skip(",") and scanner.peek() != "]":
                raise scanner.invalid("expected ',' or ']'")
        if scanner.peek():
            raise scanner.invalid("more follows the array; JSON Lines needs an object on each line")
