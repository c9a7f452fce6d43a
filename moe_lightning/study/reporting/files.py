"""Writes a study's results: as data, as plots, as Markdown and LaTeX, and as a page that stands alone."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from moe_lightning.report.html import html_page
from moe_lightning.report.latex import latex_tables
from moe_lightning.report.layout import NARROW, WIDE
from moe_lightning.report.markdown import markdown_page
from moe_lightning.report.plain_data import write_json
from moe_lightning.report.plot_style import figure_bytes
from moe_lightning.report.sections import Picture, Section
from moe_lightning.report.wording import join_names
from moe_lightning.runs.atomic import replacing, write_text
from moe_lightning.study.reporting import plots
from moe_lightning.study.reporting.order import page_sections
from moe_lightning.study.reporting.search_plot import search_plot
from moe_lightning.study.results import StudyResults

PAGE = "report.html"


def write_report(results: StudyResults, folder: Path) -> None:
    write_json(folder / "results.json", results)

    style = plots.style_for(results)
    search_plots = []
    with style.applied():
        description = "Validation loss of each arm, and its difference from the baseline"
        figure = plots.overview(results, style)
        overview = write_plot(figure, folder, "plot", description)
        curves = Picture(  # the page draws the differences itself
            "Validation loss of each arm",
            plots.wide_curves(figure, overview.png),
            narrow_png=figure_bytes(plots.narrow_curves(results, style)),
        )
        if results.search:
            draw = partial(search_plot, results, results.search, style)
            picture = write_plot(draw(WIDE), folder, "search", "Loss against each setting")
            search_plots.append(replace(picture, narrow_png=figure_bytes(draw(NARROW))))

    note = f"{curves_note(results)} {style.note}".rstrip()
    markdown = page_sections(
        results, folder, Section("Curves", pictures=[overview], note=note), search_plots, is_html=False
    )
    write_text(folder / "results.md", markdown_page(results.title, markdown))
    write_text(folder / "tables.tex", latex_tables(markdown))
    html = page_sections(
        results, folder, Section("Curves", pictures=[curves], note=note), search_plots, is_html=True
    )
    write_text(folder / PAGE, html_page(results.title, html))


def curves_note(results: StudyResults) -> str:
    note = (
        f"Validation loss against training {join_names(plots.costs_of(results))}. "
        "Each line is the mean over an arm's finished runs, in a band from the lowest to the highest."
    )
    if len(results.baseline_budgets) > 1:
        note += f" Diamonds are the ends of whole runs of {results.baseline}, of several lengths."
    return f"{note} The verdict compares only the ends of runs."


def write_plot(figure: Figure, folder: Path, name: str, description: str) -> Picture:
    """Write it as PNG and as PDF."""
    png = figure_bytes(figure)
    figure.set_layout_engine("none")  # laying it out takes longer than drawing it
    for file_format, content in (("png", png), ("pdf", figure_bytes(figure, "pdf"))):
        with replacing(folder / f"{name}.{file_format}") as file:
            file.write(content)
    return Picture(description, png, f"{name}.png")
