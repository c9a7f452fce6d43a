"""Heat maps for TensorBoard. They are drawn at every validation, so by Pillow: matplotlib is far slower."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

BLUE_WHITE_RED = [(33, 102, 172), (146, 197, 222), (247, 247, 247), (244, 165, 130), (178, 24, 43)]
WHITE_GREEN = [(247, 252, 245), (161, 217, 155), (49, 163, 84), (0, 68, 27)]
NO_VALUE = (205, 205, 205)
# TensorBoard shrinks a picture to its card by dropping pixels, which breaks thin digits. So all is laid out
# in the card's own pixels, and a picture with more cells than those is drawn larger, lettering and all.
WIDTH, HEIGHT, FONT = 300, 200, 11
LEFT, TOP, RIGHT, BOTTOM = 36, 16, 6, 30
GAP = 4  # between panels


class Scale(NamedTuple):
    """`stops` are the values at the bottom, in the middle and at the top of the colours."""

    colours: Sequence[tuple[int, int, int]]
    stops: tuple[float, float, float]

    def paint(self, values: np.ndarray) -> np.ndarray:
        """[...] -> [..., RGB]"""
        place = np.interp(values, self.stops, (0, 0.5, 1))
        anchors = np.linspace(0, 1, len(self.colours))
        rgb = np.stack([np.interp(place, anchors, channel) for channel in np.transpose(self.colours)], -1)
        return np.where(np.isnan(rgb), NO_VALUE, rgb).astype(np.uint8)


class Axis(NamedTuple):
    name: str
    labels: Sequence[int]

    def ticks(self, length: float, room: float) -> list[tuple[float, str]]:
        """The middles of cells that are at least `room` apart, with their labels."""
        cell = length / len(self.labels)
        stride = 2 ** max(0, math.ceil(math.log2(room / cell)))
        return [((i + 0.5) * cell, str(label)) for i, label in enumerate(self.labels) if i % stride == 0]


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


class Sheet:
    """Places and sizes are in the card's pixels."""

    def __init__(self, zoom: int, size: tuple[int, int] = (WIDTH, HEIGHT)) -> None:
        self.zoom = zoom
        self.image = Image.new("RGB", (zoom * size[0], zoom * size[1]), "white")

    def write(self, x: float, y: float, text: str, anchor: str = "mm", fill: str = "black") -> None:
        place = round(self.zoom * x), round(self.zoom * y)
        ImageDraw.Draw(self.image).text(place, text, fill, _font(self.zoom * FONT), anchor)

    def paste(self, cells: np.ndarray, x: int, y: int, width: int, height: int) -> None:
        size = self.zoom * width, self.zoom * height
        stretched = Image.fromarray(cells).resize(size, Image.Resampling.NEAREST)
        self.image.paste(stretched, (self.zoom * x, self.zoom * y))


def _panel_size(panels: int, across: int, heading: int) -> tuple[int, int]:
    down = math.ceil(panels / across)
    return (WIDTH - LEFT - RIGHT) // across - GAP, (HEIGHT - TOP - BOTTOM) // down - heading


def _draw(
    maps: np.ndarray,
    layers: Sequence[int],
    title: str,
    rows: Axis,
    columns: Axis,
    scale: Scale,
    captions: Sequence[Sequence[str]] = (),
) -> np.ndarray:
    """[panels, rows, columns] -> [height, width, RGB].

    `layers` head the panels, if there are any. `captions` are written into the cells, if they have room.
    """
    panels = len(maps)
    heading = FONT + 1 if layers else 0
    across = max(range(1, panels + 1), key=lambda across: min(_panel_size(panels, across, heading)))
    width, height = (max(2, side) for side in _panel_size(panels, across, heading))
    sheet = Sheet(math.ceil(max(len(columns.labels) / width, len(rows.labels) / height)))
    sheet.write(WIDTH / 2, 7, title)
    label_width = 8 + 7 * len(str(columns.labels[-1]))
    for index, colours in enumerate(scale.paint(maps)):
        down, along = divmod(index, across)
        left = LEFT + along * (width + GAP)
        top = TOP + down * (height + heading) + heading
        sheet.paste(colours, left, top, width, height)
        if layers:
            name = f"layer {layers[index]}" if width > 44 else str(layers[index])
            sheet.write(left + width / 2, top - 6, name)
        if along == 0:
            for y, label in rows.ticks(height, FONT + 2):
                sheet.write(left - 3, top + y, label, "rm")
        if down == (panels - 1) // across:
            for x, label in columns.ticks(width, label_width):
                sheet.write(left + x, top + height + 7, label)
        _write_captions(sheet, captions, colours, (left, top, width, height))
    _write_legend(sheet, rows, columns, scale)
    return np.asarray(sheet.image)


def _write_captions(
    sheet: Sheet, captions: Sequence[Sequence[str]], colours: np.ndarray, panel: tuple[int, int, int, int]
) -> None:
    left, top, width, height = panel
    cell_width = width / colours.shape[1]
    cell_height = height / colours.shape[0]
    if cell_width < 28 or cell_height <= FONT:
        return
    for row, texts in enumerate(captions):
        for column, text in enumerate(texts):
            ink = "white" if colours[row, column].mean() < 130 else "black"
            sheet.write(left + (column + 0.5) * cell_width, top + (row + 0.5) * cell_height, text, fill=ink)


def _write_legend(sheet: Sheet, rows: Axis, columns: Axis, scale: Scale) -> None:
    """The names of the axes, and the colours with their range."""
    name = Sheet(sheet.zoom, (HEIGHT, FONT + 2))
    name.write(HEIGHT / 2, FONT / 2, rows.name)
    sheet.image.paste(name.image.rotate(90, expand=True))
    sheet.write(LEFT, HEIGHT - 7, columns.name, "lm")
    ramp = np.interp(np.linspace(0, 1, 100), (0, 0.5, 1), scale.stops)
    sheet.paste(scale.paint(ramp[None]), 160, HEIGHT - 11, 100, 8)
    sheet.write(157, HEIGHT - 7, f"{scale.stops[0]:.3g}", "rm")
    sheet.write(263, HEIGHT - 7, f"{scale.stops[2]:.3g}", "lm")


def _stack(maps: Sequence[ArrayLike]) -> np.ndarray:
    """One array for all layers. A layer with fewer experts is padded with NaN, which is drawn grey."""
    arrays = [np.asarray(each, dtype=float) for each in maps]
    shape = np.max([each.shape for each in arrays], axis=0)
    padded = []
    for each in arrays:
        missing = [(0, length) for length in shape - each.shape]
        padded.append(np.pad(each, missing, constant_values=np.nan))
    return np.stack(padded)


def _load_scale(load: np.ndarray) -> Scale:
    return Scale(BLUE_WHITE_RED, (0, 1, max(2, np.nanmax(load))))


def _by_layer(
    maps: np.ndarray, layers: Sequence[int], title: str, scale: Scale, columns: Axis | None = None
) -> np.ndarray:
    experts = Axis("expert", range(maps.shape[1]))
    return _draw(maps, layers, title, experts, columns or experts, scale)


def usage_heat_map(shares: Sequence[Sequence[float]], layers: Sequence[int]) -> np.ndarray:
    """Layers by experts. TensorBoard re-bins its histograms to 30 buckets; here each expert has a cell."""
    load = _stack([np.array(row) * len(row) for row in shares])
    title = "Share of assignments. Colour: load, 1 is even"
    rows = Axis("layer", layers)
    columns = Axis("expert", range(load.shape[1]))
    captions = [[f"{share:.0%}" for share in row] for row in shares]
    return _draw(load[None], (), title, rows, columns, _load_scale(load), captions)


def usage_over_time(shares: Sequence[np.ndarray], layers: Sequence[int], steps: Sequence[int]) -> np.ndarray:
    """`shares` has an [experts, steps] for each layer."""
    shown = np.linspace(0, len(steps) - 1, min(len(steps), 96)).round().astype(int)
    load = _stack([each[:, shown] * len(each) for each in shares])
    columns = Axis("step", [steps[index] for index in shown])
    return _by_layer(load, layers, "Load at each probe, 1 is even", _load_scale(load), columns)


def co_activation_map(pairs: Sequence[np.ndarray], layers: Sequence[int]) -> np.ndarray:
    """`pairs` has an [experts, experts] for each layer."""
    scale = Scale(WHITE_GREEN, (0, 0.5, 1))
    return _by_layer(_stack(pairs), layers, "Row's tokens that also chose the column", scale)


def similarity_map(cosines: Sequence[np.ndarray], layers: Sequence[int]) -> np.ndarray:
    """`cosines` has an [experts, experts] for each layer."""
    scale = Scale(BLUE_WHITE_RED, (-1, 0, 1))
    return _by_layer(_stack(cosines), layers, "Cosine of two experts' outputs", scale)
