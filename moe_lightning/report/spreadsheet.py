"""CSV files in which text stays text when a spreadsheet opens them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What a spreadsheet would run, or turn into a number, a date or a truth value.
NOT_TEXT = re.compile(
    rf"\s*([-=+@'#＝＋－＠].*|true|false|(?=.*\d)([\d\s.,:/%$€£()e+-]|{MONTH}|[ap]m)+)",
    re.IGNORECASE | re.DOTALL,
)
BYTE_ORDER_MARK = "\ufeff"  # without it, Excel does not read a file as UTF-8


def as_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for something else."""
    return f"'{text}" if NOT_TEXT.fullmatch(text) else text


def from_text(cell: str) -> str:
    """Undo `as_text`."""
    if cell.startswith("'") and NOT_TEXT.fullmatch(cell[1:]):
        return cell[1:]
    return cell


def as_cell(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return json.dumps(value, ensure_ascii=False)
    return as_text(value) if isinstance(value, str) else value


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(as_text, columns))
    for row in rows:
        writer.writerow(as_cell(row.get(column)) for column in columns)
    return BYTE_ORDER_MARK + text.getvalue()
