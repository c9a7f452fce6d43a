"""Takes records out of the containers that hold several: under a key, by column, or in a list on a path."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from moe_lightning.data.readers.chat_records import COMPLETION_FIELD
from moe_lightning.data.readers.fields import USUAL_TEXT_FIELDS, Records, keys_with_text
from moe_lightning.data.readers.pieces import Findings
from moe_lightning.data.readers.ready_tokens import IDS_FIELD, is_ids
from moe_lightning.data.readers.turns import is_turn
from moe_lightning.errors import UserError

MAX_DEPTH = 100


def strings_in(value: Any, depth: int = 0) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise UserError(f"it is nested more than {MAX_DEPTH} deep. Flatten it")
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        children = value.values() if isinstance(value, dict) else value
        for child in children:
            yield from strings_in(child, depth + 1)


def unwrap_single_object(records: Records, named: list[str], findings: Findings) -> Records:
    """If the whole file is one JSON object, the records within it. Otherwise `records` as they are."""
    first = list(islice(records, 2))
    if len(first) == 1:
        line, whole = first[0]
        if isinstance(whole, dict):
            own_text = keys_with_text(whole, named or [*USUAL_TEXT_FIELDS, COMPLETION_FIELD])
            within = _records_within(whole, own_text)
            if len(within) == 1:
                findings.features.add("a single record")
            return ((line, record) for record in within)
    return chain(first, records)


def _records_within(whole: dict[str, Any], own_text: list[str]) -> list[Any]:
    """`own_text` are the keys of `whole` under which a record would have its text."""
    values = list(whole.values())
    if any(map(is_ids, [whole.get(IDS_FIELD), *(whole[key] for key in own_text)])):
        return [whole]

    # pandas writes {"columns": [...], "data": [[...], ...]} with orient="split".
    has_split_keys = whole.keys() - {"index"} == {"columns", "data"}
    if has_split_keys and _are_all(list, values) and _are_all(list, whole["data"]):
        columns = [str(column) for column in whole["columns"]]
        return [dict(zip(columns, row, strict=False)) for row in whole["data"]]

    if _are_all(dict, values) and all(value.keys() == values[0].keys() for value in values):
        inner_keys = list(values[0])
        if inner_keys and all(key.isdigit() for key in inner_keys):  # each column maps row numbers to cells
            return [{column: whole[column][row] for column in whole} for row in inner_keys]
        if len(values) > 1 and not own_text:  # each record lies under its own id
            return values

    lists = [value for value in values if isinstance(value, list) and value]
    tables = [value for value in lists if _are_all(dict, value)]
    if len(tables) == 1 and not own_text:
        first_row = tables[0][0]
        is_chat = "role" in first_row or is_turn(first_row)
        if not is_chat:
            return tables[0]

    # Each column is a list of cells. A single list of strings is paragraphs, as it is in any other record.
    lengths = {len(value) for value in lists}
    is_paragraphs = len(values) == 1 and len(lists) == 1 and _are_all(str, lists[0])
    if len(lists) == len(values) and not tables and len(lengths) == 1 and not is_paragraphs:
        return [dict(zip(whole, row, strict=True)) for row in zip(*lists, strict=True)]
    return [whole]


def _are_all(kind: type, values: list[Any]) -> bool:
    return len(values) > 0 and all(isinstance(value, kind) for value in values)


def expand_lists(records: Records, path: str) -> Records:
    """A copy of each record for each item of the lists that a dotted path leads through."""
    for number, record in records:
        for copy in _copies(record, path):
            yield number, copy


def _copies(record: Any, path: str) -> Iterator[Any]:
    outer, _, inner = path.partition(".")
    if not inner or not isinstance(record, dict) or outer not in record or path in record:
        yield record
        return
    items = record[outer] if isinstance(record[outer], list) else [record[outer]]
    for item in items:
        for copy in _copies(item, inner):
            yield {**record, outer: copy}
