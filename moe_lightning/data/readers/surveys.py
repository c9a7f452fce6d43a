"""Questions about a whole source, which are answered by reading as little of it as will do."""

from collections.abc import Sequence
from contextlib import closing

from moe_lightning.data.readers.chats import Chat
from moe_lightning.data.readers.documents import read_file
from moe_lightning.data.readers.pieces import Findings
from moe_lightning.data.sources.formats import format_to_read
from moe_lightning.data.sources.source import Source, SourceFile
from moe_lightning.errors import UserError

SEARCHED_CHARACTERS = 1 << 26  # for data.split_on


def require_split_on(source: Source, files: Sequence[SourceFile]) -> None:
    """Some texts of a source may lack `data.split_on`, but if all do, it is mistyped."""
    findings = Findings()
    pieces = (piece for file in files for piece in read_file(source, file, findings))
    characters = 0
    with closing(pieces):
        for piece in pieces:
            characters += len(piece.text)
            if findings.has_met_split_on or characters > SEARCHED_CHARACTERS:
                break
    if "text" in findings.formats and not findings.has_met_split_on:
        where = (
            f"the first {SEARCHED_CHARACTERS:,} characters of " if characters > SEARCHED_CHARACTERS else ""
        )
        raise UserError(
            f"data.split_on, {source.split_on!r}, is nowhere in {where}{source.name}. "
            "Change it, or set it to null"
        )


def find_feature(source: Source, files: Sequence[SourceFile]) -> tuple[SourceFile, str] | None:
    """The first file whose content tells how to read it, as a header or a marker does, and that feature.

    A marker or a tool call may come anywhere, so texts and chats are read to their ends.
    """
    plain_formats = set()
    for file in files:
        file_format = format_to_read(source, file.path)
        if file.is_remote and file_format in plain_formats:  # each look would cost a download
            continue
        findings = Findings()
        with closing(read_file(source, file, findings)) as pieces:
            for piece in pieces:
                if findings.features:
                    return file, min(findings.features)
                may_change = file_format == "tar" or "text" in findings.formats
                if piece.text and not may_change and not isinstance(piece.structure, Chat):
                    plain_formats.add(file_format)
                    break
    return None
