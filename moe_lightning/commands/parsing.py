"""The flags that several verbs share."""

import argparse
from typing import Any, NoReturn

from jsonargparse import ArgumentParser, Namespace

from moe_lightning.config.parser import Parser, check_section
from moe_lightning.data.settings import DataSettings
from moe_lightning.errors import UserError
from moe_lightning.runs.command_line import read_arguments


class PlainParser(argparse.ArgumentParser):
    """For verbs that take free text, which jsonargparse would read as YAML."""

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print one JSON object and nothing else.")


def add_allow_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="CLASS_PATH",
        help="A class of your own, or its module, that loading the run may import. Repeat for several.",
    )


def verb_parser(verb: str, description: str | None, *, json: bool = False, allow: bool = False) -> Parser:
    parser = Parser(prog=f"moe-lightning {verb}", description=description)
    if json:
        add_json_flag(parser)
    if allow:
        add_allow_flag(parser)
    return parser


def parse_with_data_flags(parser: Parser, argv: list[str]) -> tuple[Namespace, dict[str, Any]]:
    """The verb's own arguments, and the data settings that the command line gives."""
    parser.add_class_arguments(DataSettings, "data")  # for --help
    arguments = read_arguments(argv, ["data"], files=False)
    given = arguments.combined().get("data", {})
    checked = check_section(DataSettings, "data", given)
    return parser.parse_args(arguments.rest), {name: checked[name] for name in given}
