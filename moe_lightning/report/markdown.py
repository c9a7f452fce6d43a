"""Shows sections as Markdown, in which users' names stay text."""

import re
from collections.abc import Iterable

from moe_lightning.report.sections import Section, Table
from moe_lightning.training.monitor.verbatim import verbatim

# An underscore within a word is never emphasis. Names are full of those, so they are left alone.
MARKUP = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")
LIST_MARKER = re.compile(r"^(\s*)(\d+(?=[.)] )|(?=[-+] ))")


def escape(text: str) -> str:
    text = MARKUP.sub(r"\\\g<0>", text)
    return LIST_MARKER.sub(r"\1\2\\", text)


def markdown_page(title: str, sections: Iterable[Section]) -> str:
    blocks = [f"# {escape(title)}"]
    for section in sections:
        blocks += section_blocks(section)
    return "\n\n".join(blocks) + "\n"


def section_blocks(section: Section) -> list[str]:
    blocks = []
    if section.heading:
        blocks.append(f"## {escape(section.heading)}")
    if section.lead:
        blocks.append(f"**{escape(section.lead)}**")
    if section.code:
        blocks.append(verbatim(section.code))
    if section.table:
        blocks.append(markdown_table(section.table))
    if section.statements:
        blocks.append("\n".join(f"- {escape(statement)}" for statement in section.statements))
    for entry in section.entries:
        blocks.append(definition(entry.name, entry.text))
        if entry.commands:
            blocks.append(verbatim("\n".join(f"# {each.purpose}\n{each.text}" for each in entry.commands)))
    for picture in section.pictures:
        blocks.append(f"![{escape(picture.description)}]({picture.file})")
    if section.note:
        blocks.append(escape(section.note))
    if section.terms:
        blocks.append("\n".join(f"> - {definition(*term)}" for term in section.terms.items()))
    return blocks


def definition(name: str, meaning: str) -> str:
    return f"**{escape(name.strip())}:** {escape(meaning)}"


def markdown_table(table: Table) -> str:
    header = [escape(heading) for heading in table.header]
    rule = ["---" if index in table.text_columns else "---:" for index in range(len(header))]
    rows = [[escape(cell) for cell in row] for row in table.rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
