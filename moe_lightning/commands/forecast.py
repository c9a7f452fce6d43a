"""Fit scaling laws to small runs, and say which family is best for a budget, how large, and how surely."""

import shlex
import sys
from pathlib import Path

from moe_lightning.commands.output import print_json
from moe_lightning.commands.parsing import PlainParser
from moe_lightning.commands.shell import short
from moe_lightning.config.parser import Parser
from moe_lightning.errors import require
from moe_lightning.forecast.from_ladder import ForecastJob, LadderSettings
from moe_lightning.forecast.from_table import forecast_from_table
from moe_lightning.forecast.question import Question
from moe_lightning.forecast.reporting.answer import conclusion_sections
from moe_lightning.forecast.reporting.files import FinishedForecast
from moe_lightning.forecast.reporting.sections import detail_sections, ladder_section
from moe_lightning.report.plain_data import to_plain
from moe_lightning.report.terminal import print_sections
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.study.design.request import read_request
from moe_lightning.study.running.training import scratch_folder


def main(argv: list[str]) -> None:
    if any(word.partition("=")[0] == "--table" for word in argv):
        from_table(argv)
    else:
        from_config(argv)


def add_question_flags(parser: Parser | PlainParser) -> None:
    parser.add_argument("--budget", help="FLOPs, as in 1e20, or device time, as in 10min or 500h.")
    parser.add_argument("--max_parameters", help="The most total parameters that a plan may have, as in 7B.")
    parser.add_argument(
        "--flops_per_second",
        type=float,
        help="The speed that another device sustains in training. Times are then assumed, not measured.",
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object and nothing else.")


def expanded(path: str) -> Path:
    return Path(path).expanduser()


def from_table(argv: list[str]) -> None:
    parser = PlainParser(prog="moe-lightning forecast", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--table",
        type=expanded,
        required=True,
        help="A CSV file with the columns family, active_parameters, tokens and val_loss.",
    )
    parser.add_argument("--predict", type=expanded, help="A table of planned runs, without val_loss.")
    parser.add_argument(
        "--baseline",
        help="The family that the others are compared with. By default dense, or else the first.",
    )
    parser.add_argument(
        "--run_dir", type=expanded, help="The folder for the report. By default one under runs/."
    )
    add_question_flags(parser)
    flags = parser.parse_args(argv)
    question = Question.parse(flags.budget, flags.max_parameters, flags.flops_per_second)
    command = shlex.join(["moe-lightning", "forecast", *argv])
    forecast = forecast_from_table(
        flags.table, question, command, flags.predict, flags.baseline, flags.run_dir
    )
    print_forecast(forecast, flags.json)


def add_ladder_flags(parser: Parser) -> None:
    add_question_flags(parser)
    parser.add_argument("--table", help="Use runs that exist, and train no ladder. See --table=FILE --help.")
    parser.add_argument(
        "--dry_run", action="store_true", help="Print the ladder and its cost, and train nothing."
    )
    parser.add_argument(
        "--verify", action="store_true", help="Train the plans, and compare them with the forecast."
    )
    parser.add_class_arguments(LadderSettings, instantiate=False)


def from_config(argv: list[str]) -> None:
    arguments = read_arguments(argv, studies=True, verb="forecast")
    request = read_request(arguments, "forecast", __doc__, add_ladder_flags)
    flags = request.setup.flags
    question = Question.parse(flags.budget, flags.max_parameters, flags.flops_per_second)
    require(question.budget or not flags.verify, "--verify trains the plans for a budget. Give a --budget")
    settings = LadderSettings(flags.reach, flags.widths, flags.tokens, flags.experts)
    text_output = sys.stderr if flags.json else sys.stdout
    with scratch_folder() as scratch:
        job = ForecastJob(request, settings, question, scratch, flags.dry_run)
        if flags.dry_run:
            cost = job.cost()
            print_sections([ladder_section(cost)], text_output)
            if flags.json:
                print_json({"ladder": to_plain(cost)})
            return
        with job.claimed():
            print_sections([ladder_section(job.cost())], text_output)
            forecast = job.finish(flags.verify)
    print_forecast(forecast, flags.json)


def print_forecast(forecast: FinishedForecast, as_json: bool) -> None:
    results = forecast.results
    if as_json:
        print_json({**to_plain(results), "report": str(forecast.report)})
        return
    print_sections([*detail_sections(results), *conclusion_sections(results)], sys.stdout)
    print(f"\nreport  {short(forecast.report)}")
