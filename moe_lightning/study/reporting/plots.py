"""A study's curves and differences. Draw and save them within `PlotStyle.applied()`."""

import io
from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

from moe_lightning.report.layout import NARROW, WIDE, Layout, wrap_name
from moe_lightning.report.plot_style import BASELINE_COLOUR, PlotStyle
from moe_lightning.study.judging.against_budgets import losses_by_seconds, losses_by_tokens
from moe_lightning.study.reporting.comparisons import Comparison, on_flops, on_time, on_training
from moe_lightning.study.results import StudyResults

CURVES_HEIGHT = 3.6  # inches
ROW_HEIGHT = 0.19  # inches, for a line of an arm's name beside its difference
NAME_WIDTH = 24  # characters in such a line

Cost = Literal["tokens", "bytes", "FLOPs", "seconds"]


def style_for(results: StudyResults) -> PlotStyle:
    return PlotStyle(results.arms, results.baseline, "arm")


def narrow_curves(results: StudyResults, style: PlotStyle) -> Figure:
    figure, panels = NARROW.panels(len(costs_of(results)), CURVES_HEIGHT, sharey=True)
    draw_all_curves(panels, results, style, NARROW)
    NARROW.legend(figure, *legend_of(results, style))
    return figure


def wide_curves(figure: Figure, png: bytes) -> bytes:
    """The upper part of a drawn `overview`. Cutting it out saves drawing it again."""
    picture = Image.open(io.BytesIO(png))
    file = io.BytesIO()
    upper_part = picture.crop((0, 0, picture.width, int(figure.subfigs[0].bbox.height)))
    upper_part.save(file, "png", dpi=picture.info["dpi"])
    return file.getvalue()


def overview(results: StudyResults, style: PlotStyle) -> Figure:
    """For a paper: curves against each cost above, and the differences that decide the verdict below."""
    handles, labels = legend_of(results, style)
    _, legend_height = WIDE.legend_size(labels)
    names = [wrap_name(style.labels[name], NAME_WIDTH) for name in results.challengers]
    row_height = ROW_HEIGHT * (1.6 + max(name.count("\n") for name in names))
    heights = (CURVES_HEIGHT + legend_height, 1.1 + row_height * len(names))
    figure = WIDE.figure(sum(heights))
    above, below = figure.subfigures(2, height_ratios=heights, squeeze=False)[:, 0]
    draw_all_curves(above.subplots(1, len(costs_of(results)), sharey=True), results, style, WIDE)
    WIDE.legend(above, handles, labels)

    # Each panel has its own x axis, or a wide interval in one would flatten the other.
    groups = [group for group in (on_training(results), on_flops(results), on_time(results)) if group]
    panels = below.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    for axes, group in zip(panels, groups, strict=True):
        draw_differences(axes, group, results, style)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    label = f"loss minus that of {style.labels[results.baseline]}: seeds, mean and 95% interval"
    below.supxlabel(WIDE.wrap(label), fontsize="medium")
    return figure


def costs_of(results: StudyResults) -> list[Cost]:
    costs: list[Cost] = [results.measure, "FLOPs"]
    return [*costs, "seconds"] if any(arm.price for arm in results.arms.values()) else costs


def legend_of(results: StudyResults, style: PlotStyle) -> tuple[list[Line2D], list[str]]:
    handles = []
    labels = []
    for name, colour in style.colours.items():
        arm = results.arms[name]
        lost = f" ({len(arm.diverged)} of {len(arm.runs)} diverged)" if arm.diverged else ""
        labels.append(f"{style.labels[name]}{lost}")
        handles.append(Line2D([], [], color=colour, linestyle=style.lines[name]))
    if len(results.baseline_budgets) > 1:
        labels.append("baseline's whole runs")
        handles.append(Line2D([], [], color=BASELINE_COLOUR, marker="D", markersize=4, linestyle=":"))
    return handles, labels


def draw_all_curves(panels: Sequence[Axes], results: StudyResults, style: PlotStyle, layout: Layout) -> None:
    for axes, cost in zip(panels, costs_of(results), strict=True):
        draw_curves(axes, results, cost, style)
    for axes in panels[:: layout.columns]:
        axes.set_ylabel(f"validation loss ({results.unit})")


def cost_of(tokens: float, results: StudyResults, name: str, cost: Cost) -> float:
    """What an arm spends on so many tokens, in anything but seconds."""
    if cost == "FLOPs":
        return float(tokens * results.arms[name].flops_per_token)
    return results.amount(name, tokens)


def draw_curves(axes: Axes, results: StudyResults, cost: Cost, style: PlotStyle) -> None:
    """The mean over the seeds, in a band from the lowest to the highest."""
    opacity = min(0.2, 0.8 / len(results.arms))  # or many bands would hide the lines
    for name, arm in results.arms.items():
        if cost == "seconds":
            costs = [curve.train_seconds or [] for curve in arm.curves]
        else:
            costs = [[cost_of(each, results, name, cost) for each in curve.tokens] for curve in arm.curves]
        length = min(map(len, costs), default=0)  # runs from elsewhere may have validated at other steps
        if length == 0:
            continue
        x = np.mean([each[:length] for each in costs], axis=0)
        losses = np.array([curve.val_loss[:length] for curve in arm.curves])  # [seeds, validations]
        colour = style.colours[name]
        line = style.lines[name]
        axes.plot(x, losses.mean(0), color=colour, linestyle=line, marker="o", markersize=4, markevery=[-1])
        axes.fill_between(x, losses.min(0), losses.max(0), color=colour, alpha=opacity, linewidth=0)
    draw_baseline_budgets(axes, results, cost)
    axes.set_xlabel(f"training {cost}")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    if cost != "seconds":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw_baseline_budgets(axes: Axes, results: StudyResults, cost: Cost) -> None:
    budgets = results.baseline_budgets
    ends = losses_by_seconds(budgets)
    if cost != "seconds":
        ends = [
            (cost_of(tokens, results, results.baseline, cost), loss)
            for tokens, loss in losses_by_tokens(budgets)
        ]
    if len(ends) > 1:
        axes.plot(*np.transpose(ends), "D:", color=BASELINE_COLOUR, markersize=4)


def draw_differences(
    axes: Axes, group: Sequence[Comparison], results: StudyResults, style: PlotStyle
) -> None:
    by_name = {each.name: each for each in group}
    for row, name in enumerate(results.challengers):
        colour = style.colours[name]
        each = by_name.get(name)
        if each is None or each.difference.mean is None:
            words = each.outcome if each else "not judged"
            axes.text(0.02, row, words, va="center", color=colour, transform=axes.get_yaxis_transform())
            continue
        if each.interval:
            axes.plot(each.interval, [row, row], color=colour, linewidth=2)
        axes.plot(each.difference.mean, row, "o", color=colour)
        axes.plot(each.by_seed, [row] * len(each.by_seed), "|", color=colour, markersize=12, alpha=0.6)
    axes.axvline(0, color=BASELINE_COLOUR, linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.grid(axis="y", visible=False)
    conditions = {each.condition for each in group}
    title = conditions.pop() if len(conditions) == 1 else "at the end of each run"
    axes.set_title(title[0].upper() + title[1:])
