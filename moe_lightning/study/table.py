"""runs.csv: a row for each run, for a spreadsheet and for `forecast --table`."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.prices import Price
from moe_lightning.runs.atomic import write_text
from moe_lightning.study.definition import dotted

RESULTS = (
    "active_parameters",
    "tokens",
    "val_loss",
    "val_bits_per_byte",
    "total_parameters",
    "flops_per_token",
    "steps",
    "train_seconds",
)
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What a spreadsheet would run, or turn into a number, a date or a truth value.
NOT_TEXT = re.compile(
    rf"\s*([-=+@'#＝＋－＠].*|true|false|(?=.*\d)([\d\s.,:/%$€£()e+-]|{MONTH}|[ap]m)+)",
    re.IGNORECASE | re.DOTALL,
)


def as_text(text: str) -> str:
    """An apostrophe goes before text that a spreadsheet would take for something else."""
    return f"'{text}" if NOT_TEXT.fullmatch(text) else text


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and NOT_TEXT.fullmatch(cell[1:]) else cell


def cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return as_text(value) if isinstance(value, str) else value


def write_table(runs: Iterable[PlannedRun], file: Path, prices: Mapping[str, Price] | None = None) -> None:
    """Of the runs that have ended. One that diverged has no loss. `prices` are by family.

    Rows whose `role` is "tuning" tried settings that were mostly not kept, and do not belong in a fit.
    """
    rows = []
    for run in {run.path: run for run in runs if run.has_ended}.values():
        summary, price = run.summary or {}, (prices or {}).get(run.family)
        name = run.path.relative_to(file.parent) if run.path.is_relative_to(file.parent) else run.path
        row = {"run": name.as_posix(), "family": run.family, "role": run.role, "seed": run.seed}
        row |= {key: summary.get(key) for key in RESULTS}
        is_priced = price and summary and run.role != "tuning"
        row["priced_seconds"] = price.seconds * run.steps if price and is_priced else None
        row["diverged"] = run.divergence
        rows.append(row | {key: value for key, value in dotted(run.settings) if key != "run_dir"})
    columns = list(
        dict.fromkeys(
            key for row in rows for key, value in row.items() if value is not None or key in RESULTS
        )
    )
    text = io.StringIO()
    csv.writer(text).writerows(
        [map(as_text, columns), *([cell(row.get(key)) for key in columns] for row in rows)]
    )
    write_text(file, f"\ufeff{text.getvalue()}")  # without that mark, Excel does not read it as UTF-8
