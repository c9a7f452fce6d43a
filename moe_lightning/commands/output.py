"""What the verbs print."""

import io
import json
import math
import re
import sys
from collections.abc import Mapping
from typing import Any


def escape_unprintable() -> None:
    """On Windows, redirected output has a code page that lacks most characters."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def print_json(result: Mapping[str, Any]) -> None:
    """Print one strict JSON object: a number that is not finite becomes null."""
    print(json.dumps(_finite(result), indent=2))


def print_fields(fields: Mapping[str, Any]) -> None:
    """Print names and values in two columns, leaving out those that are None or an empty list."""
    rows = {name.replace("_", " "): value for name, value in fields.items() if value not in (None, [])}
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"{name:<{width}}  {_formatted(value)}")


def _formatted(value: Any) -> str:
    if type(value) is int:
        return f"{value:,}"
    if type(value) is float:
        return f"{value:.4f}"
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "; ".join(value)
    return str(value)


def printable(text: str) -> str:
    """`text` with the control characters that a terminal would obey written out as escapes."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
