"""A forecast's plots. Draw and save them within `PlotStyle.applied(parse_math=True)`."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moe_lightning.forecast.laws.families import Forecast
from moe_lightning.forecast.laws.intervals import Predictor
from moe_lightning.forecast.laws.law import Scale
from moe_lightning.forecast.question import Unit
from moe_lightning.forecast.results import ForecastResults, PlanResults
from moe_lightning.report.numbers import format_count
from moe_lightning.report.plot_style import BASELINE_COLOUR, LOSS_LABEL, PlotStyle

MOST_LINES = 8  # in a family's panel, each for one size
LAW_COLUMNS = 3


def new_figure(height: float) -> Figure:
    return Figure(figsize=(10, height), dpi=100, layout="constrained")


def label_of(name: str, style: PlotStyle) -> str:
    """Dollar signs would start a formula, and a legend leaves out a label that begins with an underscore."""
    return " " + style.labels[name].replace("$", r"\$")


def draw_law(
    axes: Axes, x: Any, scales: Sequence[Scale], predictor: Predictor, colour: Any, label: str
) -> None:
    """The law's loss at each of `scales`, in its 95% band."""
    axes.plot(x, [predictor.loss(scale) for scale in scales], color=colour, label=label)
    axes.set_xscale("log")
    axes.autoscale_view()
    low, high = np.reshape([predictor.interval(scale) for scale in scales], (-1, 2)).T
    # A band may be far wider than all else, so it must not set the axis.
    limits = axes.dataLim.frozen()
    axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.dataLim.set(limits)


def frontiers(forecast: Forecast, results: ForecastResults, style: PlotStyle) -> Figure:
    """Each family's lowest loss for a budget, over its runs, with its plan and what the plan really gave."""
    axis_labels: dict[Unit, str] = {"flops": "training FLOPs"}
    if all(forecast.families[name].candidates[0].seconds_per_token for name in forecast.predictors):
        assumed = ", at the assumed rate" if results.flops_per_second else ""
        axis_labels["seconds"] = f"device seconds{assumed}"

    figure = new_figure(4.2)
    panels = figure.subplots(1, len(axis_labels), sharey=True, squeeze=False)[0]
    for axes, (unit, axis_label) in zip(panels, axis_labels.items(), strict=True):
        for name, predictor in forecast.predictors.items():
            colour = style.colours[name]
            frontier = forecast.frontier(name, unit)
            axes.plot(frontier.run_costs(), predictor.fit.losses, ".", color=colour)
            budgets = frontier.budgets()
            scales = [frontier.plan(budget).scale for budget in budgets]
            draw_law(axes, budgets, scales, predictor, colour, label_of(name, style))
            if name in results.plans:
                draw_plan(axes, results.plans[name], unit, colour)
        axes.set_xlabel(axis_label)

    first = panels[0]
    first.plot([], [], ".", color="grey", label="run")
    if results.plans:
        first.plot([], [], "o", color="grey", markerfacecolor="white", label="plan")
    if results.is_verified:
        first.plot([], [], "x", color="grey", label="verified")
    first.set_ylabel(LOSS_LABEL)
    first.margins(y=0.08)
    first.legend(frameon=False)
    return figure


def draw_plan(axes: Axes, plan: PlanResults, unit: Unit, colour: str) -> None:
    cost = plan.flops if unit == "flops" else plan.seconds
    if cost is None:
        return
    axes.plot(cost, plan.val_loss, "o", color=colour, markerfacecolor="white")
    if plan.measured_val_loss:
        axes.plot(cost, plan.measured_val_loss, "x", color=colour, markersize=9)


def laws(forecast: Forecast, style: PlotStyle) -> Figure:
    """A panel for each family, and in it a line for each size."""
    columns = min(LAW_COLUMNS, len(forecast.predictors))
    rows = math.ceil(len(forecast.predictors) / columns)
    figure = new_figure(3.6 * rows)
    for index, (name, predictor) in enumerate(forecast.predictors.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        draw_sizes(axes, predictor)
        axes.set_title(label_of(name, style))
        if index % columns == 0:
            axes.set_ylabel(LOSS_LABEL)
    return figure


def draw_sizes(axes: Axes, predictor: Predictor) -> None:
    fit = predictor.fit
    sizes = np.unique(fit.parameters)
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(sizes)))
    shade_of = dict(zip(sizes, shades, strict=True))
    axes.scatter(fit.tokens, fit.losses, 16, [shade_of[size] for size in fit.parameters])
    tokens = np.geomspace(fit.tokens.min(), 2 * fit.tokens.max(), 20)
    for size in sizes[:: math.ceil(len(sizes) / MOST_LINES)]:
        scales = [(size, count) for count in tokens]
        draw_law(axes, tokens, scales, predictor, shade_of[size], format_count(size))
    axes.set_xlabel("training tokens")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.legend(title="active parameters", frameon=False, fontsize=8, title_fontsize=8)


def backtests(forecast: Forecast, style: PlotStyle) -> Figure:
    figure = new_figure(3.2)
    axes = figure.subplots()
    axes.axhline(0, color=BASELINE_COLOUR, linewidth=1)
    for name, predictor in forecast.predictors.items():
        colour = style.colours[name]
        axes.plot(predictor.fit.flops, 100 * np.expm1(predictor.fit.residuals), ".", color=colour, alpha=0.5)
        flops = [each.run.flops for each in predictor.held_out]
        percent = [100 * math.expm1(each.error) for each in predictor.held_out]
        axes.plot(flops, percent, "D", color=colour, label=label_of(name, style))
    axes.set(xscale="log", xlabel="training FLOPs", ylabel="law minus run (%)")
    axes.set_title("Diamonds: held-out runs, predicted from the smaller ones. Dots: the law of all runs")
    figure.legend(loc="outside right center", frameon=False)
    return figure
