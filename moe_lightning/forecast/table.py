"""Reads a table of runs, as scripts and spreadsheets save one."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_lightning.errors import UserError
from moe_lightning.forecast.counts import LARGEST_COUNT, SMALLEST_COUNT, parse_count, parse_number
from moe_lightning.forecast.laws.families import FamilyRuns
from moe_lightning.forecast.laws.frontier import MAX_COMPUTE_RATIO, CandidateModel
from moe_lightning.forecast.laws.law import FEWEST_RUNS, FinishedRun
from moe_lightning.report.spreadsheet import from_text

PLANNED_COLUMNS = ("family", "active_parameters", "tokens")
FINISHED_COLUMNS = (*PLANNED_COLUMNS, "val_loss")
DELIMITERS = ",;\t|"
NO_LOSS = ("", "nan", "inf", "null", "none", "na", "n/a", "#n/a", "-", "–", "diverged")
SUMMARY_ROW = re.compile(r"((grand|sub) ?)?(totals?|sum|mean|average|median)\W*", re.IGNORECASE)
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
MAX_LINES_BEFORE_HEADER = 30
MAX_MEGABYTES = 16
MAX_ROWS = 5000
MAX_FAMILIES = 50
MAX_NAME_LENGTH = 100
LARGEST_LOSS = 100
FLOPS_PER_PARAMETER = 6  # for each token, since a table does not say what its models are
CANDIDATE_SIZES = 2000


class TableRow(NamedTuple):
    line: int
    family: str
    active_parameters: float
    tokens: float
    total_parameters: float | None = None
    val_loss: float | None = None  # None for a run that is planned, or has diverged


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def read_table(path: Path, columns: Sequence[str] = FINISHED_COLUMNS) -> list[TableRow]:
    rows = []
    spellings: dict[str, str] = {}  # a family keeps the upper and lower case of its first row
    lines = list(read_cells(path, columns))
    rows_of = Counter(cells["family"] for _, cells in lines)
    for line, cells in lines:
        if cells.get("role") == "tuning":  # a study's runs.csv lists settings that were tried and not kept
            continue
        is_summary = SUMMARY_ROW.fullmatch(cells["family"]) and rows_of[cells["family"]] < FEWEST_RUNS
        if is_summary and "val_loss" in columns:  # a spreadsheet's, unless it has the runs of a family
            continue
        try:
            row = parse_row(line, cells, has_loss="val_loss" in columns)
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from None
        rows.append(row._replace(family=spellings.setdefault(row.family.casefold(), row.family)))
        if len(rows) > MAX_ROWS or len(spellings) > MAX_FAMILIES:
            raise UserError(f"{path} has more than {MAX_ROWS:,} runs or {MAX_FAMILIES} families. Split it")
    if not rows:
        raise UserError(f"{path} has a header and no runs. Add a row for each run")
    return rows


def read_cells(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its cells by column."""
    if path.stat().st_size > MAX_MEGABYTES * 2**20:
        raise UserError(f"{path} is larger than {MAX_MEGABYTES} MB. Give a row for each run, not each step")
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
        header = find_header(lines, columns, path)
        width = max(number for number, name in enumerate(header.names, 1) if name)
        reader = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=True)
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            is_comment = cells[0].startswith("#") and len(cells) < width
            repeats_header = [column_name(cell) for cell in cells] == header.names
            if is_comment or repeats_header:
                continue
            line = header.line + reader.line_num
            if len(cells) < width or any(cells[len(header.names) :]):
                raise UserError(
                    f"{path}, line {line}: {len(cells)} cell(s), but the header has {width}. Remove the "
                    f"line if it is no run, or put quotes round a cell that holds {header.delimiter!r}"
                )
            yield line, dict(zip(header.names, cells, strict=False))
    except (UnicodeError, csv.Error):
        raise UserError(f"{path} is not a CSV file in UTF-8. Save it as one") from None


def column_name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.strip().lower()).strip("_")


def find_header(lines: list[str], columns: Sequence[str], path: Path) -> Header:
    """The first row that names all the columns."""
    fewest_missing = list(columns)
    for line, text in enumerate(lines[:MAX_LINES_BEFORE_HEADER], 1):
        for delimiter in DELIMITERS:
            names = [column_name(cell) for cell in next(csv.reader([text], delimiter=delimiter), [])]
            missing = [column for column in columns if column not in names]
            if missing:
                fewest_missing = min(fewest_missing, missing, key=len)
                continue
            repeated = [name for name in (*columns, "total_parameters") if names.count(name) > 1]
            if repeated:
                raise UserError(f"{path}, line {line}: two columns are named {repeated[0]}. Rename one")
            return Header(line, delimiter, names)
    raise UserError(
        f"{path} has no column named {', '.join(fewest_missing)}. Its header must name {', '.join(columns)}"
    )


def parse_row(line: int, cells: dict[str, str], has_loss: bool) -> TableRow:
    family = " ".join(from_text(cells["family"]).split())
    if not 0 < len(family) <= MAX_NAME_LENGTH or CONTROL_CHARACTER.search(family):
        raise UserError(
            f"family must be a name of 1 to {MAX_NAME_LENGTH} printable characters, not {family[:40]!r}"
        )
    if has_loss and cells["val_loss"].lower() in NO_LOSS:
        return TableRow(line, family, 0, 0)  # a study leaves the counts of a run that diverged empty too
    return TableRow(
        line,
        family,
        active_parameters=read_count(cells, "active_parameters"),
        tokens=read_count(cells, "tokens"),
        total_parameters=read_count(cells, "total_parameters") if cells.get("total_parameters") else None,
        val_loss=read_loss(cells["val_loss"]) if has_loss else None,
    )


def read_count(cells: dict[str, str], column: str) -> float:
    count = parse_count(cells[column])
    if math.isnan(count):
        raise UserError(
            f"{column} is {cells[column][:40]!r}. Write a count from {SMALLEST_COUNT} to {LARGEST_COUNT:g}, "
            "in full, or without a comma as in 1.3e9, 1.3B or 1300M"
        )
    return count


def read_loss(text: str) -> float:
    loss = parse_number(text, decimal_comma="," in text)
    if not 0 < loss < LARGEST_LOSS:
        raise UserError(
            f"val_loss is {text[:40]!r}. Write a loss above 0 and below {LARGEST_LOSS}, "
            "or leave it empty for a run that failed"
        )
    return loss


def families_of(rows: Sequence[TableRow], flops_per_second: float | None = None) -> list[FamilyRuns]:
    def seconds(flops_per_token: Any, tokens: Any) -> Any:
        return flops_per_token * tokens / flops_per_second

    families = []
    for name in dict.fromkeys(row.family for row in rows):
        own_rows = [row for row in rows if row.family == name]
        runs = []
        for row in own_rows:
            if row.val_loss is not None:
                flops = FLOPS_PER_PARAMETER * row.active_parameters * row.tokens
                runs.append(FinishedRun(row.active_parameters, row.tokens, row.val_loss, flops))
        runs = list(dict.fromkeys(runs))  # a row that is listed twice is one run
        families.append(
            FamilyRuns(name, runs, candidates_around(own_rows), seconds if flops_per_second else None)
        )
    return families


def candidates_around(rows: Sequence[TableRow]) -> list[CandidateModel]:
    """A fine grid of sizes, since a table does not say which models can be built."""
    seen = [row.active_parameters for row in rows if row.val_loss is not None] or [SMALLEST_COUNT]
    grid = np.geomspace(min(seen) / MAX_COMPUTE_RATIO, max(seen) * MAX_COMPUTE_RATIO, CANDIDATE_SIZES)
    sizes = np.unique(grid.round())

    totals: Sequence[float | None] = [None] * len(sizes)
    known = sorted((row.active_parameters, row.total_parameters) for row in rows if row.total_parameters)
    if known:
        # Beyond the runs, the ratio of total to active parameters stays that of the nearest.
        ln_active, ln_total = np.log(known).T
        ratios = np.exp(np.interp(np.log(sizes), ln_active, ln_total - ln_active))
        totals = (sizes * ratios).round().tolist()

    return [
        CandidateModel(active, total, FLOPS_PER_PARAMETER * active)
        for active, total in zip(sizes.tolist(), totals, strict=True)
    ]
