"""Heat maps for TensorBoard. They are drawn at every validation, so by Pillow: matplotlib is far slower."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

BLUE_WHITE_RED = [(33, 102, 172), (146, 197, 222), (247, 247, 247), (244, 165, 130), (178, 24, 43)]
WHITE_GREEN = [(247, 252, 245), (161, 217, 155), (49, 163, 84), (0, 68, 27)]
NO_VALUE = (205, 205, 205)
# TensorBoard shrinks a picture to its card by dropping pixels, which breaks thin digits. So all is laid out
# in the card's own pixels, and a picture with more cells than those is drawn larger, lettering and all.
WIDTH, HEIGHT, FONT = 300, 200, 11
LEFT, TOP, RIGHT, BOTTOM = 36, 16, 6, 30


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
        self.zoom, self.image = zoom, Image.new("RGB", (zoom * size[0], zoom * size[1]), "white")

    def write(self, x: float, y: float, text: str, anchor: str = "mm", fill: str = "black") -> None:
        place = round(self.zoom * x), round(self.zoom * y)
        ImageDraw.Draw(self.image).text(place, text, fill, _font(self.zoom * FONT), anchor)

    def paste(self, cells: np.ndarray, x: int, y: int, width: int, height: int) -> None:
        size = self.zoom * width, self.zoom * height
        stretched = Image.fromarray(cells).resize(size, Image.Resampling.NEAREST)
        self.image.paste(stretched, (self.zoom * x, self.zoom * y))


def _draw(
    maps: np.ndarray,
    layers: Sequence[int],
    title: str,
    rows: Axis,
    columns: Axis,
    scale: Scale,
    caption: Callable[[float], str] | None = None,
) -> np.ndarray:
    """[panels, rows, columns] -> [height, width, RGB]. `layers` head the panels, if there are any."""
    count, heading, gap = len(maps), (FONT + 1) * bool(layers), 4

    def panel_size(across: int) -> tuple[int, int]:
        down = -(-count // across)
        return (WIDTH - LEFT - RIGHT) // across - gap, (HEIGHT - TOP - BOTTOM) // down - heading

    across = max(range(1, count + 1), key=lambda across: min(panel_size(across)))
    width, height = (max(2, side) for side in panel_size(across))
    sheet = Sheet(math.ceil(max(len(columns.labels) / width, len(rows.labels) / height)))
    sheet.write(WIDTH / 2, 7, title)
    room = 8 + 7 * len(str(columns.labels[-1]))
    for index, colours in enumerate(scale.paint(maps)):
        left, top = (
            LEFT + index % across * (width + gap),
            TOP + index // across * (height + heading) + heading,
        )
        sheet.paste(colours, left, top, width, height)
        if layers:
            sheet.write(left + width / 2, top - 6, f"{'layer ' * (width > 44)}{layers[index]}")
        for y, label in rows.ticks(height, FONT + 2) if index % across == 0 else ():
            sheet.write(left - 3, top + y, label, "rm")
        for x, label in columns.ticks(width, room) if index // across == (count - 1) // across else ():
            sheet.write(left + x, top + height + 7, label)
        cell = width / len(columns.labels), height / len(rows.labels)
        if caption and cell[0] >= 28 and cell[1] > FONT:
            for (row, column), value in np.ndenumerate(maps[index]):
                x, y = left + (column + 0.5) * cell[0], top + (row + 0.5) * cell[1]
                sheet.write(
                    x, y, caption(value), fill="white" if colours[row, column].mean() < 130 else "black"
                )

    name = Sheet(sheet.zoom, (HEIGHT, FONT + 2))
    name.write(HEIGHT / 2, FONT / 2, rows.name)
    sheet.image.paste(name.image.rotate(90, expand=True))
    sheet.write(LEFT, HEIGHT - 7, columns.name, "lm")
    ramp = np.interp(np.linspace(0, 1, 100), (0, 0.5, 1), scale.stops)
    sheet.paste(scale.paint(ramp[None]), 160, HEIGHT - 11, 100, 8)
    sheet.write(157, HEIGHT - 7, f"{scale.stops[0]:.3g}", "rm")
    sheet.write(263, HEIGHT - 7, f"{scale.stops[2]:.3g}", "lm")
    return np.asarray(sheet.image)


def _load_scale(load: np.ndarray) -> Scale:
    return Scale(BLUE_WHITE_RED, (0, 1, max(2, load.max())))


def _by_layer(
    maps: np.ndarray, layers: Sequence[int], title: str, scale: Scale, columns: Axis | None = None
) -> np.ndarray:
    experts = Axis("expert", range(maps.shape[1]))
    return _draw(maps, layers, title, experts, columns or experts, scale)


def usage_heat_map(shares: Sequence[Sequence[float]], layers: Sequence[int]) -> np.ndarray:
    """Layers by experts. TensorBoard re-bins its histograms to 30 buckets; here each expert has a cell."""
    experts = len(shares[0])
    load = np.array(shares) * experts
    title = "Share of assignments. Colour: load, 1 is even"
    axes = Axis("layer", layers), Axis("expert", range(experts))
    return _draw(load[None], (), title, *axes, _load_scale(load), lambda load: f"{load / experts:.0%}")


def usage_over_time(shares: np.ndarray, layers: Sequence[int], steps: Sequence[int]) -> np.ndarray:
    """`shares` is [layers, experts, steps]."""
    shown = np.linspace(0, len(steps) - 1, min(len(steps), 96)).round().astype(int)
    load = shares[..., shown] * shares.shape[1]
    columns = Axis("step", [steps[index] for index in shown])
    return _by_layer(load, layers, "Load at each probe, 1 is even", _load_scale(load), columns)


def co_activation_map(pairs: np.ndarray, layers: Sequence[int]) -> np.ndarray:
    """`pairs` is [layers, experts, experts]."""
    scale = Scale(WHITE_GREEN, (0, 0.5, 1))
    return _by_layer(pairs, layers, "Row's tokens that also chose the column", scale)


def similarity_map(cosines: np.ndarray, layers: Sequence[int]) -> np.ndarray:
    """`cosines` is [layers, experts, experts]."""
    return _by_layer(cosines, layers, "Cosine of two experts' outputs", Scale(BLUE_WHITE_RED, (-1, 0, 1)))
