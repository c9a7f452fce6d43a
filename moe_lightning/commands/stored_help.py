"""Each verb's --help, as `make docs` has stored it in help/. Building a real parser has to import torch."""

import ast
import hashlib
import json
import re
import shutil
import textwrap
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
FOLDER = PACKAGE / "commands" / "help"
MADE_FROM = FOLDER / "made_from.json"
# With this flag, the verb has other flags and another help.
VARIANTS = {"compare": "--runs", "forecast": "--table"}
# A line's text comes after the command, or a flag and a gap, or an indentation.
LINE = re.compile(r"(usage: moe-lightning \w+ |  \S.*? {2,}| *)(.*)")
NARROWEST = 60


def page_path(verb: str, variant: bool = False) -> Path:
    return FOLDER / f"{verb}{VARIANTS[verb] if variant else ''}.txt"


def flags_in(page: str) -> list[str]:
    invocations = re.findall(r"^  (-.*?)(?: {2}|$)", page, re.MULTILINE)
    return [flag for each in invocations for flag in re.findall(r"(?:^|, )(--?[\w.+-]+)", each)]


def wrapped(page: str) -> str:
    """A page is stored without line breaks in its sentences. This fits it to the terminal."""
    width = max(shutil.get_terminal_size().columns - 2, NARROWEST)
    lines = []
    for line in page.splitlines():
        match = LINE.fullmatch(line)
        assert match is not None
        start, text = match.groups()
        indent = " " * len(start)
        lines += textwrap.wrap(text, width, initial_indent=start, subsequent_indent=indent) or [line]
    return "\n".join(lines)


def made_from() -> dict[str, str]:
    """Lightning's version, and a digest of the flags and settings that each file of ours declares."""
    digests = {"lightning": metadata.version("lightning")}
    for path in sorted(PACKAGE.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        if re.search(r"^ +Args:$|\.add_(class_)?argument", source, re.MULTILINE):
            declared = "\n".join(_declarations(source))
            digests[path.relative_to(PACKAGE).as_posix()] = hashlib.sha256(declared.encode()).hexdigest()[:12]
    return digests


def _declarations(source: str) -> Iterator[str]:
    """The calls that add flags, and the docstring and the arguments of each class that documents any."""
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        parts: list[ast.stmt | ast.expr | ast.arg] = []
        if isinstance(node, ast.Call) and re.match(r"add_(class_)?argument", getattr(node.func, "attr", "")):
            parts = [node]
        elif isinstance(node, ast.ClassDef) and "Args:" in (ast.get_docstring(node) or ""):
            parts = [part for part in node.body if isinstance(part, ast.Expr | ast.AnnAssign)]
            for part in node.body:
                if isinstance(part, ast.FunctionDef) and part.name == "__init__":
                    parts += [*part.args.args, *part.args.kwonlyargs]
        for each in parts:
            yield from lines[each.lineno - 1 : each.end_lineno]


def is_current(with_lightning: bool) -> bool:
    """False if someone has changed a declaration, and has not run `make docs` since."""
    try:
        stored = json.loads(MADE_FROM.read_text(encoding="utf-8"))
        now = made_from()
    except (OSError, ValueError, SyntaxError):
        return False
    if not with_lightning:
        now["lightning"] = stored.get("lightning")
    return now == stored
