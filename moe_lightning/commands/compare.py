"""Train an MoE and its dense twins over several seeds, and say which is better. Or run a study file."""

import shlex
import sys

from moe_lightning.commands.output import print_json
from moe_lightning.commands.parsing import PlainParser, add_json_flag
from moe_lightning.commands.shell import program, short
from moe_lightning.config.parser import Parser
from moe_lightning.errors import UserError
from moe_lightning.report.plain_data import to_plain
from moe_lightning.report.terminal import print_sections
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.study.api import FinishedStudy, StudyJob, judge_runs
from moe_lightning.study.design.request import read_request
from moe_lightning.study.reporting.order import terminal_sections
from moe_lightning.study.reporting.sections import plan_sections
from moe_lightning.study.running.training import scratch_folder

RUNS_HELP = (
    "Judge runs that exist, and train nothing. A GLOB, such as 'runs/*', groups seeds by their settings, and "
    "NAME=GLOB names a group. The baseline is the first that is named, or else dense, or --baseline NAME."
)


def main(argv: list[str]) -> None:
    if any(word.partition("=")[0] == "--runs" for word in argv):
        from_existing_runs(argv)
    else:
        from_config(argv)


def add_flags(parser: Parser) -> None:
    parser.add_argument("--runs", nargs="+", metavar="[NAME=]GLOB", help=RUNS_HELP)
    parser.add_argument("--dry_run", action="store_true", help="Print the plan, and train nothing.")
    add_json_flag(parser)


def from_config(argv: list[str]) -> None:
    request = read_request(read_arguments(argv, studies=True, verb="compare"), "compare", __doc__, add_flags)
    flags = request.setup.flags
    with scratch_folder() as scratch:
        job = StudyJob(request, scratch)
        plan = job.plan()
        print_sections(plan_sections(plan), sys.stderr if flags.json else sys.stdout)
        if flags.dry_run:
            if flags.json:
                print_json(to_plain(plan))
            return
        study = job.finish()
    print_study(study, flags.json)


def from_existing_runs(argv: list[str]) -> None:
    parser = PlainParser(prog="moe-lightning compare", description=RUNS_HELP, allow_abbrev=False)
    parser.add_argument("--runs", nargs="+", action="extend", metavar="[NAME=]GLOB")
    parser.add_argument("--baseline", metavar="NAME", help="The group that the others are set against.")
    parser.add_argument(
        "--allow", action="append", default=[], help="A class or module that scoring a run anew may import."
    )
    parser.add_argument("--run_dir", help="The folder for the report.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object and nothing else.")
    flags, others = parser.parse_known_args(argv)
    if others:
        raise UserError(
            f"--runs trains nothing, so {others[0]} does not apply. "
            "It takes --baseline, --allow, --run_dir and --json"
        )
    command = shlex.join(["moe-lightning", "compare", *argv])
    print_study(judge_runs(flags.runs, flags.run_dir, command, flags.baseline, flags.allow), flags.json)


def print_study(study: FinishedStudy, as_json: bool) -> None:
    if as_json:
        print_json({**study.results, "report": str(study.report)})
        return
    results = study.typed_results
    print_sections(terminal_sections(results), sys.stdout)
    print(f"\nreport  {short(study.report)}")
    if results.trains_its_runs:
        print(f"curves  {program('tensorboard')} --logdir {short(study.folder)}")
        if any(arm.shown.moe_layers for arm in results.arms.values()):
            print(f"experts {program('moe-lightning')} analyze {short(study.folder)}")
