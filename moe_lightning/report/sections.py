"""A report is a list of sections. They hold plain text, which each renderer escapes in its own way."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

EMPTY_CELL = "–"

Row = Mapping[str, str | None]  # cells by their column's heading; None is a figure that does not exist


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    text_columns: Collection[int] = (0,)  # these are aligned left, and the columns of numbers right


def make_table(rows: Sequence[Row], text_columns: Collection[str] = ()) -> Table | None:
    """A table without the columns that no row fills. The first column always counts as text."""
    if not rows:
        return None
    header = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    cells = [[row[heading] or EMPTY_CELL for heading in header] for row in rows]
    named = [index for index, heading in enumerate(header) if heading in text_columns]
    return Table(header, cells, {0, *named})


@dataclass(frozen=True)
class Picture:
    description: str  # for readers who cannot see it
    png: bytes
    file: str = ""  # its name beside the report, which Markdown needs
    caption: str = ""  # pictures with captions are shown side by side


@dataclass(frozen=True)
class Sample:
    """Text that a model wrote."""

    caption: str
    text: str


@dataclass(frozen=True)
class Section:
    """Its parts are shown in this order. The terminal leaves out pictures, and only HTML shows samples."""

    heading: str = ""
    code: str = ""
    table: Table | None = None
    points: list[str] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    note: str = ""
    highlighted: bool = False
