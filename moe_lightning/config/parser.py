"""A jsonargparse parser that answers a mistake with one line."""

import difflib
import functools
import re
from collections.abc import Iterable
from enum import Enum
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, get_loader, set_dumper, set_loader

from moe_lightning.errors import UserError


def load_value(text: str) -> Any:
    """A flag's value as YAML, except that `###` or `---`, which are nothing to YAML, stay text."""
    value = get_loader("yaml")(text)
    if value is None and text.strip() not in ("null", "Null", "NULL", "~"):
        return text
    return value


class Dumper(yaml.SafeDumper):
    """Writes an Enum as its value. Some of Lightning's callbacks have one as a default."""


Dumper.add_multi_representer(Enum, lambda dumper, member: dumper.represent_data(member.value))
set_loader("flags", load_value, exceptions=(yaml.YAMLError,))
set_dumper("flags", lambda values: yaml.dump(values, Dumper=Dumper, sort_keys=False))


def one_line(message: str) -> str:
    """Shorten jsonargparse's nested explanation to the setting and the reasons that matter."""
    message = re.sub(r"Group '(.+?)' does not accept option '(.+?)'", r"there is no setting \1.\2", message)
    message = re.sub(r"Option '(.+?)' is not accepted", r"there is no setting \1", message)
    lines = [line.strip(" -") for line in message.splitlines()]
    noise = (
        "Does not validate against any",
        "Subtypes:",
        "Errors:",
        "Given value type",
        "Expected a <class 'NoneType'>",
    )
    message = " ".join(dict.fromkeys(line for line in lines if line and not line.startswith(noise)))
    return re.sub(
        r"""Parser key "(.+?)": Expected a <class '(?:list|tuple)'>\.? (?:Given|Got) value: .*""",
        r"\1 takes a list of values in brackets, as in --\1=[A,B]",
        message,
    )


def hint(message: str, flags: Iterable[str]) -> str:
    """If the message is about an unknown setting, the flag that was probably meant."""
    unknown = re.search(r"(?:unrecognized arguments:|there is no setting) -*([^\s=]*)", message)
    if unknown is None:
        return ""
    names = [flag.removeprefix("--") for flag in flags if flag.startswith("--") and "+" not in flag]
    nested = [name for name in names if name.endswith(f".{unknown[1]}")]
    near = nested or difflib.get_close_matches(unknown[1], names, n=1, cutoff=0.8)
    if not near:
        return ". --help lists all that there are"
    return f". Did you mean --{' or --'.join(near)}?"


class Parser(ArgumentParser):
    """A jsonargparse parser whose complaints are UserErrors. Flags must be spelt in full."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, "parser_mode": "flags", **kwargs})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:  # jsonargparse tries alternatives, and catches its own error type
            super().error(message, ex)
        message = one_line(message)
        raise UserError(message + hint(message, self._option_string_actions)) from ex


def check_section(cls: type, where: str, given: Any, *unchecked: str) -> dict[str, Any]:
    """The arguments of `cls`, with its defaults. Unknown keys and wrong types are refused by name."""
    if not isinstance(given, dict):
        raise UserError(f"{where} must hold `key: value` settings, not {given!r}")
    flags = {f"{where}.{key}": value for key, value in given.items() if key not in unchecked}
    return given | _section_parser(cls, where, unchecked).parse_object(flags)[where].as_dict()


@functools.lru_cache
def _section_parser(cls: type, where: str, unchecked: tuple[str, ...]) -> Parser:
    parser = Parser()
    parser.add_class_arguments(cls, where, skip=set(unchecked), instantiate=False)
    return parser


def parameter_names(cls: type) -> list[str]:
    """The arguments of a class, with those that its **kwargs hand on to a base class."""
    dotted = Parser().add_class_arguments(cls, fail_untyped=False)
    return list(dict.fromkeys(name.partition(".")[0] for name in dotted))
