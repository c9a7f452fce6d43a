"""Lays a plot out twice: with its panels side by side, and one below the other for a phone.

A wide picture that is shrunk to a phone's width has lettering of 5 pixels, so a page holds both.
"""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

from moe_lightning.report.plot_style import figure_bytes
from moe_lightning.report.sections import Picture

CHARACTERS_PER_INCH = 11  # of the plots' lettering, with some room for wide letters
LEGEND_HANDLE = 7  # the room for a legend's line and its gaps, in characters
LEGEND_LINE_HEIGHT = 0.21  # inches


def wrap_name(text: str, width: int) -> str:
    """Lines end at a space or after an underscore, where they can."""
    if len(text) <= width:
        return text
    return textwrap.fill(text.replace("_", "_ "), width).replace("_ ", "_")


@dataclass(frozen=True)
class Layout:
    width: float  # inches
    dpi: int
    columns: int  # the most panels in a row
    tallest_panel: float  # inches

    @property
    def is_narrow(self) -> bool:
        return self.columns == 1

    @property
    def characters(self) -> int:
        """How many fit into a line."""
        return int(CHARACTERS_PER_INCH * self.width)

    def figure(self, height: float) -> Figure:
        return Figure(figsize=(self.width, height), dpi=self.dpi, layout="constrained")

    def panels(self, count: int, height: float, sharey: bool = False) -> tuple[Figure, list[Axes]]:
        """A figure of `count` panels, each `height` inches high."""
        columns = min(count, self.columns)
        rows = math.ceil(count / columns)
        figure = self.figure(rows * min(height, self.tallest_panel))
        grid = list(figure.subplots(rows, columns, sharey=sharey, squeeze=False).flat)
        for unused in grid[count:]:
            unused.remove()
        return figure, grid[:count]

    def wrap(self, text: str, panels: int = 1) -> str:
        """Break a title or a label into lines that fit one of so many panels."""
        return wrap_name(text, self.characters // min(panels, self.columns) - LEGEND_HANDLE)

    def legend(self, figure: FigureBase, handles: Sequence[Artist], labels: Sequence[str]) -> None:
        """A legend above the panels, in as many columns as fit. A whole figure grows by its height."""
        wrapped = [self.wrap(label) for label in labels]
        columns, height = self.legend_size(labels)
        figure.legend(handles, wrapped, loc="outside upper center", ncols=columns, frameon=False)
        if isinstance(figure, Figure):
            figure.set_figheight(figure.get_figheight() + height)

    def legend_size(self, labels: Sequence[str]) -> tuple[int, float]:
        """Its columns, and its height in inches."""
        if sum(len(label) + LEGEND_HANDLE for label in labels) <= self.characters:
            return len(labels), LEGEND_LINE_HEIGHT
        lines = [line for label in labels for line in self.wrap(label).splitlines()]
        columns = max(1, min(len(labels), self.characters // (max(map(len, lines)) + LEGEND_HANDLE)))
        return columns, LEGEND_LINE_HEIGHT * math.ceil(len(lines) / columns)


WIDE = Layout(width=10, dpi=110, columns=3, tallest_panel=math.inf)
NARROW = Layout(width=3.8, dpi=190, columns=1, tallest_panel=2.8)  # about two pixels to each of a phone's


def draw_picture(description: str, draw: Callable[[Layout], Figure], file: str = "") -> Picture:
    """Call it within `PlotStyle.applied()`."""
    return Picture(description, figure_bytes(draw(WIDE)), file, narrow_png=figure_bytes(draw(NARROW)))
