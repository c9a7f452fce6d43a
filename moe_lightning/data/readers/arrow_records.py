"""Reads Parquet and Arrow files as numbered records, in constant memory."""

import json
from collections.abc import Iterable
from typing import IO, Any

from moe_lightning.data.readers import limits
from moe_lightning.data.readers.chat_records import COMPLETION_FIELD, is_usual_chat_field
from moe_lightning.data.readers.fields import Records, keys_with_text, named_fields
from moe_lightning.data.readers.ready_tokens import BESIDE_IDS
from moe_lightning.data.sources.retries import first_line
from moe_lightning.data.sources.source import Source
from moe_lightning.errors import UserError

BATCH_ROWS = 256
ARROW_FILE_START = b"ARROW1"  # Arrow's other form, the stream, has no such signature


def arrow_records(file: IO[bytes], name: str, source: Source, file_format: str) -> Records:
    import pyarrow

    row = 0
    try:
        for batch in _batches(file, source, file_format):
            batch = batch.select(_needed_columns(batch.schema, source))
            encoded = [column for column in batch.schema if _needs_decoding(column.type)]
            for record in batch.to_pylist():
                row += 1
                for column in encoded:
                    record[column.name] = _decoded(record[column.name], column.type)
                for value in record.values():
                    if isinstance(value, str) and len(value) > limits.MAX_RECORD_CHARACTERS:
                        raise limits.record_too_long(f"{name}, row {row}")
                yield row, record
    except (pyarrow.ArrowException, json.JSONDecodeError) as error:
        raise UserError(
            f"cannot read {name} as {file_format}: {first_line(error)}. If it is damaged, fetch it again"
        ) from error


def _batches(file: IO[bytes], source: Source, file_format: str) -> Iterable[Any]:
    import pyarrow.parquet

    if file_format == "parquet":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        columns = _needed_columns(table.schema_arrow, source)
        return table.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)
    if _starts_with(file, ARROW_FILE_START):
        table = pyarrow.ipc.open_file(file)
        return map(table.get_batch, range(table.num_record_batches))
    return pyarrow.ipc.open_stream(file)


def _needed_columns(schema: Any, source: Source) -> list[str]:
    """A chat may be read with any column beside it, and a text or ids with only a few."""
    named = named_fields(source)
    found = keys_with_text(schema.names, named)
    if not found or len(found) < len(set(named)) or source.prompt is not None:
        return schema.names  # the text's column is to be detected, or an error is to list them all
    if not named:  # these would put the choice in doubt
        found += [name for name in schema.names if is_usual_chat_field(name) or name == "role"]
    for column in schema:
        is_named_so = is_usual_chat_field(column.name) or column.name == COMPLETION_FIELD
        if column.name in found and (is_named_so or _may_hold_turns(column.type)):
            return schema.names
    beside = [name for name in schema.names if named and name in BESIDE_IDS and name not in found]
    return found + beside


def _inner_fields(kind: Any) -> list[Any]:
    return [kind.field(number) for number in range(kind.num_fields)]


def _may_hold_turns(kind: Any) -> bool:
    if _is_json(kind):
        return True
    return any(each.name in ("role", "from") or _may_hold_turns(each.type) for each in _inner_fields(kind))


def _is_json(kind: Any) -> bool:
    """`datasets` gives this type to values whose own types differ, and stores each as a string of JSON."""
    return getattr(kind, "extension_name", None) == "arrow.json"


def _needs_decoding(kind: Any) -> bool:
    import pyarrow

    if _is_json(kind) or pyarrow.types.is_map(kind):
        return True
    return any(_needs_decoding(each.type) for each in _inner_fields(kind))


def _decoded(value: Any, kind: Any) -> Any:
    """The value as JSON would hold it. pyarrow leaves JSON as a string, and gives a map as pairs."""
    import pyarrow

    if value is None or not _needs_decoding(kind):
        return value
    if _is_json(kind):
        return json.loads(value)
    if pyarrow.types.is_map(kind):
        return {str(key): _decoded(item, kind.item_type) for key, item in value}
    if pyarrow.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    return [_decoded(item, kind.value_type) for item in value]


def _starts_with(file: IO[bytes], signature: bytes) -> bool:
    if not file.seekable():
        return False
    start = file.read(len(signature))
    file.seek(0)
    return start == signature
