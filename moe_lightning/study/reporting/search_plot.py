"""The plot of a study's search. Draw and save it within `PlotStyle.applied()`."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from moe_lightning.report.layout import Layout
from moe_lightning.report.numbers import format_setting
from moe_lightning.report.plot_style import BASELINE_COLOUR, PlotStyle
from moe_lightning.study.design.search import Range, Search, Space, is_number
from moe_lightning.study.reporting.tuning import short_names
from moe_lightning.study.results import StudyResults


def search_plot(results: StudyResults, search: Search, style: PlotStyle, layout: Layout) -> Figure:
    """The loss of each trial against each setting."""
    names = short_names(search.settings)
    figure, panels = layout.panels(len(names), 3.2, sharey=True)
    for axes, (key, name) in zip(panels, names.items(), strict=True):
        draw_trials(axes, results, key, search.settings[key], style)
        axes.set_xlabel(layout.wrap(name, len(panels)))
    for axes in panels[:: layout.columns]:
        axes.set_ylabel(f"loss ({results.unit})")

    labels = [style.labels[name] for name in style.colours]
    handles = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in style.colours.values()]
    labels.append("best")
    handles.append(Line2D([], [], color="grey", marker="*", markersize=12, linestyle=""))
    if any(trial.val_loss is None for arm in results.arms.values() for trial in arm.tuning):
        labels.append("diverged")
        handles.append(Line2D([], [], color="grey", marker="x", linestyle=""))
    layout.legend(figure, handles, labels)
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
