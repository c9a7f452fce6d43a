"""Shows sections in a terminal."""

from collections.abc import Iterable
from typing import TextIO

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from moe_lightning.report.sections import Entry, Section, Table

UNWRAPPED_WIDTH = 1000  # for a file or a pipe, where a wrapped table would be hard to search


def print_sections(sections: Iterable[Section], file: TextIO) -> None:
    width = None if file.isatty() else UNWRAPPED_WIDTH
    console = Console(file=file, width=width, markup=False, highlight=False, emoji=False)
    for section in sections:
        console.print(Text(f"\n{section.heading}", style="bold"))
        if section.lead:
            console.print(Text(f" {section.lead}", style="bold"), soft_wrap=True)
        if section.table:
            console.print(rich_table(section.table))
        points = [f"- {point}" for point in section.statements]
        entries = [line for entry in section.entries for line in entry_lines(entry)]
        for line in (section.code, *points, *entries, section.note):
            if line:
                console.print(f" {line}", soft_wrap=True)


def entry_lines(entry: Entry) -> list[str]:
    return [f"- {entry.name}: {entry.text}", *(f"    {command.text}" for command in entry.commands)]


def rich_table(table: Table) -> rich.table.Table:
    grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for index, heading in enumerate(table.header):
        is_text = index in table.text_columns
        grid.add_column(Text(heading), justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(Text, row))
    return grid
