"""A study's pictures, as PNG or PDF."""

import io
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.image import imsave
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from moe_lightning.study.caveats import same_tokens
from moe_lightning.study.search import is_number
from moe_lightning.study.sections import challengers, short_names, show
from moe_lightning.training.monitor.pictures import usage_heat_map

# Okabe and Ito's palette, whose colours stay distinct for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31", "#7b3294")
BASELINE_COLOUR = "#333333"
STYLE: Any = {
    "text.parse_math": False,  # a name may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.titlesize": 11,
    "pdf.fonttype": 42,  # TrueType: publishers refuse the default's Type 3
}


class Legend:
    """Each arm's colour and label, and fonts for the labels. One that no font can spell gets a number."""

    def __init__(self, results: dict[str, Any]) -> None:
        self.colours = {name: COLOURS[n % len(COLOURS)] for n, name in enumerate(challengers(results))}
        self.colours[results["baseline"]] = BASELINE_COLOUR
        self.families = ["DejaVu Sans"]
        missing = {*map(ord, "".join(results["arms"]))} - characters(font_manager.findfont(self.families[0]))
        for font in font_manager.fontManager.ttflist if missing else []:
            is_plain = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
            if missing and is_plain and (found := missing & characters(font.fname)):
                self.families.append(font.name)
                missing -= found
        self.labels = {
            name: name if missing.isdisjoint(map(ord, name)) else f"arm {number}"
            for number, name in enumerate(results["arms"], 1)
        }

    @property
    def style(self) -> Any:
        return STYLE | {"font.family": self.families}

    @property
    def note(self) -> str:
        named = [f"{label} is {name}" for name, label in self.labels.items() if label != name]
        return f"No font here has all their characters, so in the pictures {', '.join(named)}." * bool(named)


def characters(font: str) -> set[int]:
    with suppress(OSError, RuntimeError):  # matplotlib's list of fonts outlives them
        return set(FT2Font(font).get_charmap())
    return set()


def saved(figure: Figure, kind: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=kind, metadata={"CreationDate": None} if kind == "pdf" else None)
    return file.getvalue()


def heat_map(shares: Sequence[Sequence[float]], layers: Sequence[int]) -> bytes:
    file = io.BytesIO()
    imsave(file, np.ascontiguousarray(usage_heat_map(shares, layers)), format="png")
    return file.getvalue()


def draw_curves(axes: Axes, results: dict[str, Any], cost: str, colours: dict[str, str]) -> None:
    """The mean over the seeds, in a band from the lowest to the highest."""
    key = "train_seconds" if cost == "seconds" else "tokens"

    def scale(arm: dict[str, Any]) -> float:
        return arm["flops_per_token"] if cost == "FLOPs" else 1

    for name, arm in results["arms"].items():
        if not arm["curves"] or key not in arm["curves"][0]:
            continue
        points = min(len(curve[key]) for curve in arm["curves"])  # a callback may stop some seeds early
        x = np.mean([curve[key][:points] for curve in arm["curves"]], axis=0) * scale(arm)
        y = np.array([curve["val_loss"][:points] for curve in arm["curves"]])
        axes.plot(x, y.mean(0), color=colours[name], marker="o", markersize=4, markevery=[-1])
        axes.fill_between(x, y.min(0), y.max(0), color=colours[name], alpha=0.2, linewidth=0)
    ends = [budget for budget in results["baseline_budgets"] if budget["val_loss"] is not None]
    if len(ends) > 1:
        factor = scale(results["arms"][results["baseline"]])
        x = [budget["trained_tokens" if key == "tokens" else key] * factor for budget in ends]
        axes.plot(x, [budget["val_loss"] for budget in ends], "D:", color=BASELINE_COLOUR, markersize=4)
    axes.set_xlabel(f"training {cost}")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    if cost != "seconds":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw_differences(axes: Axes, results: dict[str, Any], timed: bool, legend: Legend) -> None:
    colours = legend.colours
    arms, baseline = challengers(results), results["arms"][results["baseline"]]
    for row, (name, arm) in enumerate(arms.items()):
        if timed and not arm["equal_time"]:
            axes.annotate(" not run", (0, row), va="center", color=colours[name])
            continue
        other = arm["at_equal_time"] if timed else baseline
        difference = other["difference"] if timed and other else arm["difference"]
        if other is None or difference["mean"] is None:
            axes.annotate(" diverged", (0, row), va="center", color=colours[name])
            continue
        if difference["interval"]:
            axes.plot(difference["interval"], [row, row], color=colours[name], linewidth=2)
        axes.plot(difference["mean"], row, "o", color=colours[name])
        seeds = np.subtract(
            arm["val_losses"], other["val_losses" if difference.get("paired", True) else "val_loss"]
        )
        axes.plot(seeds, [row] * len(seeds), "|", color=colours[name], markersize=12, alpha=0.6)
    axes.axvline(0, color=BASELINE_COLOUR, linewidth=1)
    axes.set_yticks(range(len(arms)), [legend.labels[name] for name in arms])
    axes.set_ylim(len(arms) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.grid(axis="y", visible=False)
    same = same_tokens(*results["arms"].values())
    axes.set_title("At equal wall time" if timed else "At equal tokens" if same else "At the end of each run")
    axes.set_xlabel(f"loss minus that of {legend.labels[results['baseline']]}: seeds, mean, 95% interval")


def overview(results: dict[str, Any], legend: Legend) -> Figure:
    """Curves against each cost above, and the differences that decide the verdict below."""
    timed, colours, baseline = results["equal_time"], legend.colours, legend.labels[results["baseline"]]
    costs, heights = ["tokens", "FLOPs", "seconds"][: 2 + timed], (3.9, 0.8 + 0.3 * len(results["arms"]))
    with matplotlib.rc_context(legend.style):
        figure = Figure(figsize=(10, sum(heights)), dpi=110, layout="constrained")
        above, below = figure.subfigures(2, height_ratios=heights, squeeze=False)[:, 0]
        curves = above.subplots(1, len(costs), sharey=True)
        for axes, cost in zip(curves, costs, strict=True):
            draw_curves(axes, results, cost, colours)
        curves[0].set_ylabel("validation loss (nats per token)")
        lines = [(legend.labels[name], Line2D([], [], color=colour)) for name, colour in colours.items()]
        if len(results["baseline_budgets"]) > 1:
            ends = Line2D([], [], color=BASELINE_COLOUR, marker="D", markersize=4, linestyle=":")
            lines.append((f"{baseline}, ends of whole runs", ends))
        labels, handles = zip(*lines, strict=True)
        above.legend(handles, labels, loc="outside upper center", ncols=min(4, len(lines)), frameon=False)
        # Each panel has its own axis, or a wide interval in one would flatten the other.
        panels = below.subplots(1, 1 + timed, sharey=True, squeeze=False)[0]
        for axes, on_the_clock in zip(panels, (False, True), strict=False):
            draw_differences(axes, results, on_the_clock, legend)
    return figure


def draw_trials(axes: Axes, results: dict[str, Any], key: str, legend: Legend) -> None:
    """A star marks each arm's best, and a cross at the top a trial that diverged."""
    space, arms = results["search"]["settings"][key], results["arms"]
    tried = [
        trial["settings"][key] for arm in arms.values() for trial in arm["tuning"] if key in trial["settings"]
    ]
    choices = (
        None
        if isinstance(space, dict) and all(map(is_number, tried))
        else list(dict.fromkeys(map(show, [*(space if isinstance(space, list) else []), *tried])))
    )
    for name, arm in arms.items():
        for trial in (each for each in arm["tuning"] if key in each["settings"]):
            value, colour = trial["settings"][key], legend.colours[name]
            x = value if choices is None else choices.index(show(value))
            if trial["val_loss"] is None:
                axes.plot(x, 0.97, "x", color=colour, transform=axes.get_xaxis_transform())
            elif trial["trial"] == arm["best_trial"]:
                axes.plot(x, trial["val_loss"], "*", color=colour, markersize=14)
            else:
                axes.plot(x, trial["val_loss"], "o", color=colour, markersize=5, alpha=0.7)
    if choices is not None:
        axes.set_xticks(range(len(choices)), choices, rotation=30 * (len("".join(choices)) > 24))
        axes.set_xlim(-0.5, len(choices) - 0.5)
        return
    for end in ("min", "max"):
        axes.axvline(space[end], color=BASELINE_COLOUR, linewidth=1, linestyle=":")
    if space["log"]:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(
            LogLocator(subs=(1, 2, 5) if space["max"] < 200 * space["min"] else (1,))
        )
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())


def search(results: dict[str, Any], legend: Legend) -> Figure:
    """The loss of each trial against each setting."""
    names = short_names(results["search"]["settings"])
    columns, rows = min(3, len(names)), -(-len(names) // 3)
    with matplotlib.rc_context(legend.style):
        figure = Figure(figsize=(max(6, 10 * columns / 3), 0.5 + 3 * rows), dpi=110, layout="constrained")
        grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
        for axes, (key, name) in zip(grid.flat, names.items(), strict=False):
            draw_trials(axes, results, key, legend)
            axes.set_xlabel(name)
        for axes in grid.flat[len(names) :]:
            axes.remove()
        for axes in grid[:, 0]:
            axes.set_ylabel("validation loss")
        handles = [
            Line2D([], [], color=colour, marker="o", linestyle="") for colour in legend.colours.values()
        ]
        handles.append(Line2D([], [], color="grey", marker="*", markersize=12, linestyle=""))
        labels = [*(legend.labels[name] for name in legend.colours), "best"]
        figure.legend(handles, labels, loc="outside upper center", ncols=min(5, len(labels)), frameon=False)
    return figure


def pictures(results: dict[str, Any], legend: Legend) -> dict[str, bytes]:
    """By the names of their files."""
    figures = {"plot": overview(results, legend)}
    if results.get("search"):
        figures["search"] = search(results, legend)
    with matplotlib.rc_context(legend.style):
        return {
            f"{name}.{kind}": saved(figure, kind)
            for name, figure in figures.items()
            for kind in ("png", "pdf")
        }
