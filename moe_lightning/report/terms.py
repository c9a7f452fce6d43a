"""Explains each term of a report in the section where the reader first meets it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from moe_lightning.report.sections import Section


@dataclass(frozen=True)
class Term:
    name: str
    meaning: str
    pattern: str = ""  # a regular expression for its forms; by default its name, or the plural of that

    def is_in(self, text: str) -> bool:
        pattern = self.pattern or f"{re.escape(self.name)}s?"
        return re.search(rf"(?<!\w)(?:{pattern})(?!\w)", text, re.IGNORECASE) is not None


def with_terms(sections: Iterable[Section], glossary: Sequence[Term]) -> list[Section]:
    """The sections, each with the terms that it is the first to use. Its own terms count as explained."""
    explained: set[str] = set()
    results = []
    for section in sections:
        explained.update(section.terms)
        text = "\n".join(texts_of(section))
        new = {
            term.name: term.meaning for term in glossary if term.name not in explained and term.is_in(text)
        }
        explained.update(new)
        results.append(replace(section, terms={**section.terms, **new}))
    return results


def texts_of(section: Section) -> Iterator[str]:
    yield from (section.heading, section.lead, *section.statements, section.note, *section.terms.values())
    for chart in section.charts:
        yield chart.title
        for estimate in chart.estimates:
            yield from (estimate.label, estimate.words, estimate.remark)
    if section.table:
        for row in (section.table.header, *section.table.rows):
            yield from row
    yield from (entry.text for entry in section.entries)
    yield from (picture.description for picture in section.pictures)
