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
    narrow_png: bytes = b""  # the same, laid out for a phone


@dataclass(frozen=True)
class Estimate:
    """A row of an `IntervalChart`. Without a mean nothing is drawn, and `words` say why."""

    label: str
    mean: float | None
    interval: Sequence[float] | None
    words: str  # its verdict and its figures, beside the label
    samples: Sequence[float] = ()  # such as the value of each seed
    remark: str = ""
    sentence: str = ""  # what Markdown and the terminal say in place of the row


@dataclass(frozen=True)
class IntervalChart:
    """Estimates on one axis through zero. A page draws it in HTML, so its lettering fits any width."""

    title: str
    estimates: Sequence[Estimate]
    below: str = "better"  # what the left of zero means
    above: str = "worse"


@dataclass(frozen=True)
class Command:
    """What to type to see more."""

    purpose: str
    text: str
    link: str = ""  # the relative URL of the page that it writes, if that exists already


@dataclass(frozen=True)
class Entry:
    """Something with a name, and the commands that lead to it."""

    name: str
    text: str
    commands: Sequence[Command] = ()


@dataclass(frozen=True)
class Cell:
    colour: str  # as CSS writes it
    text: str  # shown if the row has few cells
    title: str  # shown under the pointer


@dataclass(frozen=True)
class HeatMap:
    caption: str
    rows: Mapping[str, Sequence[Cell]]  # by their labels
    note: str = ""


@dataclass(frozen=True)
class Sample:
    """Text that a model wrote."""

    caption: str
    text: str


@dataclass(frozen=True)
class Section:
    """Its parts are shown in this order.

    The terminal leaves out pictures and terms, and only HTML shows heat maps and samples.
    """

    heading: str = ""
    lead: str = ""  # the answer, in a sentence or two
    charts: list[IntervalChart] = field(default_factory=list)
    code: str = ""
    table: Table | None = None
    points: list[str] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    heat_maps: list[HeatMap] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    note: str = ""
    terms: Mapping[str, str] = field(default_factory=dict)  # what each means
    highlighted: bool = False

    @property
    def statements(self) -> list[str]:
        """The charts in sentences, and then the points."""
        estimates = [estimate for chart in self.charts for estimate in chart.estimates]
        return [*(estimate.sentence for estimate in estimates if estimate.sentence), *self.points]
