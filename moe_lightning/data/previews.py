"""A look at the start of each source before it is used, so that a wrong reading shows at once."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, fields
from itertools import groupby, islice
from operator import itemgetter

import numpy as np

from moe_lightning.data.cache import cached_with_warnings, entry_folder
from moe_lightning.data.readers.chats import Chat
from moe_lightning.data.readers.documents import read_file
from moe_lightning.data.readers.fields import describe_fields, named_fields, prompt_fields
from moe_lightning.data.readers.pieces import Findings, Piece
from moe_lightning.data.readers.surveys import require_split_on
from moe_lightning.data.sources.formats import format_by_suffix
from moe_lightning.data.sources.mix import Listings
from moe_lightning.data.sources.remote import Unreachable
from moe_lightning.data.sources.source import Source, SourceFile, reading_key
from moe_lightning.data.tokenize.marks import ids_of, is_scored
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import UserError, warn

SHOWN_CHARACTERS = 80
SEARCHED_RECORDS = 100_000  # for a template's field


@dataclass(frozen=True)
class Preview:
    formats: Sequence[str] = ()
    fields: Sequence[str] = ()
    start: str = ""  # of the first document
    features: Sequence[str] = ()
    unread_fields: Sequence[str] = ()
    is_chat: bool = False  # whether the first document is

    @property
    def read_as(self) -> str:
        description = ", ".join(self.formats)
        if self.features:
            description += " with " + ", ".join(self.features)
        if self.fields:
            description += "; the text is in " + ", ".join(map(repr, self.fields))
        if self.unread_fields:
            description += "; not read: " + describe_fields(list(self.unread_fields))
        return description


def show_tokens(tokens: np.ndarray, tokenizer: Tokenizer) -> str:
    """A record up to the end of its first answer. What is scored stands in ⟦brackets⟧."""
    shown = ""
    for scored, run in groupby(zip(is_scored(tokens), ids_of(tokens), strict=True), key=itemgetter(0)):
        text = tokenizer.decode([token for _, token in run])
        if len(text) > 2 * SHOWN_CHARACTERS:
            text = f"{text[:SHOWN_CHARACTERS]} … {text[-SHOWN_CHARACTERS:]}"
        if scored:
            return f"{shown}⟦{text}⟧"
        shown += text
    return shown


def preview_sources(listings: Listings, use_cache: bool) -> dict[Source, Preview]:
    """A preview of each source. With the cache, a later call need not open the files again."""
    preview = _cached_preview if use_cache else _preview
    previews = {source: preview(source, files) for source, files in listings.items()}
    _warn_of_unused_settings(previews)
    return previews


def _warn_of_unused_settings(previews: Mapping[Source, Preview]) -> None:
    for field in fields(Source):
        if "formats" not in field.metadata:
            continue
        applies_to = field.metadata["formats"]
        # A value that several sources share need apply to only one of them.
        formats_met: dict[object, set[str]] = {}
        for source, preview in previews.items():
            value = getattr(source, field.name)
            if preview.formats and value != field.default:
                formats_met.setdefault(value, set()).update(preview.formats)
        for value, formats in formats_met.items():
            if formats.isdisjoint(applies_to):
                warn(
                    f"data.{field.name}={value!r} applies to none of the files, since it is for "
                    f"{', '.join(applies_to)}. Set it to its default, or name the files' format with "
                    "--data.format"
                )


def _cached_preview(source: Source, files: Sequence[SourceFile]) -> Preview:
    folder = entry_folder("preview", reading_key(source, files))
    try:
        content = cached_with_warnings(folder, lambda _: {"preview": asdict(_preview(source, files))})
    except Unreachable:  # the store may be in the cache all the same
        return Preview()
    return Preview(**content["preview"])


def _preview(source: Source, files: Sequence[SourceFile]) -> Preview:
    """Reads files until one has text, and the first file of each format."""
    findings = Findings()
    first: Piece | None = None
    formats_opened = set()
    for file in files:
        file_format = format_by_suffix(file.path)
        if first and file_format in formats_opened:
            continue
        formats_opened.add(file_format)
        with closing(read_file(source, file, findings)) as pieces:
            first_of_file = next((piece for piece in pieces if piece.text), None)
        first = first or first_of_file
    has_template = source.template is not None or bool(prompt_fields(source))
    if has_template and findings.fields:
        _require_template_fields(source, files, findings)
    if source.split_on and "text" in findings.formats:
        require_split_on(source, files)
    return Preview(
        formats=sorted(findings.formats),
        fields=findings.fields,
        start=first.text[:SHOWN_CHARACTERS] if first else "",
        features=sorted(findings.features),
        unread_fields=sorted(findings.unread_fields),
        is_chat=first is not None and isinstance(first.structure, Chat),
    )


def _require_template_fields(source: Source, files: Sequence[SourceFile], findings: Findings) -> None:
    """A field that some records lack is optional, but one that all of them lack is mistyped."""
    named = named_fields(source) + prompt_fields(source)
    pieces = (piece for file in files for piece in read_file(source, file, findings))
    with closing(pieces):
        for _ in islice(pieces, SEARCHED_RECORDS):
            if set(named) <= set(findings.fields):
                return
        has_more = next(pieces, None) is not None
    records = f"none of the first {SEARCHED_RECORDS:,} records" if has_more else "no record"
    absent = next(name for name in named if name not in findings.fields)
    setting = "prompt" if absent in prompt_fields(source) else "template"
    raise UserError(f"{records} of {source.name} has the field {absent!r}. Change --data.{setting}")
