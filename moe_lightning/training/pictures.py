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
LEFT, TOP, BOTTOM, LEGEND = 46, 24, 44, 84  # margins in pixels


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
    cell: int  # pixels

    @classmethod
    def fitting(cls, name: str, labels: Sequence[int], pixels: int, largest_cell: int = 1000) -> "Axis":
        return cls(name, labels, min(largest_cell, max(2, pixels // len(labels))))

    @property
    def pixels(self) -> int:
        return self.cell * len(self.labels)

    def ticks(self, room: int) -> list[tuple[float, str]]:
        """The middles of cells that are at least `room` pixels apart, with their labels."""
        stride = 2 ** max(0, math.ceil(math.log2(room / self.cell)))
        return [((i + 0.5) * self.cell, str(label)) for i, label in enumerate(self.labels) if i % stride == 0]


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def _write(image: Image.Image, x: float, y: float, text: str, size: int = 13, fill: str = "black") -> None:
    ImageDraw.Draw(image).text((round(x), round(y)), text, fill, _font(size), anchor="mm")


def _panel(
    values: np.ndarray,
    title: str,
    rows: Axis,
    columns: Axis,
    scale: Scale,
    caption: Callable[[float], str] | None,
) -> Image.Image:
    image = Image.new("RGB", (LEFT + columns.pixels + 10, TOP + rows.pixels + BOTTOM), "white")
    colours = scale.paint(values)
    image.paste(Image.fromarray(colours.repeat(rows.cell, 0).repeat(columns.cell, 1)), (LEFT, TOP))
    _write(image, LEFT + columns.pixels / 2, TOP / 2, title, 14)
    for y, label in rows.ticks(18):
        _write(image, LEFT - 14, TOP + y, label)
    for x, label in columns.ticks(10 + 8 * len(str(columns.labels[-1]))):
        _write(image, LEFT + x, TOP + rows.pixels + 11, label)
    _write(image, LEFT + columns.pixels / 2, TOP + rows.pixels + 29, columns.name)
    name = Image.new("RGB", (50, 16), "white")
    _write(name, 25, 8, rows.name)
    image.paste(name.rotate(90, expand=True), (2, TOP + rows.pixels // 2 - 25))
    if caption and columns.cell >= 32 and rows.cell >= 18:
        for (row, column), value in np.ndenumerate(values):
            x, y = LEFT + (column + 0.5) * columns.cell, TOP + (row + 0.5) * rows.cell
            _write(
                image, x, y, caption(value), fill="white" if colours[row, column].mean() < 130 else "black"
            )
    return image


def _sheet(panels: Sequence[Image.Image], title: str, scale: Scale) -> np.ndarray:
    """[height, width, RGB]: the panels in a grid, with their legend beside them."""
    across = math.ceil(math.sqrt(len(panels)))
    width, height = panels[0].size
    sheet = Image.new("RGB", (across * width + LEGEND, 32 + height * -(-len(panels) // across)), "white")
    _write(sheet, sheet.width / 2, 17, title, 16)
    for index, panel in enumerate(panels):
        sheet.paste(panel, (index % across * width, 32 + index // across * height))
    left, top, tall = across * width + 8, 32 + TOP, height - TOP - BOTTOM
    ramp = np.interp(np.linspace(1, 0, tall), (0, 0.5, 1), scale.stops)
    sheet.paste(Image.fromarray(scale.paint(ramp[:, None].repeat(14, 1))), (left, top))
    for place, stop in zip((1, 0.5, 0), scale.stops, strict=True):
        _write(sheet, left + 36, top + place * tall, f"{stop:.3g}")
    return np.asarray(sheet)


def _load_scale(load: np.ndarray) -> Scale:
    return Scale(BLUE_WHITE_RED, (0, 1, max(2, load.max())))


def _by_layer(
    maps: np.ndarray, layers: Sequence[int], title: str, scale: Scale, columns: Axis | None = None
) -> np.ndarray:
    experts = Axis.fitting("expert", range(maps.shape[1]), 192)
    panels = [
        _panel(values, f"layer {layer}", experts, columns or experts, scale, None)
        for layer, values in zip(layers, maps, strict=True)
    ]
    return _sheet(panels, title, scale)


def usage_heat_map(shares: Sequence[Sequence[float]], layers: Sequence[int]) -> np.ndarray:
    """Layers by experts. TensorBoard re-bins its histograms to 30 buckets; here each expert has a cell."""
    experts = len(shares[0])
    load = np.array(shares) * experts
    scale = _load_scale(load)
    rows, columns = Axis.fitting("layer", layers, 480, 60), Axis.fitting("expert", range(experts), 512)
    panel = _panel(
        load, "colour: load, 1 is even", rows, columns, scale, lambda load: f"{load / experts:.0%}"
    )
    return _sheet([panel], "Share of validation assignments", scale)


def usage_over_time(shares: np.ndarray, layers: Sequence[int], steps: Sequence[int]) -> np.ndarray:
    """`shares` is [layers, experts, steps]."""
    shown = np.linspace(0, len(steps) - 1, min(len(steps), 96)).round().astype(int)
    load = shares[..., shown] * shares.shape[1]
    columns = Axis.fitting("step", [steps[index] for index in shown], 192)
    return _by_layer(load, layers, "Load at each probe, 1 is even", _load_scale(load), columns)


def co_activation_map(pairs: np.ndarray, layers: Sequence[int]) -> np.ndarray:
    """`pairs` is [layers, experts, experts]."""
    scale = Scale(WHITE_GREEN, (0, 0.5, 1))
    return _by_layer(pairs, layers, "Row's tokens that also chose the column", scale)


def similarity_map(cosines: np.ndarray, layers: Sequence[int]) -> np.ndarray:
    """`cosines` is [layers, experts, experts]."""
    return _by_layer(cosines, layers, "Cosine of two experts' outputs", Scale(BLUE_WHITE_RED, (-1, 0, 1)))
