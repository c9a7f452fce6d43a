"""A study's plots. Draw and save them within `PlotStyle.applied()`."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from moe_lightning.report.plot_style import BASELINE_COLOUR, LOSS_LABEL, PlotStyle
from moe_lightning.study.design.search import Range, Search, Space, is_number
from moe_lightning.study.judging.against_budgets import losses_by_seconds, losses_by_tokens
from moe_lightning.study.reporting.sections import format_setting, short_names
from moe_lightning.study.results import (
    ArmResults,
    Curve,
    Difference,
    RunGroup,
    StudyResults,
    have_same_tokens,
)

CURVES_HEIGHT = 3.9  # inches
SEARCH_COLUMNS = 3

Cost = Literal["tokens", "FLOPs", "seconds"]


def style_for(results: StudyResults) -> PlotStyle:
    return PlotStyle(results.arms, results.baseline, "arm")


def overview(results: StudyResults, style: PlotStyle) -> Figure:
    """Curves against each cost above, and the differences that decide the verdict below."""
    heights = (CURVES_HEIGHT, 0.8 + 0.3 * len(results.arms))
    figure = Figure(figsize=(10, sum(heights)), dpi=110, layout="constrained")
    above, below = figure.subfigures(2, height_ratios=heights, squeeze=False)[:, 0]

    costs: list[Cost] = ["tokens", "FLOPs"]
    if results.equal_time:
        costs.append("seconds")
    panels = above.subplots(1, len(costs), sharey=True)
    for axes, cost in zip(panels, costs, strict=True):
        draw_curves(axes, results, cost, style)
    panels[0].set_ylabel(LOSS_LABEL)

    labels = [style.labels[name] for name in style.colours]
    handles = [Line2D([], [], color=colour) for colour in style.colours.values()]
    if len(results.baseline_budgets) > 1:
        labels.append(f"{style.labels[results.baseline]}, ends of whole runs")
        handles.append(Line2D([], [], color=BASELINE_COLOUR, marker="D", markersize=4, linestyle=":"))
    above.legend(handles, labels, loc="outside upper center", ncols=min(4, len(labels)), frameon=False)

    # Each panel has its own x axis, or a wide interval in one would flatten the other.
    panels = below.subplots(1, 2 if results.equal_time else 1, sharey=True, squeeze=False)[0]
    draw_at_equal_tokens(panels[0], results, style)
    if results.equal_time:
        draw_at_equal_time(panels[1], results, style)
    return figure


def costs_along(curve: Curve, arm: ArmResults, cost: Cost) -> Sequence[float]:
    """Empty if the cost is not known."""
    if cost == "seconds":
        return curve.train_seconds or []
    if cost == "FLOPs":
        return [float(tokens * arm.flops_per_token) for tokens in curve.tokens]
    return curve.tokens


def draw_curves(axes: Axes, results: StudyResults, cost: Cost, style: PlotStyle) -> None:
    """The mean over the seeds, in a band from the lowest to the highest."""
    for name, arm in results.arms.items():
        costs = [costs_along(curve, arm, cost) for curve in arm.curves]
        length = min(map(len, costs), default=0)  # runs from elsewhere may have validated at other steps
        if length == 0:
            continue
        x = np.mean([each[:length] for each in costs], axis=0)
        losses = np.array([curve.val_loss[:length] for curve in arm.curves])  # [seeds, validations]
        colour = style.colours[name]
        axes.plot(x, losses.mean(0), color=colour, marker="o", markersize=4, markevery=[-1])
        axes.fill_between(x, losses.min(0), losses.max(0), color=colour, alpha=0.2, linewidth=0)
    draw_baseline_budgets(axes, results, cost)
    axes.set_xlabel(f"training {cost}")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    if cost != "seconds":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw_baseline_budgets(axes: Axes, results: StudyResults, cost: Cost) -> None:
    budgets = results.baseline_budgets
    ends = losses_by_seconds(budgets) if cost == "seconds" else losses_by_tokens(budgets)
    if len(ends) < 2:
        return
    x, losses = np.array(ends, dtype=float).T
    if cost == "FLOPs":
        x *= results.arms[results.baseline].flops_per_token
    axes.plot(x, losses, "D:", color=BASELINE_COLOUR, markersize=4)


def draw_at_equal_tokens(axes: Axes, results: StudyResults, style: PlotStyle) -> None:
    baseline = results.arms[results.baseline]
    for row, (name, arm) in enumerate(results.challengers.items()):
        draw_difference(axes, row, arm, baseline, arm.difference, style.colours[name])
    is_equal = have_same_tokens(*results.arms.values())
    label_differences(axes, "At equal tokens" if is_equal else "At the end of each run", results, style)


def draw_at_equal_time(axes: Axes, results: StudyResults, style: PlotStyle) -> None:
    for row, (name, arm) in enumerate(results.challengers.items()):
        colour = style.colours[name]
        if arm.at_equal_time:
            draw_difference(axes, row, arm, arm.at_equal_time, arm.at_equal_time.difference, colour)
        else:
            has_diverged = arm.equal_time and not results.launch_bound(name)
            axes.annotate(" diverged" if has_diverged else " not run", (0, row), va="center", color=colour)
    label_differences(axes, "At equal wall time", results, style)


def draw_difference(
    axes: Axes, row: int, arm: RunGroup, other: RunGroup, difference: Difference, colour: str
) -> None:
    if difference.mean is None:
        axes.annotate(" diverged", (0, row), va="center", color=colour)
        return
    if difference.interval:
        axes.plot(difference.interval, [row, row], color=colour, linewidth=2)
    axes.plot(difference.mean, row, "o", color=colour)
    theirs = other.val_losses if difference.paired else other.val_loss
    by_seed = np.array(arm.val_losses) - np.array(theirs)
    axes.plot(by_seed, [row] * len(by_seed), "|", color=colour, markersize=12, alpha=0.6)


def label_differences(axes: Axes, title: str, results: StudyResults, style: PlotStyle) -> None:
    labels = [style.labels[name] for name in results.challengers]
    axes.axvline(0, color=BASELINE_COLOUR, linewidth=1)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.grid(axis="y", visible=False)
    axes.set_title(title)
    axes.set_xlabel(f"loss minus that of {style.labels[results.baseline]}: seeds, mean, 95% interval")


def search_trials(results: StudyResults, search: Search, style: PlotStyle) -> Figure:
    """The loss of each trial against each setting."""
    names = short_names(search.settings)
    columns = min(SEARCH_COLUMNS, len(names))
    rows = math.ceil(len(names) / SEARCH_COLUMNS)
    size = (max(6, 10 * columns / SEARCH_COLUMNS), 0.5 + 3 * rows)
    figure = Figure(figsize=size, dpi=110, layout="constrained")
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axes, (key, name) in zip(grid.flat, names.items(), strict=False):
        draw_trials(axes, results, key, search.settings[key], style)
        axes.set_xlabel(name)
    for axes in grid.flat[len(names) :]:
        axes.remove()
    for axes in grid[:, 0]:
        axes.set_ylabel("validation loss")

    labels = [style.labels[name] for name in style.colours]
    handles = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in style.colours.values()]
    labels.append("best")
    handles.append(Line2D([], [], color="grey", marker="*", markersize=12, linestyle=""))
    figure.legend(handles, labels, loc="outside upper center", ncols=min(5, len(labels)), frameon=False)
    return figure


def draw_trials(axes: Axes, results: StudyResults, key: str, space: Space, style: PlotStyle) -> None:
    """A star marks each arm's best trial, and a cross at the top one that diverged."""
    trials = [
        (name, trial) for name, arm in results.arms.items() for trial in arm.tuning if key in trial.settings
    ]
    values = [trial.settings[key] for _, trial in trials]
    if isinstance(space, Range) and all(map(is_number, values)):
        positions = values
        label_range(axes, space)
    else:
        listed = space if isinstance(space, list) else []
        choices = list(dict.fromkeys(map(format_setting, [*listed, *values])))
        positions = [choices.index(format_setting(value)) for value in values]
        label_choices(axes, choices)

    for (name, trial), x in zip(trials, positions, strict=True):
        colour = style.colours[name]
        if trial.val_loss is None:
            axes.plot(x, 0.97, "x", color=colour, transform=axes.get_xaxis_transform())
        elif trial.trial == results.arms[name].best_trial:
            axes.plot(x, trial.val_loss, "*", color=colour, markersize=14)
        else:
            axes.plot(x, trial.val_loss, "o", color=colour, markersize=5, alpha=0.7)


def label_choices(axes: Axes, choices: Sequence[str]) -> None:
    is_crowded = len("".join(choices)) > 24
    axes.set_xticks(range(len(choices)), choices, rotation=30 if is_crowded else 0)
    axes.set_xlim(-0.5, len(choices) - 0.5)


def label_range(axes: Axes, space: Range) -> None:
    for end in (space.min, space.max):
        axes.axvline(end, color=BASELINE_COLOUR, linewidth=1, linestyle=":")
    if space.log:
        is_narrow = space.max < 200 * space.min
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
