"""Reads Parquet and Arrow files as numbered records, in constant memory."""

from collections.abc import Iterable
from typing import IO, Any

from moe_lightning.data.readers import limits
from moe_lightning.data.readers.chats import BESIDE_A_CHAT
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
            columns = _needed_columns(batch.schema.names, source)
            for record in batch.select(columns).to_pylist():
                row += 1
                for value in record.values():
                    if isinstance(value, str) and len(value) > limits.MAX_RECORD_CHARACTERS:
                        raise limits.record_too_long(f"{name}, row {row}")
                yield row, record
    except pyarrow.ArrowException as error:
        raise UserError(
            f"cannot read {name} as {file_format}: {first_line(error)}. If it is damaged, fetch it again"
        ) from error


def _batches(file: IO[bytes], source: Source, file_format: str) -> Iterable[Any]:
    import pyarrow.parquet

    if file_format == "parquet":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        columns = _needed_columns(table.schema_arrow.names, source)
        return table.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)
    if _starts_with(file, ARROW_FILE_START):
        table = pyarrow.ipc.open_file(file)
        return map(table.get_batch, range(table.num_record_batches))
    return pyarrow.ipc.open_stream(file)


def _needed_columns(columns: list[str], source: Source) -> list[str]:
    named = named_fields(source)
    found = keys_with_text(columns, named)
    if not found or len(found) < len(set(named)):
        return columns  # the text's column is to be detected, or an error is to list them all
    if source.prompt is not None:
        return columns
    if not named:
        return found
    beside = [column for column in columns if column in (*BESIDE_IDS, *BESIDE_A_CHAT) and column not in found]
    return found + beside


def _starts_with(file: IO[bytes], signature: bytes) -> bool:
    if not file.seekable():
        return False
    start = file.read(len(signature))
    file.seek(0)
    return start == signature
