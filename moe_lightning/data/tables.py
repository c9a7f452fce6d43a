"""Reads CSV and TSV files as numbered records. Every cell is a string, exactly as written."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO

from moe_lightning.data import records
from moe_lightning.data.fields import NUMBER_OR_DATE, OBVIOUS_FIELDS, named_fields, plain
from moe_lightning.data.sources import Source, unescape
from moe_lightning.errors import SetupWarning, UserError

DELIMITERS = ",;\t|"
ONE_COLUMN = "\x1f"  # a delimiter that text does not hold, so that each row stays whole
HEADER_LINES = 10


@dataclass
class Header:
    line: int
    delimiter: str
    cells: list[str]


def table_records(file: IO[str], name: str, source: Source) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD_CHARACTERS))
    lines = _bounded_lines(file, name)
    top: list[str] = []
    for text in lines:
        top.append(text)
        if sum(not _is_blank(text) for text in top[-1000:]) >= HEADER_LINES:
            break
    if all(map(_is_blank, top)):
        return
    header = _find_header(top, name, source)
    columns = [cell.strip() for cell in header.cells]
    width = max(index for index, column in enumerate(columns, 1) if column)
    wanted = {plain(field) for field in named_fields(source) or OBVIOUS_FIELDS}
    if twice := [column for column in columns if plain(column) in wanted and columns.count(column) > 1]:
        raise UserError(f"{name}, line {header.line}: two columns are named {twice[0]!r}. Rename one")
    keys = [
        column if columns.count(column) == 1 else f"{column}#{i}"
        for i, column in enumerate(columns[:width], 1)
    ]
    for line, row in _rows(islice(chain(top, lines), header.line, None), name, header):
        if not any(cell.strip() for cell in row):
            if row:
                yield line, {}
        elif len(row) < width or any(cell.strip() for cell in row[width:]):
            raise UserError(
                f"{name}, line {line}: {len(row)} cells, but the header on line {header.line} has {width}. "
                "Put quotes round a cell that holds the delimiter or a line break, or set --data.delimiter"
            )
        elif row == header.cells and width > 1:
            _warn(f"left out line {line} of {name}, which repeats the header")
        else:
            yield line, dict(zip(keys, row, strict=False))


def _bounded_lines(file: IO[str], name: str) -> Iterator[str]:
    for number, text in enumerate(iter(lambda: file.readline(records.MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(text) > records.MAX_RECORD_CHARACTERS:
            raise records.too_large(f"{name}, line {number}")
        yield text


def _rows(lines: Iterable[str], name: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    # A header written as "id, text" shows that the space belongs to the delimiter.
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    reader = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=spaced)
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
            'Put quotes round the whole cell, and write a quote inside it as ""'
        ) from None


def _is_blank(line: str) -> bool:
    return not line.strip(f'{DELIMITERS}" \n')


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=delimiter), [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(top: list[str], name: str, source: Source) -> Header:
    """The first row, unless a later one names the text's column and only titles stand above it."""
    delimiters = unescape(source.delimiter) or DELIMITERS
    wanted = {plain(field) for field in named_fields(source) or OBVIOUS_FIELDS}
    rows = []
    for line, text in enumerate(top, 1):
        if not _is_blank(text):
            splits = [Header(line, mark, _cells(text, mark)) for mark in delimiters]
            rows.append(max(splits, key=lambda row: (_names(row, wanted), len(row.cells))))
    named = [row for row in rows if _names(row, wanted) and _only_titles_above(row, top)]
    header = max(named, key=lambda row: len(row.cells) > 1, default=rows[0])
    if header is not rows[0]:
        _warn(f"took line {header.line} of {name} as the header, and left out what stands above it")
    elif not named and not named_fields(source):
        _check_header(header, rows, name)
    if len(header.cells) == 1 and source.delimiter is None:
        header.delimiter = ONE_COLUMN
    return header


def _names(row: Header, wanted: set[str]) -> bool:
    return any(plain(cell).strip('"') in wanted for cell in row.cells)


def _only_titles_above(header: Header, top: list[str]) -> bool:
    """A title fills fewer cells than a header does. Otherwise `header` is a record that happens to say 'text'."""
    above = [_cells(text, header.delimiter) for text in top[: header.line - 1] if not _is_blank(text)]
    if len(header.cells) == 1:
        return len(above) <= 3 and all(" " in "".join(cells) or "=" in "".join(cells) for cells in above[:1])
    return all(_filled(cells) < _filled(header.cells) for cells in above)


def _check_header(header: Header, rows: list[Header], name: str) -> None:
    """Where no name vouches for the first row, make sure that it is neither a record nor a title."""
    cells = [cell.strip() for cell in header.cells if cell.strip()]
    if any(
        NUMBER_OR_DATE.fullmatch(cell) or len(cell.split()) > 4 or re.search(r"\w[.!]$", cell)
        for cell in cells
    ):
        problem = "does not look like a header"
    elif len(cells) == 1 and len({(row.delimiter, _filled(row.cells)) for row in rows[1:]}) == 1 < _filled(
        rows[1].cells
    ):
        problem = "has one cell, and the rows below have more"
    else:
        return
    raise UserError(
        f"{name}, line {header.line} {problem}. Name the text's column with --data.text_field "
        "(a title above the header is then left out), or add a header"
    )


def _warn(message: str) -> None:
    warnings.warn(message, SetupWarning, stacklevel=2)
