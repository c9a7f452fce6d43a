"""Shows sections as one HTML page that needs no other file, and in which users' text stays text."""

import base64
from collections.abc import Sequence

import jinja2

from moe_lightning.report.latex import latex_table
from moe_lightning.report.sections import EMPTY_CELL, IntervalChart, Section, Table

PHONE_CHARACTERS = 38  # that fit across a phone in a table
CHART_MARGIN = 0.03  # of a chart's range, on each side, so that no mark is cut


def html_page(title: str, sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("moe_lightning.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(data_url=data_url, latex=latex_table, is_wide=is_wide, place=place)
    return environment.get_template("page.html").render(title=title, sections=sections, empty_cell=EMPTY_CELL)


def data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def is_wide(table: Table) -> bool:
    """Whether a phone must show each of its rows as a block."""
    columns = zip(table.header, *table.rows, strict=True)
    return sum(2 + max(map(len, column)) for column in columns) > PHONE_CHARACTERS


def place(value: float, chart: IntervalChart) -> float:
    """Where `value` lies on the chart's axis, in percent of its width."""
    values = [0.0]
    for estimate in chart.estimates:
        if estimate.mean is not None:
            values += [estimate.mean, *(estimate.interval or ()), *estimate.samples]
    span = max(values) - min(values)
    if span == 0:
        return 50.0
    share = (value - min(values)) / span
    return round(100 * (share + CHART_MARGIN) / (1 + 2 * CHART_MARGIN), 2)
