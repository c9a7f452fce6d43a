"""Writes docs/reference/settings.md and verbs.md from each verb's --help, and stores that help in the
package, where the command line can read it at once. `make docs` runs it."""

import contextlib
import functools
import io
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from moe_lightning.cli import VERBS, run
from moe_lightning.commands import stored_help

REFERENCE = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- Made from --help by `make docs`. Change the code, not this page. -->"
# With so wide a terminal, argparse wraps no text.
TERMINAL = {"COLUMNS": "100000", "NO_COLOR": "1"}
# Lightning documents its own flags, and the others are about the command line itself.
LEFT_OUT = re.compile(r"--(trainer|optimizer|lr_scheduler|help|print_config|config)(\.|$)")
# What a group's own flag says, which takes a file with all of the group's settings.
GROUP_FLAG = "Path to a configuration file."
# jsonargparse ends a description with a note such as "(required, type: int)" or "(type: int, default: 8)".
NOTE = re.compile(r"\s*\((?=required[,)]|type: |default: )(?P<note>.*)\)$")

SETTINGS_INTRODUCTION = """\
These are the settings of `fit`, which `compare`, `forecast`, `describe` and `bench` take too. Each is both
a flag, as in `--model.arch.d_model=64`, and a key of a YAML config. [Runs](runs.md#settings) says how files
and flags combine.

`trainer.*` are the flags of [Lightning's Trainer](https://lightning.ai/docs/pytorch/stable/common/trainer.html),
with [a few differences](lightning.md#lightnings-settings-under-fit). `--optimizer` and `--lr_scheduler` take
[classes of torch's or your own](lightning.md#your-own-module-or-data)."""

VERBS_INTRODUCTION = """\
`moe-lightning VERB` is the same as `python -m moe_lightning VERB`. With `--json`, a verb prints one JSON
object and nothing else on standard output."""


@dataclass(frozen=True)
class Argument:
    name: str
    default: str
    meaning: str


@functools.cache
def help_text(*words: str) -> str:
    printed = io.StringIO()
    with (
        mock.patch.dict(os.environ, TERMINAL),
        contextlib.redirect_stdout(printed),
        contextlib.suppress(SystemExit),
    ):
        run([*words, "--help"])
    return printed.getvalue()


def read_argument(entry: str) -> Argument:
    """Types are left out, because each version of Python prints them in its own way."""
    invocation, *description = re.split(r"\s{2,}", entry.strip())
    flag = re.search(r"--[\w.]+", invocation)
    name = flag[0] if flag else invocation
    meaning = " ".join(description)
    found = NOTE.search(meaning)
    if found is None:
        return Argument(name, "", meaning)

    meaning = meaning[: found.start()]
    note = found["note"]
    choices = re.search(r"Literal\[(.*?)\]", note)
    if choices:
        values = choices[1].replace("'", "`")
        meaning += f" Choices: {values}."
    if note.startswith("required"):
        return Argument(name, "required", meaning)
    default = re.search(r"default: (.*?)(, known subclasses.*)?$", note)
    if default is None:
        return Argument(name, "", meaning)
    if default[1] in ("True", "False"):
        return Argument(name, f"`{default[1].lower()}`", meaning)
    return Argument(name, f"`{default[1]}`", meaning)


def read_groups(text: str) -> dict[str, list[Argument]]:
    """The arguments of a help text, by the title of their group."""
    groups = {}
    for title, body in re.findall(r"^(\S.*):\n((?:  .*\n|\n)+)", text, re.MULTILINE):
        entries = re.findall(r"^  \S.*\n(?:   .*\n)*", body, re.MULTILINE)
        arguments = [read_argument(entry) for entry in entries]
        arguments = [argument for argument in arguments if not LEFT_OUT.match(argument.name)]
        arguments = [argument for argument in arguments if argument.meaning != GROUP_FLAG]
        if arguments:
            groups[title] = arguments
    return groups


def escape(text: str) -> str:
    """Keeps Markdown from reading plain text as markup."""
    return re.sub(r"([\\|<*])", r"\\\1", text)


def table(heading: str, arguments: list[Argument]) -> str:
    rows = [f"| {heading} | default | meaning |", "| --- | --- | --- |"]
    for argument in arguments:
        rows.append(f"| `{argument.name}` | {argument.default} | {escape(argument.meaning)} |")
    return "\n".join(rows)


def settings_page(groups: dict[str, list[Argument]]) -> str:
    parts = [NOTICE, "# Settings", SETTINGS_INTRODUCTION]
    for title, arguments in groups.items():
        prefix = arguments[0].name.removeprefix("--").rpartition(".")[0]
        if prefix:
            parts += [f"## {prefix}", f"{title.removesuffix('.')}."]
        else:
            parts.append("## The run")
        parts.append(table("setting", arguments))
    return "\n\n".join(parts) + "\n"


def verb_section(words: list[str], settings: set[Argument], listed: dict[Argument, str]) -> list[str]:
    """Lists the verb's own arguments. `listed` says which verb's section already has an argument."""
    title = " ".join(words)
    text = help_text(*words)
    description = text.split("\n\n")[1]
    parts = [f"## {title}", escape(description)]
    own = []
    shared = []
    for group, arguments in read_groups(text).items():
        if group not in ("options", "positional arguments") and arguments[0] in listed:
            verb = listed[arguments[0]]
            names = ", ".join(f"`{argument.name}`" for argument in arguments)
            parts.append(f"As for [`{verb}`](#{verb}): {names}.")
            continue
        shared += [argument for argument in arguments if argument in settings]
        new = [argument for argument in arguments if argument not in settings]
        listed.update(dict.fromkeys(new, title))
        own += new
    if any(argument.name.startswith("--model.") for argument in shared):
        parts.append("It takes `--config`, and the [settings](settings.md) as flags.")
    elif shared:
        parts.append("It takes the [`data` settings](settings.md#data) as flags.")
    if own:
        parts.append(table("argument", own))
    return parts


def verbs_page(settings: set[Argument]) -> str:
    overview = ["| verb | |", "| --- | --- |"]
    overview += [f"| [`{verb}`](#{verb}) | {summary} |" for verb, summary in VERBS.items()]
    parts = [NOTICE, "# Verbs", VERBS_INTRODUCTION, "\n".join(overview)]
    listed: dict[Argument, str] = {}
    for verb in VERBS:
        parts += verb_section([verb], settings, listed)
        if verb == "forecast":  # given a table, it has other flags
            parts += verb_section([verb, "--table=FILE"], settings, listed)
    return "\n\n".join(parts) + "\n"


def pages() -> dict[Path, str]:
    groups = read_groups(help_text("fit"))
    settings = {argument for arguments in groups.values() for argument in arguments}
    return {REFERENCE / "settings.md": settings_page(groups), REFERENCE / "verbs.md": verbs_page(settings)}


def help_pages() -> dict[Path, str]:
    texts = {stored_help.page_path(verb): help_text(verb) for verb in VERBS}
    for verb, flag in stored_help.VARIANTS.items():
        texts[stored_help.page_path(verb, variant=True)] = help_text(verb, f"{flag}=FILE")
    return texts


if __name__ == "__main__":
    made_from = {stored_help.MADE_FROM: json.dumps(stored_help.made_from(), indent=1) + "\n"}
    for path, page in (pages() | help_pages() | made_from).items():
        path.write_text(page, encoding="utf-8")
