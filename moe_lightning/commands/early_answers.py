"""Answers --help and a mistyped flag from the stored help, before the verb is imported.

Whatever is in doubt is left to the verb's own parser, so that no valid flag is ever refused here.
"""

import re
from itertools import pairwise

from moe_lightning.commands import stored_help
from moe_lightning.config.files import find_config
from moe_lightning.config.layers import is_set
from moe_lightning.config.parser import hint
from moe_lightning.errors import UserError
from moe_lightning.runs.command_line import read_config
from moe_lightning.shipped import SHIPPED_CONFIGS

FLAG = re.compile(r"--([A-Za-z][\w.-]*)\+?(=\S*)?")  # to argparse, a word with a space may be a value
TAKE_OWN_CLASS = ("model", "data")
PARTS_OF_A_CLASS = {"class_path", "init_args", "dict_kwargs", "help"}


def answer_early(verb: str, argv: list[str]) -> bool:
    """Whether this has printed the verb's help. It raises a UserError for a flag that does not exist."""
    words = argv[: argv.index("--")] if "--" in argv else argv
    variant = stored_help.VARIANTS.get(verb)
    paths = [stored_help.page_path(verb)] + ([stored_help.page_path(verb, variant=True)] if variant else [])
    if not all(path.is_file() for path in paths):
        return False
    pages = [path.read_text(encoding="utf-8") for path in paths]

    if _asks_for_help(words):
        if _may_name_own_class(words) or not stored_help.is_current(with_lightning=False):
            return False
        is_variant = variant in [word.partition("=")[0] for word in words]
        print(stored_help.wrapped(pages[-1] if is_variant else pages[0]))
        return True

    flags = list(dict.fromkeys(flag for page in pages for flag in stored_help.flags_in(page)))
    for word in words:
        match = FLAG.fullmatch(word)
        name = match and unknown_part(match[1], flags)
        if not name:
            continue
        section = name.rpartition(".")[0]
        if section.startswith(TAKE_OWN_CLASS) and _may_name_own_class(words):
            continue
        if not stored_help.is_current(with_lightning=section == "trainer"):
            return False
        message = f"there is no setting {name}" if section else f"unrecognized arguments: {word}"
        raise UserError(message + hint(message, flags))
    return False


def unknown_part(name: str, flags: list[str]) -> str | None:
    """The dotted name up to its first part that no flag has. What lies below a flag is not judged."""
    known = {flag.removeprefix("--").rstrip("+") for flag in flags if not flag.endswith(".help")}
    prefix = ""
    for part in name.split("."):
        if prefix and part in PARTS_OF_A_CLASS:
            return None
        prefix = f"{prefix}.{part}".lstrip(".")
        is_group = any(each.startswith(f"{prefix}.") for each in known)
        if not is_group:
            return None if prefix in known else prefix
    return None


def _asks_for_help(words: list[str]) -> bool:
    """After a flag, -h may be that flag's value."""
    return any(
        word == "--help" or (word == "-h" and ("=" in before or not before.startswith("-")))
        for before, word in pairwise(["", *words])
    )


def _may_name_own_class(words: list[str]) -> bool:
    """A module or a DataModule of the user's has flags of its own."""
    for word, following in pairwise([*words, ""]):
        flag, equals, value = word.partition("=")
        if flag.removeprefix("--").removesuffix(".class_path") in TAKE_OWN_CLASS and flag.startswith("--"):
            return True
        if flag in ("-c", "--config") and _config_may_name_own_class(value if equals else following):
            return True
    return False


def _config_may_name_own_class(name: str) -> bool:
    try:
        path = find_config(name, studies=True)
        if not path.is_file():  # a pipe can be read only once
            return True
        layer = read_config(path)
    except (UserError, OSError):
        return True
    if any(is_set(layer, f"{section}.class_path") for section in TAKE_OWN_CLASS):
        return True
    base = layer.get("base")  # of a study
    if base is None:
        return False
    is_shipped = (SHIPPED_CONFIGS / f"{base}.yaml").is_file() and not (path.parent / str(base)).is_file()
    return not is_shipped or _config_may_name_own_class(str(base))
