"""Typed results to and from the plain data of their JSON files. A field's name is its key."""

import dataclasses
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from moe_lightning.runs.atomic import write_text

T = TypeVar("T")


def to_plain(results: Any) -> dict[str, Any]:
    """A dataclass as it reads back from JSON, so with lists in place of tuples."""
    return json.loads(json.dumps(dataclasses.asdict(results)))


def from_plain(kind: type[T], data: Any) -> T:
    """Raises ValueError if `data` lacks a field, or has a value of another type."""
    return TypeAdapter(kind).validate_python(data)


def write_json(file: Path, results: Any) -> None:
    write_text(file, json.dumps(dataclasses.asdict(results), indent=1, allow_nan=False) + "\n")
