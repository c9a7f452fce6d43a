"""Shows tables as LaTeX, in which users' text stays text. They need booktabs, and a float graphicx."""

import re
from collections.abc import Iterable, Sequence

from moe_lightning.report.sections import Section, Table

# What LaTeX would obey, or print as another character, or lacks in its default fonts.
SPELLINGS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    # At the start of a row, the line break before it would take these as its options.
    "[": "{[}",
    "*": "{*}",
    "–": "--",
    "×": r"$\times$",
    "±": r"$\pm$",
    "−": "$-$",
    "α": r"$\alpha$",
    "β": r"$\beta$",
}
MINUS_SIGN = re.compile(r"(?<![^\s(])-(?=\d)")
HYPHEN_BEFORE_HYPHEN = re.compile("-(?=-)")  # which would join into a dash
NEEDS = r"% Needs \usepackage{booktabs,graphicx}. Names in other scripts than Latin need XeLaTeX or LuaLaTeX."
SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"


def escape(text: str) -> str:
    pieces = HYPHEN_BEFORE_HYPHEN.split(" ".join(text.split()))
    return "-{}".join(piece.translate(str.maketrans(SPELLINGS)) for piece in pieces)


def latex_row(cells: Sequence[str], table: Table) -> str:
    written = []
    for index, cell in enumerate(cells):
        is_text = index in table.text_columns
        written.append(escape(cell if is_text else MINUS_SIGN.sub("−", cell)))
    return rf"{' & '.join(written)} \\"


def latex_header(table: Table) -> str:
    """A heading that would make its column of figures wider takes two lines."""
    written = []
    for index, heading in enumerate(table.header):
        widest = max((len(row[index]) for row in table.rows), default=0)
        above, _, below = heading.rpartition(" ")
        if above and len(heading) > widest and index not in table.text_columns:
            written.append(rf"\shortstack[r]{{{escape(above)}\\{escape(below)}}}")
        else:
            written.append(escape(heading))
    return rf"{' & '.join(written)} \\"


def latex_table(table: Table) -> str:
    alignment = "".join("l" if index in table.text_columns else "r" for index in range(len(table.header)))
    lines = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        latex_header(table),
        r"\midrule",
        *(latex_row(row, table) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines)


def latex_tables(sections: Iterable[Section]) -> str:
    """A file for `\\input`, with a float for each table, whose caption is its heading and its note."""
    blocks = [NEEDS]
    for section in sections:
        if section.table:
            caption = escape(f"{section.heading}. {section.note}")
            lines = [
                r"\begin{table}[htbp]",
                r"\centering\small",
                rf"\caption{{{caption}}}",
                f"{SHRINK_TO_FIT}{{%\n{latex_table(section.table)}}}",
                r"\end{table}",
            ]
            blocks.append("\n".join(lines))
    return "\n\n".join(blocks) + "\n"
