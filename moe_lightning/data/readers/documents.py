"""Reads a source's files as documents: opens each file, and hands it to the reader of its format."""

import codecs
import io
import lzma
import sys
import tarfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path, PurePath
from typing import IO

from xxhash import xxh3_64_intdigest

from moe_lightning.data.readers.archives import BUFFER_BYTES, archive_members, decompress
from moe_lightning.data.readers.arrow_records import arrow_records
from moe_lightning.data.readers.fields import Records
from moe_lightning.data.readers.json_records import json_records
from moe_lightning.data.readers.megatron import megatron_pieces
from moe_lightning.data.readers.pieces import PIECE_CHARACTERS, Findings, Piece
from moe_lightning.data.readers.plain_text import text_pieces
from moe_lightning.data.readers.records import record_pieces
from moe_lightning.data.readers.tables import table_records
from moe_lightning.data.readers.token_files import token_file_pieces
from moe_lightning.data.sources.cards import with_card_settings
from moe_lightning.data.sources.formats import INDEX_SUFFIX, format_to_read, index_beside
from moe_lightning.data.sources.remote import RemoteFile
from moe_lightning.data.sources.source import Sample, Source, SourceFile
from moe_lightning.errors import UserError

UNREADABLE_SUFFIXES = (".zip", ".7z", ".rar", ".xlsx", ".xls", ".docx", ".pdf")
PIECES_PER_PROGRESS_UPDATE = 256

Pieces = Generator[Piece, None, None]  # closing it closes the file that it is reading


def read_source(
    source: Source, files: Sequence[SourceFile], activity: str, downloads: Path | None = None
) -> Pieces:
    """The pieces of all files, or of the source's sample of them.

    On a terminal it shows a progress bar, labelled `activity`. Remote blocks are kept in `downloads`.
    """
    if sys.stderr.isatty():
        pieces = _read_with_progress_bar(source, files, activity, downloads)
    else:
        pieces = _read_quietly(source, files, downloads)
    if source.sample is not None:
        return _sampled(pieces, source.sample)
    return pieces


def read_file(source: Source, file: SourceFile, findings: Findings | None = None) -> Pieces:
    with _open(file) as content:
        yield from _read_opened(content, file, source, findings or Findings())


def _sampled(pieces: Pieces, sample: Sample) -> Pieces:
    """A hash of its text decides whether a document is held out, so all copies of it go the same way.

    A long document counts as several.
    """
    unit: list[Piece] = []
    with closing(pieces):
        for piece in pieces:
            unit.append(piece)
            text = "".join(each.text for each in unit)
            if not piece.ends_document and len(text) <= PIECE_CHARACTERS // 2:
                continue
            draw = xxh3_64_intdigest(text.encode(), sample.seed % 2**64) / 2**64
            is_held_out = draw < sample.fraction
            if is_held_out == sample.held_out:
                for each in unit:
                    yield Piece(each.text, each is unit[0], each is unit[-1], each.structure)
            unit = []


def _read_quietly(source: Source, files: Sequence[SourceFile], downloads: Path | None) -> Pieces:
    for file in files:
        with _open(file, downloads) as content:
            yield from _read_opened(content, file, source, Findings())


def _read_with_progress_bar(
    source: Source, files: Sequence[SourceFile], activity: str, downloads: Path | None
) -> Pieces:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    with progress:
        total_bytes = sum(file.size for file in files)
        task = progress.add_task(f"{activity} {PurePath(source.name).name}", total=total_bytes)
        finished_bytes = 0
        for file in files:
            with _open(file, downloads) as content:
                for number, piece in enumerate(_read_opened(content, file, source, Findings())):
                    if number % PIECES_PER_PROGRESS_UPDATE == 0 and not content.closed:
                        progress.update(task, completed=finished_bytes + content.tell())
                    yield piece
            finished_bytes += file.size


@contextmanager
def _open(file: SourceFile, downloads: Path | None = None) -> Iterator[IO[bytes]]:
    try:
        if file.is_remote:
            with io.BufferedReader(RemoteFile(file, downloads), BUFFER_BYTES) as remote:
                yield remote
        else:
            with open(file.path, "rb") as local:
                yield local
    except OSError as error:
        raise UserError(f"cannot read {file.path}: {error.strerror or error}") from error


def _read_opened(content: IO[bytes], file: SourceFile, source: Source, findings: Findings) -> Iterator[Piece]:
    if file.card:
        findings.features.add("the options of its card")
    index = None if file.is_remote else index_beside(Path(file.path))
    return _read_content(content, file.path, with_card_settings(source, file), findings, index)


def _read_content(
    content: IO[bytes], name: str, source: Source, findings: Findings, index: Path | None = None
) -> Iterator[Piece]:
    file_format = format_to_read(source, name)
    if source.loss_on == "answers" and file_format == "tokens":
        raise UserError(f"{name} does not say which tokens are answers. Set data.loss_on to all")
    if name.lower().endswith(UNREADABLE_SUFFIXES):
        raise UserError(
            f"cannot read {name}. Unpack it, or save it as plain text, JSON Lines, CSV or Parquet"
        )
    if name.endswith(INDEX_SUFFIX) and file_format == "tokens":
        raise UserError(
            f"{name} is an index, and is read only with a .bin of the same name beside it on the disk. "
            "Put it there, unpacked, or leave the index out of data.source"
        )
    try:
        if file_format == "tar":
            for member, member_content in archive_members(content, name, source):
                yield from _read_content(member_content, f"{name}/{member}", source, findings)
        elif file_format == "text":
            yield from text_pieces(_decode(content, name, source), name, source, findings)
        elif file_format == "tokens" and index is not None:
            findings.formats.add(file_format)
            findings.features.add("Megatron's index")
            yield from megatron_pieces(content, name, index)
        elif file_format == "tokens":
            findings.formats.add(file_format)
            yield from token_file_pieces(decompress(content, name), name, source.token_dtype, findings)
        else:
            findings.formats.add(file_format)
            yield from record_pieces(_records(file_format, content, name, source), name, source, findings)
    except UnicodeError as error:
        raise UserError(
            f"{name} is not valid {source.encoding or 'UTF-8'} text. "
            "Name its encoding with --data.encoding, such as latin-1, cp1252 or utf-16"
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
        raise UserError(
            f"cannot read {name}: {error}. If it is damaged or cut short, fetch it again"
        ) from error


def _records(file_format: str, content: IO[bytes], name: str, source: Source) -> Records:
    if file_format == "json":
        return json_records(_decode(content, name, source), name)
    if file_format == "csv":
        return table_records(_decode(content, name, source), name, source)
    return arrow_records(decompress(content, name), name, source, file_format)


def _decode(content: IO[bytes], name: str, source: Source) -> IO[str]:
    encoding = codecs.lookup(source.encoding or "utf-8").name
    if encoding == "utf-8":
        encoding = "utf-8-sig"  # this drops a byte-order mark
    return io.TextIOWrapper(decompress(content, name), encoding)
