"""A forecast's plots. Draw and save them within `PlotStyle.applied(parse_math=True)`."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter

from moe_lightning.forecast.counts import format_about
from moe_lightning.forecast.laws.law import Array, fresh_tokens, level_numbers
from moe_lightning.forecast.question import Unit
from moe_lightning.forecast.results import FamilyResults, ForecastResults, FrontierPoint, PlanResults
from moe_lightning.report.layout import Layout
from moe_lightning.report.plot_style import BASELINE_COLOUR, LOSS_LABEL, PlotStyle

MOST_LINES = 5  # in a family's panel, each for one amount of compute
SAME_COMPUTE = 0.15
MARKS: dict[str, dict[str, Any]] = {
    "run": {"marker": "."},
    "plan": {"marker": "o", "markerfacecolor": "white"},
    "verified": {"marker": "x", "markersize": 9},
}


def with_laws(results: ForecastResults) -> dict[str, FamilyResults]:
    return {name: family for name, family in results.families.items() if family.law}


def label_of(name: str, style: PlotStyle) -> str:
    """Dollar signs would start a formula, and a legend leaves out a label that begins with an underscore."""
    return " " + style.labels[name].replace("$", r"\$")


def add_legend(
    figure: Figure, layout: Layout, style: PlotStyle, names: Sequence[str], marks: Sequence[str]
) -> None:
    handles = [Line2D([], [], color=style.colours[name]) for name in names]
    handles += [Line2D([], [], color="grey", linestyle="", **MARKS[mark]) for mark in marks]
    layout.legend(figure, handles, [*(label_of(name, style) for name in names), *marks])


def marks_of(results: ForecastResults) -> list[str]:
    is_shown = {"run": True, "plan": bool(results.plans), "verified": results.is_verified}
    return [mark for mark in MARKS if is_shown[mark]]


def frontiers(results: ForecastResults, style: PlotStyle, layout: Layout) -> Figure:
    """Each family's lowest loss for a budget, over its runs, with its plan and what the plan really gave."""
    families = with_laws(results)
    axis_labels: dict[Unit, str] = {"flops": "training FLOPs"}
    if all(family.run_seconds for family in families.values()):
        assumed = ", at the assumed rate" if results.flops_per_second else ""
        axis_labels["seconds"] = f"device seconds{assumed}"

    figure, panels = layout.panels(len(axis_labels), 4, sharey=True)
    for axes, (unit, axis_label) in zip(panels, axis_labels.items(), strict=True):
        axes.set(xscale="log", xlabel=axis_label)
        for name, family in families.items():
            colour = style.colours[name]
            costs = [run.flops for run in family.runs] if unit == "flops" else family.run_seconds or []
            axes.plot(costs, [run.val_loss for run in family.runs], ".", color=colour)
            draw_frontier(axes, family.frontiers.get(unit, []), colour)
            if family.plan and (cost := getattr(family.plan, unit)):
                draw_plan(axes, cost, family.plan, colour)
        axes.margins(y=0.08)
        axes.xaxis.set_minor_formatter(NullFormatter())
        if axes is panels[0] or layout.is_narrow:
            axes.set_ylabel(LOSS_LABEL)
    add_legend(figure, layout, style, list(families), marks_of(results))
    return figure


def draw_frontier(axes: Axes, points: Sequence[FrontierPoint], colour: str) -> None:
    budgets = [point.budget for point in points]
    axes.plot(budgets, [point.val_loss for point in points], color=colour)
    low, high = np.reshape([point.interval for point in points], (-1, 2)).T
    # A band may be far wider than all else, so it must not set the axis.
    limits = axes.dataLim.frozen()
    axes.fill_between(budgets, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.dataLim.set(limits)


def draw_plan(axes: Axes, x: float, plan: PlanResults, colour: str) -> None:
    axes.plot(x, plan.val_loss, color=colour, **MARKS["plan"])
    if plan.measured_val_loss:
        axes.plot(x, plan.measured_val_loss, color=colour, **MARKS["verified"])


def best_sizes(results: ForecastResults, style: PlotStyle, layout: Layout) -> Figure:
    """A panel for each family, and in it the valley of the loss at each amount of compute."""
    families = with_laws(results)
    figure, panels = layout.panels(len(families), 3.6, sharey=True)
    for index, (axes, (name, family)) in enumerate(zip(panels, families.items(), strict=True)):
        draw_valleys(axes, family)
        axes.set(
            xscale="log", xlabel="active parameters", title=layout.wrap(label_of(name, style), len(panels))
        )
        axes.xaxis.set_major_formatter(FuncFormatter(lambda count, _: format_about(count)))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.margins(x=0.2)
        if index % layout.columns == 0:
            axes.set_ylabel(LOSS_LABEL)
    add_legend(figure, layout, style, [], marks_of(results))
    return figure


def draw_valleys(axes: Axes, family: FamilyResults) -> None:
    """Each line spans the ratios of tokens to parameters that were tried."""
    assert family.law is not None
    sizes, tokens, losses, flops = np.array(
        [(run.active_parameters, run.tokens, run.val_loss, run.flops) for run in family.runs]
    ).T
    shade = LogNorm(flops.min() / 1.01, flops.max() * 1.5)
    colours = matplotlib.colormaps["viridis"]
    axes.scatter(sizes, losses, 16, colours(shade(flops)))

    known = dict(zip(sizes, flops / tokens, strict=True))  # the FLOPs of a token, by size
    lines = {amount: colours(shade(amount)) for amount in amounts_of_compute(flops)}
    if plan := family.plan:
        known[plan.active_parameters] = plan.flops / plan.tokens
        lines[plan.flops] = matplotlib.colors.to_rgba("grey")
        draw_plan(axes, plan.active_parameters, plan, "grey")
    ln_sizes, ln_flops = np.log(sorted(known.items())).T
    grid = np.geomspace(min(known) / 30, max(known) * 30, 400)
    flops_per_token = grid * np.exp(np.interp(np.log(grid), ln_sizes, ln_flops - ln_sizes))
    ratios = tokens / sizes
    for amount, colour in lines.items():
        bought = amount / flops_per_token
        tried = (bought / grid >= ratios.min() / 1.2) & (bought / grid <= ratios.max() * 1.2)
        loss = family.law.loss(grid[tried], fresh_tokens(bought[tried], family.corpus_tokens))
        axes.plot(grid[tried], loss, color=colour, linewidth=1)
        if tried.any():
            place = (grid[tried][-1], loss[-1])
            axes.annotate(
                f"{amount:.1e}".replace("e+", "e"), place, (3, 0), textcoords="offset points", size=9
            )


def amounts_of_compute(flops: Array) -> list[float]:
    """A climb's stages, or else amounts that span the runs."""
    levels = np.array(level_numbers(flops.tolist(), SAME_COMPUTE))
    if levels.max() < MOST_LINES:
        return [float(flops[levels == level].mean()) for level in range(levels.max() + 1)]
    return np.geomspace(flops.min(), flops.max(), MOST_LINES).tolist()


def errors(results: ForecastResults, style: PlotStyle, layout: Layout) -> Figure:
    families = with_laws(results)
    figure, (axes,) = layout.panels(1, 3.2)
    axes.axhline(0, color=BASELINE_COLOUR, linewidth=1)
    for name, family in families.items():
        assert family.law is not None
        colour = style.colours[name]
        sizes, tokens, losses, flops = np.array(
            [(run.active_parameters, run.tokens, run.val_loss, run.flops) for run in family.runs]
        ).T
        fitted = family.law.loss(sizes, fresh_tokens(tokens, family.corpus_tokens))
        axes.plot(flops, 100 * (fitted / losses - 1), ".", color=colour, alpha=0.5)
        held_out = family.backtest.runs if family.backtest else []
        percent = [100 * (run.predicted / run.val_loss - 1) for run in held_out]
        axes.plot([run.flops for run in held_out], percent, "D", color=colour)
    axes.set(xscale="log", xlabel="training FLOPs", ylabel="error of the law (%)")
    axes.xaxis.set_minor_formatter(NullFormatter())
    add_legend(figure, layout, style, list(families), [])
    return figure
