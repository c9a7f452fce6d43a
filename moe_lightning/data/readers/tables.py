"""Reads CSV and TSV files as numbered records. Every cell is a string, exactly as written."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO

from moe_lightning.data.readers import records
from moe_lightning.data.readers.fields import NUMBER_OR_DATE, TEXT_FIELDS, named_fields, normalized
from moe_lightning.data.sources.listing import Source, unescape
from moe_lightning.errors import UserError, warn

DELIMITERS = ",;\t|"
ONE_COLUMN = "\x1f"  # a delimiter that text does not hold, so that each row stays whole
HEADER_LINES = 10


@dataclass
class Header:
    line: int
    delimiter: str
    cells: list[str]
    spaced: bool = False  # as in "id, text", where the space belongs to the delimiter


def table_records(file: IO[str], name: str, source: Source) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD_CHARACTERS))
    lines = chain.from_iterable(_chunks(file, name))
    top, filled = [], 0
    for text in lines:
        top.append(text)
        if (filled := filled + (not _is_blank(text))) == HEADER_LINES:
            break
    if not filled:
        return
    header = _find_header(top, name, source)
    columns = [cell.strip() for cell in header.cells]
    width = _width(columns)
    wanted = {normalized(field) for field in named_fields(source) or TEXT_FIELDS}
    if twice := [column for column in columns if normalized(column) in wanted and columns.count(column) > 1]:
        raise UserError(f"{name}, line {header.line}: two columns are named {twice[0]!r}. Rename one")
    keys = [
        column if columns.count(column) == 1 else f"{column}#{i}"
        for i, column in enumerate(columns[:width], 1)
    ]
    # Tab-separated files are often written with no quoting at all.
    doubts_quotes = header.delimiter == "\t" and source.format is None and source.reading_rules > 1
    for line, row in _rows(islice(chain(top, lines), header.line, None), name, header, source.quoting):
        if not "".join(row).strip():
            if row:
                yield line, {}
        elif len(row) < width or any(map(str.strip, row[width:])):
            raise UserError(
                f"{name}, line {line}: {len(row)} cell(s), but the header on line {header.line} has {width}. "
                "Put quotes round a cell that holds the delimiter or a line break, or set --data.delimiter"
            )
        elif doubts_quotes and _swallowed_rows(row, header.delimiter):
            raise UserError(
                f"{name}, line {line}: a quoted cell runs over lines that look like rows. If quotes are "
                "plain text here, set --data.quoting=false, and if they enclose cells, --data.format=csv"
            )
        elif row == header.cells and width > 1:
            warn(f"left out rows of {name} that repeat its header")
        else:
            yield line, dict(zip(keys, row, strict=False))


def _swallowed_rows(row: list[str], delimiter: str) -> bool:
    """Whether the row spans several lines, each with as many cells as the whole."""
    lines = [line for line in delimiter.join(row).split("\n") if line]
    return len(lines) > 1 and all(line.count(delimiter) == len(row) - 1 for line in lines)


def _chunks(file: IO[str], name: str) -> Iterator[list[str]]:
    """Whole lines, many at a time, without ever reading one past the limit."""
    line = 1
    while text := file.read(records.CHUNK_CHARACTERS):
        rest = file.readline(records.MAX_RECORD_CHARACTERS + 1)
        text += rest
        # splitlines is the quicker, but it also breaks at form feeds and the like.
        other_breaks = any(mark in text for mark in "\v\f\x1c\x1d\x1e\x85\u2028\u2029")
        lines = io.StringIO(text).readlines() if other_breaks else text.splitlines(keepends=True)
        line += len(lines)
        if len(rest) > records.MAX_RECORD_CHARACTERS:
            raise records.too_large(f"{name}, line {line - 1}")
        yield lines


def _rows(lines: Iterable[str], name: str, header: Header, quoting: bool) -> Iterator[tuple[int, list[str]]]:
    quote = '"' if quoting else None
    reader = csv.reader(
        lines, delimiter=header.delimiter, quotechar=quote, skipinitialspace=header.spaced, strict=True
    )
    line = header.line + 1
    try:
        for row in reader:
            yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise records.too_large(f"{name}, line {line}") from None
        raise UserError(
            f"{name}, line {line}: a quoted cell does not end where it should. "
            "Fix it or, if this file's quotes are plain text, set --data.quoting=false"
        ) from None


def _is_blank(line: str) -> bool:
    return not line.strip(f'{DELIMITERS}" \n')


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=delimiter), [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _width(cells: list[str]) -> int:
    """A header's cells, without the empty ones that a spreadsheet may add at the right."""
    return max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _find_header(top: list[str], name: str, source: Source) -> Header:
    """The first row, unless a later one names the text's column and only titles stand above it."""
    delimiters = unescape(source.delimiter) or DELIMITERS
    asked = named_fields(source)
    wanted = {normalized(field) for field in asked or TEXT_FIELDS}
    rows = []
    for line, text in enumerate(top, 1):
        if not _is_blank(text):
            splits = [Header(line, mark, _cells(text, mark)) for mark in delimiters]
            rows.append(max(splits, key=lambda row: (_has_column(row, wanted), len(row.cells))))
    named = [row for row in rows if _has_column(row, wanted) and _only_titles_above(row, top, bool(asked))]
    header = max(named, key=lambda row: len(row.cells) > 1, default=rows[0])
    if header is not rows[0]:
        warn(f"took line {header.line} of {name} as the header, and left out what stands above it")
    elif not named and not asked and _may_be_no_header(rows):
        raise UserError(
            f"{name}, line {header.line} may be a title or a record rather than the header. Name the text's "
            "column with --data.text_field (a title above the header is then left out), or add a header"
        )
    if len(header.cells) == 1 and source.delimiter is None:
        header.delimiter = ONE_COLUMN
    pair = [_cells(top[row.line - 1], header.delimiter) for row in rows if row.line >= header.line][:2]
    header.spaced = len(header.cells) > 1 and all(
        cell.startswith(" ") for cells in pair for cell in cells[1:2]
    )
    return header


def _has_column(row: Header, wanted: set[str]) -> bool:
    return any(normalized(cell).strip('"') in wanted for cell in row.cells)


def _only_titles_above(header: Header, top: list[str], asked: bool) -> bool:
    """A title fills fewer cells than a header does. Otherwise `header` is a record that reads 'text'."""
    above = [_cells(text, header.delimiter) for text in top[: header.line - 1] if not _is_blank(text)]
    if len(header.cells) == 1:  # with one column, only the wording tells a title from a header
        return asked or not above or (len(above) <= 3 and not above[0][0].isidentifier())
    return all(_filled(cells) < _filled(header.cells) for cells in above)


def _may_be_no_header(rows: list[Header]) -> bool:
    """Whether a first row without a known column name looks like a title or a record."""
    cells = [cell.strip() for cell in rows[0].cells if cell.strip()]
    if len(cells) == 1 and any(_filled(row.cells) > _width(rows[0].cells) for row in rows[1:2]):
        return True
    if len(rows[0].cells) == 1 and (
        not cells[0].isidentifier() or any(_has_column(row, set(TEXT_FIELDS)) for row in rows)
    ):
        return True
    return any(NUMBER_OR_DATE.fullmatch(cell) or re.search(r"\w[.!]$|(\s+\S+){4}", cell) for cell in cells)
