"""Reads CSV and TSV files as numbered records. Every cell is a string, exactly as written."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO

from moe_lightning.data.readers import limits
from moe_lightning.data.readers.fields import NUMBER_OR_DATE, normalized
from moe_lightning.data.readers.headers import Row, find_header, is_blank, used_width, wanted_columns
from moe_lightning.data.sources.source import Source
from moe_lightning.errors import UserError, warn

LINES_SEARCHED_FOR_HEADER = 10
OTHER_LINE_BREAKS = "\v\f\x1c\x1d\x1e\x85\u2028\u2029"


def table_records(file: IO[str], name: str, source: Source) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD_CHARACTERS))
    lines = chain.from_iterable(_line_batches(file, name))
    top = _top_lines(lines)
    if all(is_blank(text) for text in top):
        return
    if top[0].startswith("```"):
        raise UserError(
            f"{name} starts with Markdown's code fence. Remove that line, and the one that closes it"
        )
    header = find_header(top, name, source)
    keys = _column_keys(header, name, source)
    width = len(keys)
    # Tab-separated files are often written with no quoting at all.
    doubts_quotes = header.delimiter == "\t" and source.format is None
    below_header = islice(chain(top, lines), header.line, None)
    for line, row in _rows(below_header, name, header, source.quoting):
        if not "".join(row).strip():
            if row:  # a row of empty cells is an empty document, and a blank line is nothing
                yield line, {}
        elif len(row) < width or any(map(str.strip, row[width:])):
            raise UserError(
                f"{name}, line {line}: {len(row)} cell(s), but the header on line {header.line} has {width}. "
                "Put quotes round a cell that holds the delimiter or a line break, or set --data.delimiter"
            )
        elif doubts_quotes and _looks_like_several_rows(row, header.delimiter):
            raise UserError(
                f"{name}, line {line}: a quoted cell runs over lines that look like rows. If quotes are "
                "plain text here, set --data.quoting=false, and if they enclose cells, --data.format=csv"
            )
        elif row == header.cells and width > 1:
            warn(f"left out rows of {name} that repeat its header")
        else:
            yield line, dict(zip(keys, row, strict=False))


def _top_lines(lines: Iterator[str]) -> list[str]:
    top = []
    not_blank = 0
    for text in lines:
        top.append(text)
        if not is_blank(text):
            not_blank += 1
        if not_blank == LINES_SEARCHED_FOR_HEADER:
            break
    return top


def _column_keys(header: Row, name: str, source: Source) -> list[str]:
    """The columns' names. Those that occur twice are numbered, unless they would hold the text."""
    columns = [cell.strip() for cell in header.cells]
    wanted = wanted_columns(source)
    keys = []
    for number, column in enumerate(columns[: used_width(columns)], 1):
        if columns.count(column) == 1:
            keys.append(column)
        elif normalized(column) in wanted:
            raise UserError(f"{name}, line {header.line}: two columns are named {column!r}. Rename one")
        else:
            keys.append(f"{column}#{number}")
    return keys


def _looks_like_several_rows(row: list[str], delimiter: str) -> bool:
    """Whether the row spans several lines that each have as many cells as the whole, and start alike."""
    lines = [line for line in delimiter.join(row).split("\n") if line]
    if len(lines) < 2 or any(line.count(delimiter) != len(row) - 1 for line in lines):
        return False
    if any('"' in cell and "\n" in cell for cell in row):  # it was doubled, as only a writer of quotes does
        return False
    first, *later = [_kind_of_cell(line.partition(delimiter)[0]) for line in lines]
    return first in later


def _kind_of_cell(cell: str) -> str:
    if not cell.strip():
        return "blank"
    return "number" if NUMBER_OR_DATE.fullmatch(cell) else "text"


def _line_batches(file: IO[str], name: str) -> Iterator[list[str]]:
    """Whole lines, many at a time. No line is read beyond the limit for a record."""
    lines_read = 0
    while text := file.read(limits.CHUNK_CHARACTERS):
        rest_of_line = file.readline(limits.MAX_RECORD_CHARACTERS + 1)
        text += rest_of_line
        if any(character in text for character in OTHER_LINE_BREAKS):
            lines = io.StringIO(text).readlines()
        else:  # this is quicker, but it would also break at form feeds and the like
            lines = text.splitlines(keepends=True)
        lines_read += len(lines)
        if len(rest_of_line) > limits.MAX_RECORD_CHARACTERS:
            raise limits.record_too_long(f"{name}, line {lines_read}")
        yield lines


def _rows(lines: Iterable[str], name: str, header: Row, quoting: bool) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, with the line on which it starts."""
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        quotechar='"' if quoting else None,
        skipinitialspace=header.space_after_delimiter,
        strict=True,
    )
    line = header.line + 1
    try:
        for row in reader:
            yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.record_too_long(f"{name}, line {line}") from None
        raise UserError(
            f"{name}, line {line}: a quoted cell does not end where it should. "
            "Fix it or, if this file's quotes are plain text, set --data.quoting=false"
        ) from None
