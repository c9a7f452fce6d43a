"""Writes a forecast's files: its data, its main plot, and one page that needs no other file."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from moe_lightning.forecast.reporting import plots
from moe_lightning.forecast.reporting.answer import conclusion_sections, format_budget
from moe_lightning.forecast.reporting.sections import detail_sections
from moe_lightning.forecast.reporting.terms import GLOSSARY
from moe_lightning.forecast.results import ForecastResults
from moe_lightning.report.html import html_page
from moe_lightning.report.layout import draw_picture
from moe_lightning.report.plain_data import write_json
from moe_lightning.report.plot_style import PlotStyle
from moe_lightning.report.sections import Section
from moe_lightning.report.terms import with_terms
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


def write_report(results: ForecastResults, folder: Path) -> None:
    style = PlotStyle(plots.with_laws(results), results.baseline, "family")
    with style.applied(parse_math=True):  # the ticks of a logarithmic axis are formulas
        frontiers, sizes, errors = (
            draw_picture(description, partial(draw, results, style))
            for draw, description in (
                (
                    plots.frontiers,
                    "Each family's lowest loss against its cost, with 95% bands, runs and plans",
                ),
                (plots.best_sizes, "Each family's loss against its size, at several amounts of compute"),
                (
                    plots.errors,
                    "The error of each law in its backtest, and on the runs that it was fitted to",
                ),
            )
        )
    with replacing(folder / PLOT) as file:
        file.write(frontiers.png)

    # A terminal is read from its last lines, and a page from its first, so their orders are opposite.
    sections = [
        *reversed(conclusion_sections(results)),
        Section(pictures=[frontiers], note=style.note),
        *reversed(detail_sections(results)),
        Section(
            "The best size",
            pictures=[sizes],
            note="Each line is the law at so many FLOPs. A dot is a run, in the colour of its FLOPs.",
        ),
        Section(
            "Errors",
            pictures=[errors],
            note="Diamonds are the backtest. Dots are the runs beside the law that was fitted to them all.",
        ),
        Section("To repeat it", code=results.command, note=f"moe-lightning {results.version}"),
    ]
    title = f"Forecast for {format_budget(results.budget)}" if results.budget else "Scaling laws"
    write_text(folder / PAGE, html_page(title, with_terms(sections, GLOSSARY)))
