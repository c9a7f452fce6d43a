"""Takes records out of the containers that hold several: under a key, by column, or in a list on a path."""

from collections.abc import Iterator
from typing import Any

from moe_lightning.errors import UserError

MAX_DEPTH = 100


def strings_in(value: Any, depth: int = 0) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise UserError(f"it is nested more than {MAX_DEPTH} deep. Flatten it")
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings_in(inner, depth + 1)


def records_within(whole: dict[str, Any], text_keys: list[str]) -> list[Any]:
    """The records of a file that is one JSON object. `text_keys` are those of its keys that name the text."""
    values = list(whole.values())
    if whole.keys() - {"index"} == {"columns", "data"} and _all(list, [*values, *whole["data"]]):
        return [dict(zip(map(str, whole["columns"]), row, strict=False)) for row in whole["data"]]
    if _all(dict, values) and all(value.keys() == values[0].keys() for value in values):
        if values[0] and all(map(str.isdigit, values[0])):  # each column maps row numbers to cells
            return [{column: whole[column][row] for column in whole} for row in values[0]]
        if len(values) > 1 and not text_keys:
            return values
    lists = [value for value in values if isinstance(value, list) and value]
    tables = [value for value in lists if _all(dict, value)]
    if len(tables) == 1 and not text_keys and not tables[0][0].keys() & {"role", "from"}:  # not a chat
        return tables[0]
    if len(lists) == len(values) and not tables and len(set(map(len, lists))) == 1:
        return [dict(zip(whole, row, strict=True)) for row in zip(*lists, strict=True)]
    return [whole]


def _all(kind: type, values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)


def spread(record: Any, path: str) -> Iterator[Any]:
    """A copy of the record for each item of the lists that a dotted path leads through."""
    outer, _, inner = path.partition(".")
    if not (inner and isinstance(record, dict) and outer in record and path not in record):
        yield record
        return
    for item in record[outer] if isinstance(record[outer], list) else [record[outer]]:
        for each in spread(item, inner):
            yield {**record, outer: each}
