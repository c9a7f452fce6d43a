"""Pictures for TensorBoard."""

from collections.abc import Sequence

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def pixels(figure: Figure) -> np.ndarray:
    """[height, width, RGB]"""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def usage_heat_map(shares: Sequence[Sequence[float]], layers: Sequence[int]) -> np.ndarray:
    """Layers by experts. TensorBoard re-bins its histograms to 30 buckets; here each expert keeps its cell."""
    load = np.array(shares) * len(shares[0])
    figure = Figure(figsize=(6, min(7, 1.4 + 0.4 * len(layers))), dpi=110, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(load, cmap="RdBu_r", norm=TwoSlopeNorm(1, 0, max(2, load.max())), aspect="auto")
    axes.set(xlabel="expert", ylabel="layer", title="Share of validation assignments")
    axes.set_yticks(range(len(layers)), [str(layer) for layer in layers])
    axes.xaxis.set_major_locator(MaxNLocator(16, integer=True))
    if load.shape[1] <= 16 and len(layers) <= 12:
        for (row, expert), value in np.ndenumerate(load):
            colour = "white" if abs(image.norm(value) - 0.5) > 0.3 else "black"
            axes.text(
                expert, row, f"{shares[row][expert]:.0%}", ha="center", va="center", size=8, color=colour
            )
    figure.colorbar(image, label="load (1 = even)")
    return pixels(figure)
