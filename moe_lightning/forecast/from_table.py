"""A forecast from a table of runs that were trained anywhere."""

from collections.abc import Sequence
from pathlib import Path

from moe_lightning.errors import UserError, require
from moe_lightning.forecast.caveats import Evidence
from moe_lightning.forecast.gathering import gather, predict
from moe_lightning.forecast.laws.families import Forecast
from moe_lightning.forecast.question import Question
from moe_lightning.forecast.reporting.files import FinishedForecast, write_data, write_report
from moe_lightning.forecast.table import PLANNED_COLUMNS, TableRow, families_of, read_table
from moe_lightning.study.running.manifest import name_suffix


def forecast_from_table(
    table: Path,
    question: Question,
    command: str,
    planned_table: Path | None = None,
    baseline: str | None = None,
    folder: Path | None = None,
) -> FinishedForecast:
    """`planned_table` lists runs whose losses are to be predicted."""
    needs_speed = question.budget is not None and question.budget.unit == "seconds"
    require(
        question.flops_per_second or not needs_speed,
        "a table does not say how fast its models train. Give --budget in FLOPs, or add --flops_per_second",
    )
    rows = read_table(table)
    planned = read_table(planned_table, PLANNED_COLUMNS) if planned_table else None
    baseline = choose_baseline(rows, baseline)

    forecast = Forecast(families_of(rows, question.flops_per_second), baseline, question)
    predictions = [predict(forecast, row) for row in planned] if planned else None
    results = gather(Evidence(forecast, rows=rows, predictions=predictions), command)

    if folder is None:
        folder = Path("runs", f"forecast-{table.stem}-{name_suffix([rows, planned, question, baseline])}")
    write_data(results, folder)
    write_report(results, folder)
    return FinishedForecast(folder, results)


def choose_baseline(rows: Sequence[TableRow], named: str | None) -> str:
    families = {row.family.casefold(): row.family for row in rows}
    if not named:
        return families.get("dense", rows[0].family)
    if named.casefold() not in families:
        raise UserError(f"--baseline must be one of the table's families: {', '.join(families.values())}")
    return families[named.casefold()]
