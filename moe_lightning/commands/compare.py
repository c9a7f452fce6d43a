"""Train an MoE and its dense twins over several seeds, and say which is better. Or run a study file."""

import shlex
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from moe_lightning.commands.config import Arguments, read_arguments
from moe_lightning.commands.launching import add_launcher_flags, make_launcher, timing_of
from moe_lightning.commands.output import print_json
from moe_lightning.commands.parsing import Parser, PlainParser, add_json_flag
from moe_lightning.commands.settings import Settings
from moe_lightning.commands.shell import program, short
from moe_lightning.commands.study_arms import resolve
from moe_lightning.errors import UserError, require, warn
from moe_lightning.launch.runner import Launcher, LocalLauncher, format_duration, price_steps
from moe_lightning.signals import Interrupted
from moe_lightning.study import existing, render, results, sections
from moe_lightning.study.definition import AUTOMATIC, Definition, Protocol, is_study, parse_definition
from moe_lightning.study.estimates import Pace, measure_paces, work_left
from moe_lightning.study.folder import StudyFolder, locked
from moe_lightning.study.schedule import Schedule, WholeRunSchedule

RUNS_HELP = "Judge runs that exist, and train nothing. The first group is the baseline."


def main(argv: list[str]) -> None:
    command = shlex.join(["moe-lightning", "compare", *argv])
    if any(word.partition("=")[0] == "--runs" for word in argv):
        return judge_existing(argv, command)
    definition, name, arguments = read_definition(argv)
    base = Settings(arguments, "compare", __doc__, add_flags)
    named = arguments.flagged("run_dir")  # the flag alone: a run's config.yaml holds that run's folder
    study, trainers = resolve(definition, base)
    folder = StudyFolder(named) if named else StudyFolder.named_after(name or base.name, study)
    manifest, timing = folder.check(study), timing_of(base)
    schedule = (WholeRunSchedule if manifest["format_version"] == 1 else Schedule)(study, folder.path)
    with tempfile.TemporaryDirectory(prefix="moe-lightning-") as scratch:
        launcher = make_launcher(base, trainers, runs_at_once(schedule, base), folder.path, Path(scratch))
        slots = len(launcher.slots) if isinstance(launcher, LocalLauncher) else None
        paces = {arm.name: Pace() for arm in study.arms}  # a login node's speed says nothing
        if isinstance(launcher, LocalLauncher):
            paces = measure_paces(schedule, launcher)
        plan = results.describe_work(schedule, paces, slots)
        render.print_sections(sections.plan(plan), sys.stderr if base.config.json else sys.stdout)
        if base.config.dry_run:
            return print_json(plan) if base.config.json else None
        with folder.claimed(study):
            print(file=sys.stderr)
            try:
                train_all(schedule, launcher, paces, slots)
                if runs := schedule.runs_to_price():
                    price_steps(launcher, runs, schedule.clock_file, timing)
                    train_all(schedule, launcher, paces, slots)
            except Interrupted:
                print("\nThe same command continues the study.", file=sys.stderr)
                raise
            found = results.gather(schedule, command, manifest)
            render.write_results(found, schedule)
    print_results(found, folder.path, base.config.json, folder.path)


def add_flags(parser: Parser) -> None:
    parser.add_class_arguments(Protocol, instantiate=False)
    add_launcher_flags(parser)
    parser.add_argument("--runs", nargs="+", metavar="NAME=GLOB", help=RUNS_HELP)
    parser.add_argument("--dry_run", action="store_true", help="Print the plan, and train nothing.")
    add_json_flag(parser)


def runs_at_once(schedule: Schedule, base: Settings) -> int:
    protocol = schedule.study.protocol
    if not (isinstance(schedule, WholeRunSchedule) and protocol.equal_time):
        return protocol.parallel
    began = f"the study in {schedule.root} began with times from whole runs, which must go one at a time"
    require(base.config.launcher == "local", f"{began} on one machine. Name another --run_dir")
    if protocol.parallel > 1:
        warn(f"{began}, so parallel is not used")
    return 1


def train_all(schedule: Schedule, launcher: Launcher, paces: dict[str, Pace], slots: int | None) -> None:
    for run in launcher.train(schedule.runs):
        if summary := run.summary:  # a whole run gives a better estimate than its first steps
            paces[run.family] = paces[run.family]._replace(step_seconds=summary["train_seconds"] / run.steps)
        line = f"{run.path.relative_to(schedule.root)}: "
        line += (
            f"loss {run.loss:.4f} in {format_duration(summary['train_seconds'])}" if summary else "diverged"
        )
        if left := work_left(schedule, paces):
            line += f"; {len(left)} to go" + (
                f", about {format_duration(sum(left) / slots)}" if slots else ""
            )
        print(line, file=sys.stderr, flush=True)


def judge_existing(argv: list[str], command: str) -> None:
    parser = PlainParser(prog="moe-lightning compare", description=RUNS_HELP, allow_abbrev=False)
    parser.add_argument("--runs", nargs="+", action="extend", metavar="NAME=GLOB")
    parser.add_argument("--run_dir", help="The folder for the report.")
    parser.add_argument("--json", action="store_true")
    flags, others = parser.parse_known_args(argv)
    for word in others:
        raise UserError(f"--runs trains nothing, so {word} does not apply. It takes --run_dir and --json")
    schedule = existing.open_runs(flags.runs, flags.run_dir)
    found = results.gather(schedule, command, {})
    with locked(schedule.root):
        render.write_results(found, schedule)
    print_results(found, schedule.root, flags.json, None)


def print_results(found: dict[str, Any], folder: Path, as_json: bool, logs: Path | None) -> None:
    report = folder / "report.html"
    if as_json:
        return print_json({**found, "report": str(report)})
    render.print_sections([*sections.details(found), sections.verdict(found)], sys.stdout)
    print(f"\nreport  {short(report)}")
    if logs:
        print(f"curves  {program('tensorboard')} --logdir {short(logs)}")


def read_definition(argv: list[str]) -> tuple[Definition, str | None, Arguments]:
    """The study, its file's name, and the arguments with that file replaced by the settings it stands for."""
    arguments = read_arguments(argv, studies=True)
    studies = [index for index, (_, contents) in enumerate(arguments.files) if is_study(contents)]
    if not studies:
        return AUTOMATIC, None, arguments
    require(len(studies) == 1, "--config names two studies. Run one at a time")
    files = list(arguments.files)
    path, contents = files[studies[0]]
    definition = parse_definition(contents, path)
    base = [] if definition.base is None else read_arguments(["--config", definition.base]).files
    files[studies[0] : studies[0] + 1] = [*base, (path, definition.settings | definition.protocol)]
    return definition, path.stem, replace(arguments, files=files)
