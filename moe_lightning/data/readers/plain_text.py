"""Reads a plain text file as one document, or as several that `data.split_on` separates."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import IO

from moe_lightning.data.readers import limits
from moe_lightning.data.readers.fields import named_fields
from moe_lightning.data.readers.json_records import json_records
from moe_lightning.data.readers.pieces import NO_ANSWERS, PIECE_CHARACTERS, Findings, Piece, cut
from moe_lightning.data.readers.records import record_pieces
from moe_lightning.data.sources.source import Source, unescape
from moe_lightning.errors import UserError, warn

STARTS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
END_OF_TEXT = "<|endoftext|>"


def text_pieces(file: IO[str], name: str, source: Source, findings: Findings) -> Iterator[Piece]:
    """A file that starts like JSON is read as JSON if the settings name a field."""
    start = file.read(PIECE_CHARACTERS)
    if "\0" in start:
        raise UserError(
            f"{name} holds NUL bytes, so it is not plain text in this encoding. "
            "Set --data.encoding (utf-16-le, say) or --data.format, or remove them"
        )
    if source.format is None and STARTS_LIKE_JSON.match(start):
        if named_fields(source):
            findings.formats.add("json")
            return record_pieces(json_records(file, name, start), name, source, findings)
        warn(f"{name} looks like JSON, but is read as plain text. Set --data.format to json, or to text")
    if source.loss_on == "answers":
        raise UserError(f"{name}: {NO_ANSWERS}")
    findings.formats.add("text")
    chunks = chain([start], iter(lambda: file.read(limits.CHUNK_CHARACTERS), ""))
    if source.split_on is not None:
        return _split_documents(chunks, unescape(source.split_on), name)
    if END_OF_TEXT in start:
        warn(
            f"{name} is read as one document, with {END_OF_TEXT} as text in it. "
            f"To end a document at each, set --data.split_on '{END_OF_TEXT}'"
        )
    return cut(chunks)


def _split_documents(chunks: Iterable[str], boundary: str, name: str) -> Iterator[Piece]:
    for _, parts in groupby(_numbered_parts(chunks, boundary, name), itemgetter(0)):
        for piece in cut(map(itemgetter(1), parts)):
            if piece.starts_document and piece.ends_document and piece.text.isspace():
                piece.text = ""
            yield piece


def _numbered_parts(chunks: Iterable[str], boundary: str, name: str) -> Iterator[tuple[int, str]]:
    """The text between the boundaries, in parts that each have the number of their document."""
    document = 0
    rest = ""
    for chunk in chunks:
        *ended, rest = (rest + chunk).split(boundary)
        yield from enumerate(ended, document)
        document += len(ended)
        certain = max(len(rest) - len(boundary) + 1, 0)  # what follows may be the start of a boundary
        yield document, rest[:certain]
        rest = rest[certain:]
    yield document, rest
    if document == 0:
        warn(f"{name} does not hold data.split_on, {boundary!r}, so it is one document")
