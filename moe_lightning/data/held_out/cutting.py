"""Cuts passages out of a piece. Positions count the bytes of its text in UTF-8."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from moe_lightning.data.readers.chats import Span
from moe_lightning.data.readers.pieces import Piece
from moe_lightning.data.readers.ready_tokens import TokenIds


def is_record(piece: Piece) -> bool:
    """Whether it is a chat, a prompted text or labelled ids, which make sense only from their start."""
    structure = piece.structure
    if isinstance(structure, TokenIds):
        return structure.scored is not None
    return structure is not None


def cut_out(piece: Piece, spans: list[Span]) -> Iterator[tuple[Piece, bool]]:
    """The piece in parts, each with whether it lies within the spans, which ascend and may overlap."""
    text = piece.text.encode()
    if spans == [(0, len(text))]:
        yield piece, True
        return
    done = 0
    for start, end in _merged(spans):
        start = max(_boundary(piece, text, start), done)
        end = _boundary(piece, text, end)
        if start > done:
            yield _part(piece, text, done, start), False
        if end > start:
            yield _part(piece, text, start, end), True
        done = max(start, end)
    if done < len(text):
        yield _part(piece, text, done, len(text)), False


def without(piece: Piece, spans: list[Span]) -> Piece:
    """What lies outside the spans, as one piece."""
    parts = [part for part, is_inside in cut_out(piece, spans) if not is_inside]
    if not parts:
        return replace(piece, text="", structure=None)
    structure = piece.structure
    if isinstance(structure, TokenIds):
        ids = [part.structure.ids for part in parts if isinstance(part.structure, TokenIds)]
        structure = replace(structure, ids=np.concatenate(ids))
    return replace(piece, text="".join(part.text for part in parts), structure=structure)


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in spans:
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def _boundary(piece: Piece, text: bytes, position: int) -> int:
    """The first place from `position` on that is not within a character or an id."""
    if position > 0 and isinstance(piece.structure, TokenIds):
        space = text.find(b" ", position)
        return len(text) if space < 0 else space
    while position < len(text) and text[position] & 0xC0 == 0x80:
        position += 1
    return position


def _part(piece: Piece, text: bytes, start: int, end: int) -> Piece:
    is_last = end == len(text)
    if start == 0 and is_last:
        return piece
    structure = piece.structure
    if isinstance(structure, TokenIds):
        first = text.count(b" ", 0, start + 1)
        structure = replace(
            structure,
            ids=structure.ids[first : text.count(b" ", 0, end) + 1],
            tokens_before=structure.tokens_before + first,
            is_record=structure.is_record and is_last,  # only the last part gets an end-of-text token
            ends_document=structure.ends_document and is_last,
        )
    starts_document = piece.starts_document and start == 0
    return Piece(text[start:end].decode(), starts_document, piece.ends_document and is_last, structure)
