"""Reads a command line, or its like in Python, as `Arguments`. A config in it may be a run's own."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from moe_lightning.config.arguments import Arguments, as_plain_data, flag_layer
from moe_lightning.config.files import find_config, parse_config, read_text
from moe_lightning.config.layers import Layer, expand, nest
from moe_lightning.config.run_config import TOP_LEVEL_KEYS
from moe_lightning.data.locations import locate_data
from moe_lightning.errors import UserError
from moe_lightning.runs import migrate
from moe_lightning.runs.folder import RunFolder
from moe_lightning.runs.moving import moved_config, written_in

ConfigNames = str | Path | Sequence[str | Path] | None


def read_arguments(
    argv: list[str],
    keys: Collection[str] = TOP_LEVEL_KEYS,
    *,
    files: bool = True,
    studies: bool = False,
    verb: str | None = None,
) -> Arguments:
    """Take the flags under `keys`, and with `files` each --config. With `studies` that may be a study."""
    command = shlex.join(["moe-lightning", verb, *argv]) if verb else None
    arguments = Arguments(command=command)
    words = iter(argv)
    for word in words:
        flag, equals, text = word.partition("=")
        is_file = files and flag in ("-c", "--config")
        if not is_file and not _is_setting(flag, keys):
            arguments.rest.append(word)
            continue
        value = text if equals else _separate_value(flag, next(words, None))
        if is_file:
            path = find_config(value, studies)
            arguments.files.append((path, read_config(path)))
        else:
            arguments.flags.append(flag_layer(flag.removeprefix("--"), value))
    return arguments


def _is_setting(flag: str, keys: Collection[str]) -> bool:
    if not flag.startswith("--") or flag.endswith(".help"):
        return False
    return flag.removeprefix("--").partition(".")[0].rstrip("+") in keys


def _separate_value(flag: str, word: str | None) -> str:
    if word is None or (word.startswith("--") and word[2:3].isalpha()):
        raise UserError(f"{flag} needs a value")
    return word


def python_arguments(
    verb: str, config: ConfigNames, settings: Mapping[str, Any] | None, *, studies: bool = False
) -> Arguments:
    """The arguments of a call such as `fit(config, settings)`, whose `settings` have the flags' keys."""
    if config is None:
        names = []
    elif isinstance(config, str | Path):
        names = [str(config)]
    elif isinstance(config, Sequence):
        names = [str(each) for each in config]
    else:
        raise UserError(f'name a config first and the settings second, as in {verb}("quickstart", {{...}})')
    given = as_plain_data(settings or {})
    paths = [find_config(name, studies) for name in names]
    return Arguments(
        files=[(path, read_config(path)) for path in paths],
        flags=[expand(nest(key, value)) for key, value in given.items()],
        command=f"moe_lightning.{verb}({names!r}, {given!r})",
    )


def read_config(path: Path) -> Layer:
    text = read_text(path)
    values = migrate.config_file(parse_config(text, path), text, path)
    folder = RunFolder(path.parent)
    record = folder.stored_record() if path == folder.config else None
    if record is not None:
        values = moved_config(values, written_in(record), folder.path)
        # The config of a derived run has no run_dir: it starts a new run from the weights in its folder.
        if record["config"].get("run_dir") is not None:
            values["run_dir"] = str(folder.path.absolute())
    if isinstance(values.get("data"), dict):
        values["data"] = locate_data(values["data"], path.parent)
    return values
