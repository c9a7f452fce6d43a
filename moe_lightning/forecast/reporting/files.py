"""Writes a forecast's files: its data, its main plot, and one page that needs no other file."""

from dataclasses import dataclass
from pathlib import Path

from moe_lightning.forecast.laws.families import Forecast
from moe_lightning.forecast.reporting import plots
from moe_lightning.forecast.reporting.sections import conclusion_sections, detail_sections, format_budget
from moe_lightning.forecast.results import ForecastResults
from moe_lightning.report.html import html_page
from moe_lightning.report.plain_data import write_json
from moe_lightning.report.plot_style import PlotStyle, figure_bytes
from moe_lightning.report.sections import Picture, Section
from moe_lightning.runs.atomic import replacing, write_text

# These differ from a study's names, so that a forecast from a study's runs.csv can lie beside it.
DATA = "forecast.json"
VERIFIED_DATA = "verified.json"  # so that DATA stays as it was written before the plans were trained
PLOT = "forecast.png"
PAGE = "forecast.html"


@dataclass(frozen=True)
class FinishedForecast:
    folder: Path
    results: ForecastResults

    @property
    def report(self) -> Path:
        return self.folder / PAGE


def write_data(results: ForecastResults, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / (VERIFIED_DATA if results.is_verified else DATA), results)


def write_report(forecast: Forecast, results: ForecastResults, folder: Path) -> None:
    style = PlotStyle(forecast.predictors, forecast.baseline, "family")
    with style.applied(parse_math=True):  # the ticks of a logarithmic axis are formulas
        frontiers = Picture(
            "Each family's lowest loss against its cost, with 95% bands, runs and plans",
            figure_bytes(plots.frontiers(forecast, results, style)),
        )
        laws = Picture(
            "Each family's runs, and its law with a 95% band at each size",
            figure_bytes(plots.laws(forecast, style)),
        )
        backtests = Picture(
            "The error of each law on held-out runs, and on those that it was fitted to",
            figure_bytes(plots.backtests(forecast, style)),
        )
    with replacing(folder / PLOT) as file:
        file.write(frontiers.png)

    # A terminal is read from its last lines, and a page from its first, so their orders are opposite.
    sections = [
        *conclusion_sections(results),
        Section(pictures=[frontiers], note=style.note),
        *reversed(detail_sections(results)),
        Section("Runs and laws", pictures=[laws]),
        Section("Backtest", pictures=[backtests]),
        Section("To repeat it", code=results.command, note=f"moe-lightning {results.version}"),
    ]
    title = f"Forecast for {format_budget(results.budget)}" if results.budget else "Scaling laws"
    write_text(folder / PAGE, html_page(title, sections))
