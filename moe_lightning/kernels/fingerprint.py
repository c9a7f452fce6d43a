"""A checksum of what functions compute. Comments, docstrings, annotations and layout do not change it."""

import ast
import inspect
import zlib
from collections.abc import Callable, Sequence
from typing import Any

IGNORED_FIELDS = ("annotation", "returns", "kind")  # `kind` is the u of u"text"


def fingerprint(functions: Sequence[Callable[..., Any]]) -> str | None:
    """None if one of the functions has no source, as when it was typed at a prompt."""
    try:
        sources = [inspect.getsource(function) for function in functions]
    except OSError:
        return None
    code = [normalize(parse_function(source)) for source in sources]
    return f"{zlib.crc32(ascii(code).encode()):08x}"


def parse_function(source: str) -> ast.AST:
    if not source[0].isspace():
        return ast.parse(source).body[0]
    # A method is parsed inside a block. textwrap.dedent would fail on a comment at the left margin.
    block = ast.parse(f"if True:\n{source}").body[0]
    assert isinstance(block, ast.If)
    return block.body[0]


def normalize(tree: object) -> object:
    """A syntax tree as nested lists, which are the same under every version of Python.

    `ast.dump` is not: later versions add fields, and leave out the empty ones.
    """
    if isinstance(tree, list):
        return [normalize(node) for node in tree if not is_docstring(node)]
    if not isinstance(tree, ast.AST):
        return tree
    fields = {}
    for name, value in sorted(ast.iter_fields(tree)):
        if name not in IGNORED_FIELDS and value is not None and value != []:
            fields[name] = normalize(value)
    return [type(tree).__name__, fields]


def is_docstring(node: object) -> bool:
    """Whether this is a statement of one constant, which computes nothing wherever it stands."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
