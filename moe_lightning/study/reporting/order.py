"""Which sections a study's report has, and in what order, on a page and in a terminal."""

from collections.abc import Sequence
from pathlib import Path

from moe_lightning.report.sections import Picture, Section
from moe_lightning.report.terms import with_terms
from moe_lightning.study.reporting.arms import arms_section
from moe_lightning.study.reporting.glossary import GLOSSARY
from moe_lightning.study.reporting.sections import detail_sections, reproduction_section
from moe_lightning.study.reporting.single_runs import single_run_sections
from moe_lightning.study.reporting.verdict import verdict_section
from moe_lightning.study.results import StudyResults
from moe_lightning.study.why.sections import why_sections


def page_sections(
    results: StudyResults, folder: Path, curves: Section, search_plots: Sequence[Picture], is_html: bool
) -> list[Section]:
    sections = [
        verdict_section(results),
        *why_sections(results),
        curves,
        arms_section(results, folder),
        *detail_sections(results, search_plots),
        *(single_run_sections(results) if is_html else ()),
        reproduction_section(results),
    ]
    return with_terms(sections, GLOSSARY)


def terminal_sections(results: StudyResults) -> list[Section]:
    """A terminal is read from its last lines, so the verdict ends it."""
    return [
        *detail_sections(results),
        reproduction_section(results),
        *why_sections(results),
        verdict_section(results),
    ]
