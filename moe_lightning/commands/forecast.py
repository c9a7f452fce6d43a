"""Fit scaling laws to small runs, and say which family is best for a budget, how large, and how surely."""

import math
import shlex
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from moe_lightning.commands.compare import read_definition
from moe_lightning.commands.launching import add_launcher_flags, make_launcher, timing_of
from moe_lightning.commands.output import print_json
from moe_lightning.commands.parsing import Parser, PlainParser
from moe_lightning.commands.settings import Settings
from moe_lightning.commands.shell import short
from moe_lightning.commands.study_arms import resolve
from moe_lightning.data.cache import fingerprint
from moe_lightning.errors import UserError, require, warn
from moe_lightning.forecast import sections, verification
from moe_lightning.forecast.clock import Clock
from moe_lightning.forecast.ladder import Ladder
from moe_lightning.forecast.ladder_results import describe_forecast, describe_ladder, out_of_reach
from moe_lightning.forecast.plans import Budget, Question
from moe_lightning.forecast.report import write_report
from moe_lightning.forecast.results import Forecast
from moe_lightning.forecast.table import PLANNED, families_of, parse_count, read_table
from moe_lightning.launch.runner import Launcher, Ready, unfinished
from moe_lightning.signals import Interrupted
from moe_lightning.study.definition import AUTOMATIC, ArmDefinition, Protocol
from moe_lightning.study.folder import StudyFolder
from moe_lightning.study.render import print_sections
from moe_lightning.study.table import write_table


def main(argv: list[str]) -> None:
    command = shlex.join(["moe-lightning", "forecast", *argv])
    has_table = any(word.partition("=")[0] == "--table" for word in argv)
    (from_table if has_table else from_config)(argv, command)


def add_question_flags(parser: Parser | PlainParser) -> None:
    parser.add_argument("--budget", help="FLOPs, as in 1e20, or device time, as in 10min or 500h.")
    parser.add_argument("--max_parameters", help="The most total parameters that a plan may have, as in 7B.")
    parser.add_argument(
        "--flops_per_second",
        type=float,
        help="What another device sustains in training. Times are then assumed.",
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object and nothing else.")


def read_question(flags: Any) -> Question:
    budget = None if flags.budget is None else Budget.parse(str(flags.budget))
    limit = None if flags.max_parameters is None else parse_count(str(flags.max_parameters))
    require(
        limit is None or limit > 0, "--max_parameters must be a count from 1000, as in 500000, 1.3e9 or 7B"
    )
    require(limit is None or budget, "--max_parameters limits a plan. Give a --budget too")
    rate = flags.flops_per_second
    require(rate is None or 1e6 <= rate < math.inf, "--flops_per_second must be at least 1e6, as in 4e14")
    return Question(budget, limit, rate)


def from_table(argv: list[str], command: str) -> None:
    parser = PlainParser(prog="moe-lightning forecast", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--table", required=True, help="A CSV file: family, active_parameters, tokens, val_loss."
    )
    parser.add_argument("--predict", help="A table of planned runs, without val_loss.")
    parser.add_argument(
        "--baseline", help="The family that the others are set against. Default: dense, or the first."
    )
    parser.add_argument("--run_dir", help="Where the report goes. Default: a folder under runs/.")
    add_question_flags(parser)
    flags = parser.parse_args(argv)
    budget, _, rate = question = read_question(flags)
    require(
        rate or not budget or budget.unit == "flops",
        "a table does not say how fast its models train. Give --budget in FLOPs, or add --flops_per_second",
    )
    table = Path(flags.table).expanduser()
    rows = read_table(table)
    planned = None if flags.predict is None else read_table(Path(flags.predict).expanduser(), PLANNED)
    names = {row.family.casefold(): row.family for row in rows}
    baseline = names.get(flags.baseline.casefold()) if flags.baseline else names.get("dense", rows[0].family)
    require(baseline, f"--baseline must be one of the table's families: {', '.join(names.values())}")

    notes = []
    if failed := [str(row.line) for row in rows if row.val_loss is None]:
        notes.append(f"Left out {len(failed)} run(s) without a loss, from line {failed[0]} on.")
    forecast = Forecast(families_of(rows, rate), str(baseline), question)
    results = {**forecast.describe(planned, notes), "command": command}
    digest = fingerprint([rows, planned, question, baseline])[:8]
    folder = Path(flags.run_dir or f"runs/forecast-{table.stem}-{digest}").expanduser()
    show(results, write_report(forecast, results, folder), flags.json)


def add_ladder_flags(parser: Parser) -> None:
    add_question_flags(parser)
    parser.add_argument("--table", help="Runs that exist, in place of a ladder. See --table=FILE --help.")
    parser.add_argument("--widths", type=list[int] | None, help="null: 1/4 to 3/4 of model.arch.d_model.")
    parser.add_argument(
        "--tokens", type=list[int | float | str] | None, help="null: 1/4, 1/2 and all of the config's."
    )
    parser.add_argument(
        "--experts", type=list[int], default=[], help="Further families: these numbers of experts."
    )
    parser.add_argument(
        "--dry_run", action="store_true", help="Print the ladder and its cost, and train nothing."
    )
    parser.add_argument(
        "--verify", action="store_true", help="Train the plans, and set them beside the forecast."
    )
    parser.add_class_arguments(Protocol, instantiate=False)
    add_launcher_flags(parser)


def open_ladder(argv: list[str]) -> tuple[Ladder, Settings, list[Trainer]]:
    """The families are the config and its dense twin, or the arms of a study file."""
    definition, name, arguments = read_definition(argv)
    base = Settings(arguments, "forecast", __doc__, add_ladder_flags)
    require(
        arguments.files, "name a --config to plan a ladder from, such as quickstart, or a --table of runs"
    )
    for key in ("budgets", "equal_time"):
        if base.config[key] != getattr(Protocol(), key):
            warn(f"{key} has no effect on a forecast")
    if definition is AUTOMATIC:
        require(
            base.arch.moe, "this config is dense, so it has no MoE family. Set --model.arch.moe.num_experts=8"
        )
        definition = replace(definition, arms=[arm for arm in definition.arms if arm.twin != "total"])
    more = [
        ArmDefinition(f"moe_{n}", {"model.arch.moe.num_experts": n})
        for n in dict.fromkeys(base.config.experts)
    ]
    require(
        {arm.name for arm in more}.isdisjoint(arm.name for arm in definition.arms), "--experts repeats an arm"
    )
    study, trainers = resolve(replace(definition, arms=[*definition.arms, *more]), base)
    seeds = study.seeds if base.config.seeds else study.seeds[:1]  # the law averages over the runs already
    study = replace(study, protocol=replace(study.protocol, seeds=seeds, budgets=[], equal_time=False))
    # Further families, widths, tokens and budgets share the folder, and so the runs that are there.
    own = StudyFolder.named_after(
        name or base.name, replace(study, arms=study.arms[: len(definition.arms)])
    ).path
    root = arguments.flagged("run_dir") or own.with_name(own.name.replace("compare", "forecast", 1))
    tokens = base.config.tokens and [parse_count(str(each), smallest=1) for each in base.config.tokens]
    require(all(each > 0 for each in tokens or []), "--tokens must be counts, as in --tokens=[5e5,1M,2M]")
    return (
        Ladder(study, Path(root).expanduser(), base.config.widths, tokens and list(map(round, tokens))),
        base,
        trainers,
    )


def from_config(argv: list[str], command: str) -> None:
    ladder, base, trainers = open_ladder(argv)
    flags, study, question = base.config, ladder.study, read_question(base.config)
    require(question.budget or not flags.verify, "--verify trains the plans for a budget. Give a --budget")
    StudyFolder(ladder.root).check(study)
    folder = ladder.folder_for(question)
    with tempfile.TemporaryDirectory(prefix="moe-lightning-") as scratch, ExitStack() as stack:
        launcher, alone = (
            make_launcher(base, trainers, parallel, ladder.root, Path(scratch))
            for parallel in (study.protocol.parallel, 1)  # a plan has the device to itself
        )
        file = (Path(scratch) if flags.dry_run else folder) / "clock.json"
        clock = Clock(ladder, file, alone, timing_of(base), trainers[0].world_size, question.flops_per_second)
        if not flags.dry_run:
            refuse_out_of_reach(clock, question)  # as far as that is known without prices
            stack.enter_context(StudyFolder(ladder.root).claimed(study))
        if flags.launcher == "local" or not flags.dry_run:
            clock.price_ladder()
        work = describe_ladder(clock, question.budget)
        print_sections([sections.ladder(work)], sys.stderr if flags.json else sys.stdout)
        if flags.dry_run:
            return print_json({"ladder": work}) if flags.json else None
        refuse_out_of_reach(clock, question)

        train(launcher, ladder.runs, ladder.root)
        write_table(ladder.runs(), ladder.root / "runs.csv")
        forecast = clock.forecast(question)
        results = verification.as_first_written(
            describe_forecast(forecast, clock) | {"command": command}, folder
        )
        plans = verification.write_plans(ladder, results, folder)
        report, runs = (
            write_report(forecast, results, folder),
            [run for each in plans.values() for run in each],
        )
        if flags.verify:
            print(f"the forecast is written down in {short(folder)}", file=sys.stderr)
            train(launcher, lambda: runs, ladder.root)
        if runs and all(run.has_ended for run in runs):
            results = verification.with_measurements(forecast, results, plans, study.protocol.parallel == 1)
            write_report(forecast, results, folder)
    show(results, report, flags.json)


def refuse_out_of_reach(clock: Clock, question: Question) -> None:
    if needed := out_of_reach(clock, question.budget):
        raise UserError(sections.refusal("any family", needed))


def train(launcher: Launcher, ready: Ready, root: Path) -> None:
    try:
        for run in launcher.train(ready):
            outcome = "diverged" if run.loss is None else f"loss {run.loss:.4f}"
            print(
                f"{run.path.relative_to(root)}: {outcome}; {len(unfinished(ready))} to go",
                file=sys.stderr,
                flush=True,
            )
    except Interrupted:
        print("\nThe same command continues the forecast.", file=sys.stderr)
        raise


def show(results: dict[str, Any], report: Path, as_json: bool) -> None:
    if as_json:
        return print_json({**results, "report": str(report)})
    print_sections([*sections.details(results), *sections.conclusions(results)], sys.stdout)
    print(f"\nreport  {short(report)}")
