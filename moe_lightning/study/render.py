"""Sections as terminal text, Markdown and one HTML page. Names and samples stay text in all three."""

import base64
import json
import re
from collections.abc import Iterable
from typing import Any, TextIO

import jinja2
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moe_lightning.runs.atomic import replacing, write_text
from moe_lightning.study import plots, sections
from moe_lightning.study.schedule import Schedule
from moe_lightning.study.sections import Section
from moe_lightning.study.table import write_table
from moe_lightning.training.monitor.logs import verbatim

PLOT = "plot.png"
TEXT_COLUMNS = ("arm", "family", "model", "trial", "verdict")
UNWRAPPED = 1000


def print_sections(parts: Iterable[Section], file: TextIO) -> None:
    width = None if file.isatty() else UNWRAPPED
    console = Console(file=file, width=width, markup=False, highlight=False, emoji=False)
    for part in parts:
        console.print(Text(f"\n{part.heading}", style="bold"))
        if part.table:
            grid = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
            for head in part.table[0]:
                grid.add_column(
                    Text(head), justify="left" if head in TEXT_COLUMNS else "right", overflow="fold"
                )
            for row in part.table[1:]:
                grid.add_row(*map(Text, row))
            console.print(grid)
        for line in filter(None, [part.code, *(f"- {point}" for point in part.points), part.note]):
            console.print(f" {line}", soft_wrap=True)


def escape(text: str) -> str:
    # An underscore within a word is never emphasis, and names are full of them.
    text = re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"^(\s*)(\d+(?=[.)] )|(?=[-+] ))", r"\1\2\\", text)  # nor may a name start a list


def markdown(results: dict[str, Any]) -> str:
    def write(part: Section) -> str:
        blocks = [f"## {escape(part.heading)}", part.code and verbatim(part.code)]
        if part.table:
            head, *rows = ([escape(cell) for cell in row] for row in part.table)
            rule = ["---" if name in TEXT_COLUMNS else "---:" for name in part.table[0]]
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows)))
        blocks += ["\n".join(f"- {escape(point)}" for point in part.points), escape(part.note)]
        blocks.append(part.picture and f"![Loss against each setting]({part.picture})")
        return "\n\n".join(filter(None, blocks))

    plot = f"![Validation loss of each arm, and its difference from the baseline]({PLOT})"
    parts = [
        write(sections.verdict(results)),
        plot,
        escape(plots.Legend(results).note),
        *map(write, sections.details(results)),
    ]
    return "\n\n".join([f"# {escape(results['title'])}", *filter(None, parts)]) + "\n"


def template(name: str) -> jinja2.Template:
    """`name` is a path in the package."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("moe_lightning", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["embedded"] = lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return environment.get_template(name, globals={"text_columns": TEXT_COLUMNS})


def page(results: dict[str, Any], pictures: dict[str, bytes]) -> str:
    shown = {name: arm["shown"] for name, arm in results["arms"].items()}
    *details, reproduction = sections.details(results)
    return template("study/report.html").render(
        title=results["title"],
        verdict=sections.verdict(results),
        plot=pictures[PLOT],
        plot_note=plots.Legend(results).note,
        pictures=pictures,
        details=details,
        heat_maps=[
            (name, each["seed"], plots.heat_map(each["expert_usage"], each["moe_layers"]))
            for name, each in shown.items()
            if each["expert_usage"]
        ],
        samples=[(name, each["seed"], each["sample"]) for name, each in shown.items() if each["sample"]],
        reproduction=reproduction,
    )


def write_results(results: dict[str, Any], schedule: Schedule) -> None:
    folder, pictures = schedule.root, plots.pictures(results, plots.Legend(results))
    write_text(folder / "results.json", json.dumps(results, indent=1, allow_nan=False) + "\n")
    prices = {arm.name: price for arm in schedule.study.arms if (price := schedule.price(arm))}
    write_table(schedule.runs(), folder / "runs.csv", prices)
    for name, picture in pictures.items():
        with replacing(folder / name) as file:
            file.write(picture)
    write_text(folder / "results.md", markdown(results))
    write_text(folder / "report.html", page(results, pictures))
