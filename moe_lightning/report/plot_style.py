"""The colours, labels and fonts that all plots of a report share."""

import io
from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import cycle
from typing import Any, Literal

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font

# Okabe and Ito's palette, whose colours stay distinct for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31", "#7b3294")
# Each kind of line is used with all colours before the next.
LINES: tuple[Literal["-", "--", "-."], ...] = ("-", "--", "-.")
BASELINE_COLOUR = "#333333"
DEFAULT_FONT = "DejaVu Sans"
LOSS_LABEL = "validation loss (nats per token)"


class PlotStyle:
    """A colour, a kind of line and a label for each name, and the fonts that the labels need.

    A name that no installed font can spell is labelled with `noun` and a number, as in "arm 2".
    """

    def __init__(self, names: Iterable[str], baseline: str, noun: str) -> None:
        names = list(names)
        others = [name for name in names if name != baseline]
        self.colours = dict(zip(others, cycle(COLOURS)))
        self.colours[baseline] = BASELINE_COLOUR
        self.lines = {name: LINES[index // len(COLOURS) % len(LINES)] for index, name in enumerate(others)}
        self.lines[baseline] = LINES[0]
        self.fonts, missing = find_fonts("".join(names))
        self.labels = {}
        for number, name in enumerate(names, 1):
            self.labels[name] = name if missing.isdisjoint(name) else f"{noun} {number}"

    @property
    def note(self) -> str:
        """The sentence that explains the numbered labels, if there are any."""
        numbered = [f"{label} is {name}" for name, label in self.labels.items() if label != name]
        if not numbered:
            return ""
        return f"No font here has all their characters, so in the pictures {', '.join(numbered)}."

    def applied(self, parse_math: bool = False) -> AbstractContextManager[None]:
        """Draw and save within this. With `parse_math`, the caller must escape dollar signs in names."""
        settings: Any = {
            "font.family": self.fonts,
            "text.parse_math": parse_math,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.grid": True,
            "grid.alpha": 0.25,
            "axes.titlesize": 11,
            "pdf.fonttype": 42,  # TrueType, because publishers refuse the default, Type 3
        }
        return matplotlib.rc_context(settings)


def find_fonts(text: str) -> tuple[list[str], set[str]]:
    """The font families that `text` needs, and the characters that no installed font has."""
    families = [DEFAULT_FONT]
    missing = set(text) - characters_in(font_manager.findfont(DEFAULT_FONT))
    for font in font_manager.fontManager.ttflist:
        if not missing:
            break
        # The font "Last Resort" has a placeholder for every character.
        if font.style != "normal" or font.weight != 400 or "Last Resort" in font.name:
            continue
        found = missing & characters_in(font.fname)
        if found:
            families.append(font.name)
            missing -= found
    return families, missing


def characters_in(font_file: str) -> set[str]:
    try:
        return set(map(chr, FT2Font(font_file).get_charmap()))
    except (OSError, RuntimeError):  # matplotlib's cache still lists fonts that have been removed
        return set()


def figure_bytes(figure: Figure, file_format: str = "png") -> bytes:
    metadata = {"CreationDate": None} if file_format == "pdf" else None  # so that a rerun changes no file
    file = io.BytesIO()
    figure.savefig(file, format=file_format, metadata=metadata)
    return file.getvalue()
