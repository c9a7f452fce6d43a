"""runs.csv: a row for each run, for a spreadsheet and for `forecast --table`."""

from typing import Any

from moe_lightning.launch.planned import PlannedRun
from moe_lightning.report.spreadsheet import csv_text
from moe_lightning.runs.atomic import write_text
from moe_lightning.study.design.definition import dotted
from moe_lightning.study.running.runs import StudyRuns

SUMMARY_COLUMNS = (
    "active_parameters",
    "tokens",
    "val_loss",
    "val_bits_per_byte",
    "total_parameters",
    "flops_per_token",
    "steps",
    "train_seconds",
)


def write_table(runs: StudyRuns) -> None:
    """List the runs that have ended. One that diverged has no loss."""
    rows = [row_of(run, runs) for run in runs.known() if run.has_ended]
    used = [key for row in rows for key, value in row.items() if value is not None or key in SUMMARY_COLUMNS]
    write_text(runs.root / "runs.csv", csv_text(list(dict.fromkeys(used)), rows))


def row_of(run: PlannedRun, runs: StudyRuns) -> dict[str, Any]:
    summary = run.summary or {}
    path = run.path.relative_to(runs.root) if run.path.is_relative_to(runs.root) else run.path
    price = runs.price(run.arm)
    priced_seconds = None
    if price and summary and run.role != "tuning":  # a trial's step may differ from the one that was timed
        priced_seconds = price.seconds * run.steps
    return {
        "run": path.as_posix(),
        "family": run.arm,  # the column by which `forecast --table` groups runs
        "role": run.role,
        "seed": run.seed,
        **{key: summary.get(key) for key in SUMMARY_COLUMNS},
        "priced_seconds": priced_seconds,
        "diverged": run.divergence,
        **{key: value for key, value in dotted(run.config.to_dict()) if key != "run_dir"},
    }
