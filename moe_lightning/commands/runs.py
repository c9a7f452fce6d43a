"""List the runs under a folder: their state, the settings in which they differ, and their losses.

Runs whose losses compare are ranked.
"""

import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moe_lightning.commands.output import print_json, printable
from moe_lightning.commands.parsing import PlainParser
from moe_lightning.commands.shell import command
from moe_lightning.report.numbers import format_optional
from moe_lightning.report.sections import Section, make_table
from moe_lightning.report.terminal import print_sections
from moe_lightning.runs.listing import ListedRun, State, list_runs

WIDEST_COLUMNS = 50  # characters of the settings' names. Beyond that, one column holds all settings
BY_CHANCE = "A rank is no verdict, since seeds alone reorder close runs. For one, use"


def main(argv: list[str]) -> None:
    parser = PlainParser(prog="moe-lightning runs", description=__doc__)
    parser.add_argument(
        "folders", nargs="*", metavar="FOLDER", help="Where to look, at any depth. By default it is runs."
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object and nothing else.")
    flags = parser.parse_args(argv)
    roots = [Path(folder).expanduser() for folder in flags.folders or ["runs"]]
    runs = list_runs(roots)
    if flags.json:
        print_json({"runs": [as_json(run) for run in runs]})
    elif not runs:
        print(f"There are no runs under {', '.join(plain(root) for root in roots)}.")
    else:
        print_sections(sections(runs), sys.stdout)
        if any(run.rank for run in runs):
            print(f"\n{BY_CHANCE} {command('compare')} --runs.")


def as_json(run: ListedRun) -> dict[str, Any]:
    ours = {
        "folder": str(run.folder),
        "state": run.state.value,
        "group": run.group,
        "rank": run.rank,
        "unit": run.unit,
        "differs": run.differs,
        "notes": run.notes,
    }
    return {**ours, "steps": None, "val_loss": None, "val_bits_per_byte": None, **run.figures, **ours}


def plain(text: object) -> str:
    """Users' text on one line, with nothing that a terminal would obey."""
    return printable(str(text)).replace("\n", "\\n").replace("\t", "\\t")


def sections(runs: Sequence[ListedRun]) -> list[Section]:
    groups: dict[int | None, list[ListedRun]] = {}
    for run in runs:
        groups.setdefault(run.group if run.rank else None, []).append(run)
    found: list[Section] = []
    for number, members in groups.items():
        if number is None:
            heading = "Not ranked" if found else "Runs"
        else:
            text = "other" if found else "the same"
            heading = f"{len(members)} runs on {text} held-out text, ranked by {members[0].unit}"
        found.append(section(heading, members, has_others=sum(run.group is not None for run in runs) > 1))
    return found


def section(heading: str, runs: Sequence[ListedRun], has_others: bool) -> Section:
    columns, remark = settings_columns([run.differs for run in runs])
    rows = [figures_of(run) | cells for run, cells in zip(runs, columns, strict=True)]
    points = []
    for run in runs:
        notes = list(run.notes)
        if has_others and run.state is State.FINISHED and run.group and not run.rank:
            notes.append("no other run is known to be scored on its held-out text")
        if notes:
            points.append(plain(f"{run.folder}: {'; '.join(notes)}"))
    table = make_table(rows, text_columns=["run", "state", *columns[0]])
    return Section(heading, table=table, points=points, note=remark)


def figures_of(run: ListedRun) -> dict[str, str | None]:
    figures = run.figures
    steps = format_optional(figures.get("steps"), "{:,}")
    planned = run.record.config.trainer.max_steps if run.record else 0
    if steps and figures["steps"] < planned:
        steps += f" of {planned:,}"
    loss = format_optional(figures.get("val_loss"), "{:.4f}")
    if loss is None and figures.get("history"):
        loss = "{val_loss:.4f} at {step:,}".format(**figures["history"][-1])
    return {
        "rank": format_optional(run.rank, "{}"),
        "run": plain(run.folder),
        "state": run.state.value,
        "steps": steps,
        "loss": loss,
        "bits/byte": format_optional(figures.get("val_bits_per_byte"), "{:.4f}"),
    }


def settings_columns(differs: Sequence[Mapping[str, Any]]) -> tuple[list[dict[str, str | None]], str]:
    """Each run's cells, and a sentence with the values that they leave out."""
    shown = [{plain(key): shown_value(value) for key, value in each.items()} for each in differs]
    counts: dict[str, Counter[str]] = {}
    for values in shown:
        for key, value in values.items():
            counts.setdefault(key, Counter())[value] += 1
    usual = {key: count.most_common(1)[0][0] for key, count in counts.items()}
    varying = [key for key, count in counts.items() if len(count) > 1]
    cells: list[dict[str, str | None]]
    if len("".join(varying)) <= WIDEST_COLUMNS:
        cells = [{key: values.get(key) for key in varying} for values in shown]
        usual = {key: value for key, value in usual.items() if key not in varying}
        return cells, f"The same in these, but not in all runs: {assignments(usual)}" if usual else ""
    unusual = [{key: value for key, value in values.items() if value != usual[key]} for values in shown]
    cells = [{"settings": assignments(values, "\n")} for values in unusual]
    return cells, f"Where a row says nothing else: {assignments(usual)}"


def assignments(values: Mapping[str, str], separator: str = "  ") -> str:
    return separator.join(f"{key}={value}" for key, value in values.items())


def shown_value(value: Any) -> str:
    """Paths are relative to the working folder, and a class or a section is not written out."""
    if isinstance(value, Mapping) and {"num_experts", "top_k"} <= value.keys():
        return plain(f"{{num_experts: {value['num_experts']}, top_k: {value['top_k']}, ...}}")
    if isinstance(value, Mapping) and ("class_path" in value or None in value.values()):
        return plain(value.get("class_path", "{...}"))
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    return plain(text.replace(f"{Path.cwd()}/", "") if Path.cwd().name else text)
