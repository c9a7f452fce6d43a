"""Reads a plain text file as one document, or as several that markers or `data.split_on` separate."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import IO

from moe_lightning.data.readers import limits
from moe_lightning.data.readers.fields import named_fields
from moe_lightning.data.readers.json_records import json_records
from moe_lightning.data.readers.markers import MARKER, Markers
from moe_lightning.data.readers.pieces import NO_ANSWERS, PIECE_CHARACTERS, Findings, Piece, cut
from moe_lightning.data.readers.records import record_pieces
from moe_lightning.data.sources.source import Source, unescape
from moe_lightning.errors import UserError

PARTED_BY_MARKERS = f"documents parted by {MARKER}"
STARTS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def text_pieces(file: IO[str], name: str, source: Source, findings: Findings) -> Iterator[Piece]:
    """A file that starts like JSON is read as JSON, unless the settings say that it is text."""
    start = file.read(PIECE_CHARACTERS)
    if "\0" in start:
        raise UserError(
            f"{name} holds NUL bytes, so it is not plain text in this encoding. "
            "Set --data.encoding (utf-16-le, say) or --data.format, or remove them"
        )
    if source.format is None and source.split_on is None and STARTS_LIKE_JSON.match(start):
        findings.formats.add("json")
        if not named_fields(source):
            findings.features.add("another suffix")
        return _json_pieces(file, start, name, source, findings)
    if source.loss_on == "answers":
        raise UserError(f"{name}: {NO_ANSWERS}")
    findings.formats.add("text")
    chunks = chain([start], iter(lambda: file.read(limits.CHUNK_CHARACTERS), ""))
    if source.split_on is None:
        return _documents_between_markers(chunks, name, findings)
    if source.split_on == "":
        return cut(chunks)
    return _documents(_parts_between(chunks, unescape(source.split_on), findings))


def _json_pieces(file: IO[str], start: str, name: str, source: Source, findings: Findings) -> Iterator[Piece]:
    try:
        yield from record_pieces(json_records(file, name, start), name, source, findings)
    except UserError as error:
        raise UserError(
            f"{error}. The file starts like JSON: if it is text, set --data.format text"
        ) from None


def _documents_between_markers(chunks: Iterable[str], name: str, findings: Findings) -> Iterator[Piece]:
    """White space before the first marker or after the last is no document."""
    markers = Markers(name)
    for _, parts in groupby(markers.parts_between(chunks), itemgetter(0)):
        for piece in cut(map(itemgetter(1), parts)):
            if markers.parting:
                findings.features.add(PARTED_BY_MARKERS)
                if piece.starts_document and piece.ends_document and not piece.text.strip():
                    continue
            yield piece


def _documents(numbered_parts: Iterable[tuple[int, str]]) -> Iterator[Piece]:
    for _, parts in groupby(numbered_parts, itemgetter(0)):
        for piece in cut(map(itemgetter(1), parts)):
            if piece.starts_document and piece.ends_document and piece.text.isspace():
                piece.text = ""
            yield piece


def _parts_between(chunks: Iterable[str], boundary: str, findings: Findings) -> Iterator[tuple[int, str]]:
    """The text between the boundaries, in parts that each have the number of their document."""
    document = 0
    rest = ""
    for chunk in chunks:
        *ended, rest = (rest + chunk).split(boundary)
        if ended:
            findings.has_met_split_on = True
        yield from enumerate(ended, document)
        document += len(ended)
        certain = max(len(rest) - len(boundary) + 1, 0)  # what follows may be the start of a boundary
        yield document, rest[:certain]
        rest = rest[certain:]
    yield document, rest
