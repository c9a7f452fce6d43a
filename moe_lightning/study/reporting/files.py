"""Writes a study's results: as data, as plots, as Markdown, and as one page that needs no other file."""

from pathlib import Path

from matplotlib.figure import Figure

from moe_lightning.report.html import html_page
from moe_lightning.report.markdown import markdown_page
from moe_lightning.report.plain_data import write_json
from moe_lightning.report.plot_style import figure_bytes
from moe_lightning.report.sections import Picture, Section
from moe_lightning.runs.atomic import replacing, write_text
from moe_lightning.study.reporting import plots
from moe_lightning.study.reporting.sections import detail_sections, reproduction_section
from moe_lightning.study.reporting.single_runs import single_run_sections
from moe_lightning.study.reporting.verdict import verdict_section
from moe_lightning.study.results import StudyResults

PAGE = "report.html"


def write_report(results: StudyResults, folder: Path) -> None:
    write_json(folder / "results.json", results)

    style = plots.style_for(results)
    search_plots = []
    with style.applied():
        description = "Validation loss of each arm, and its difference from the baseline"
        overview = write_plot(plots.overview(results, style), folder, "plot", description)
        if results.search:
            figure = plots.search_trials(results, results.search, style)
            search_plots.append(write_plot(figure, folder, "search", "Loss against each setting"))

    findings = [
        verdict_section(results),
        Section(pictures=[overview], note=style.note),
        *detail_sections(results, search_plots),
    ]
    reproduction = reproduction_section(results)
    write_text(folder / "results.md", markdown_page(results.title, [*findings, reproduction]))
    page = html_page(results.title, [*findings, *single_run_sections(results), reproduction])
    write_text(folder / PAGE, page)


def write_plot(figure: Figure, folder: Path, name: str, description: str) -> Picture:
    """Write it as PNG and as PDF."""
    contents = {file_format: figure_bytes(figure, file_format) for file_format in ("png", "pdf")}
    for file_format, content in contents.items():
        with replacing(folder / f"{name}.{file_format}") as file:
            file.write(content)
    return Picture(description, contents["png"], f"{name}.png")
