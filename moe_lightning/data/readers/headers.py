"""Finds a table's header and its delimiter among its first lines."""

import csv
import re
from dataclasses import dataclass

from moe_lightning.data.readers.fields import NUMBER_OR_DATE, USUAL_TEXT_FIELDS, named_fields, normalized
from moe_lightning.data.sources.source import Source, unescape
from moe_lightning.errors import UserError, warn

USUAL_DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # text does not hold this character, so each row of a single column stays whole
LIKE_A_SENTENCE = re.compile(r"\w[.!]$|(\s+\S+){4}")
MAX_TITLE_LINES = 3


@dataclass
class Row:
    """A line of a table, as one delimiter splits it."""

    line: int
    delimiter: str
    cells: list[str]
    space_after_delimiter: bool = False  # as in "id, text"


def wanted_columns(source: Source) -> set[str]:
    """The names, normalized, that a column with the text may have."""
    return {normalized(field) for field in named_fields(source) or USUAL_TEXT_FIELDS}


def is_blank(line: str) -> bool:
    return not line.strip(f'{USUAL_DELIMITERS}" \n')


def used_width(cells: list[str]) -> int:
    """The number of cells, without the empty ones that a spreadsheet may add at the right."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def find_header(top: list[str], name: str, source: Source) -> Row:
    """The first row, unless a later one names the text's column and only titles stand above it."""
    delimiters = USUAL_DELIMITERS if source.delimiter is None else unescape(source.delimiter)
    is_named = bool(named_fields(source))
    wanted = wanted_columns(source)
    rows = []
    for line, text in enumerate(top, 1):
        if not is_blank(text):
            readings = [Row(line, delimiter, _cells(text, delimiter)) for delimiter in delimiters]
            rows.append(max(readings, key=lambda row: (_has_column(row, wanted), len(row.cells))))

    candidates = [row for row in rows if _has_column(row, wanted) and _only_titles_above(row, top, is_named)]
    header = max(candidates, key=lambda row: len(row.cells) > 1, default=rows[0])
    if header is not rows[0]:
        warn(f"took line {header.line} of {name} as the header, and left out what stands above it")
    elif not candidates and not is_named and _may_have_no_header(rows):
        raise UserError(
            f"{name}, line {header.line} may be a title or a record rather than the header. Name the text's "
            "column with --data.text_field (a title above the header is then left out), or add a header"
        )

    if len(header.cells) > 1:
        is_header_spaced = header.cells[1].startswith(" ")
        header.space_after_delimiter = is_header_spaced and _are_spaced(top[header.line :], header.delimiter)
    elif source.delimiter is None:
        header.delimiter = NO_DELIMITER
    return header


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=delimiter), [])


def _are_spaced(lines: list[str], delimiter: str) -> bool:
    """The first row decides whose second cell is not quoted, since a quote often has no space before it."""
    quotes_above = 0
    for line in lines:
        cells = _cells(line, delimiter)
        starts_row = quotes_above % 2 == 0
        quotes_above += line.count('"')
        if starts_row and not is_blank(line) and len(cells) > 1 and f'{delimiter}"' not in line:
            return cells[1].startswith(" ")
    return False


def _filled_cells(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _has_column(row: Row, wanted: set[str]) -> bool:
    return any(normalized(cell).strip('"') in wanted for cell in row.cells)


def _only_titles_above(header: Row, top: list[str], is_named: bool) -> bool:
    """A title fills fewer cells than a header does. Otherwise `header` is a record that reads 'text'."""
    above = [_cells(text, header.delimiter) for text in top[: header.line - 1] if not is_blank(text)]
    if len(header.cells) > 1:
        return all(len(_filled_cells(cells)) < len(_filled_cells(header.cells)) for cells in above)
    if is_named or not above:
        return True
    # With one column, only the wording tells a title from a header.
    first_cell = above[0][0]
    return len(above) <= MAX_TITLE_LINES and not first_cell.isidentifier()


def _may_have_no_header(rows: list[Row]) -> bool:
    """Whether a first row without a known column name looks like a title or a record."""
    first = rows[0]
    cells = _filled_cells(first.cells)
    if len(cells) == 1 and len(rows) > 1 and len(_filled_cells(rows[1].cells)) > used_width(first.cells):
        return True
    if len(first.cells) == 1:
        if not cells[0].isidentifier():
            return True
        if any(_has_column(row, set(USUAL_TEXT_FIELDS)) for row in rows):
            return True
    return any(NUMBER_OR_DATE.fullmatch(cell) or LIKE_A_SENTENCE.search(cell) for cell in cells)
