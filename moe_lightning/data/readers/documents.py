"""Reads a source's files as documents, in pieces of bounded size."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import shutil
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path, PurePath
from typing import IO, Any

from xxhash import xxh3_64_intdigest

from moe_lightning.data.readers.fields import Findings, Records, named_fields, record_texts
from moe_lightning.data.readers.ready_tokens import read_token_file
from moe_lightning.data.readers.records import CHUNK_CHARACTERS, arrow_records, json_records
from moe_lightning.data.readers.structured import NO_ANSWERS
from moe_lightning.data.readers.tables import table_records
from moe_lightning.data.sources.listing import (
    LFS_POINTER,
    Sample,
    Shard,
    Source,
    format_in,
    format_of,
    is_hidden,
    is_metadata_file,
    refuse_lfs_pointer,
    unescape,
)
from moe_lightning.data.sources.remote import RemoteFile
from moe_lightning.errors import UserError, warn

# Text, whether it starts a document, and whether it ends one. Only an empty document has no text.
Piece = tuple[str, bool, bool]
PIECE_CHARACTERS = 1 << 15
# Subword tokenizers start a new word here anyway, so cutting here changes no token.
LAST_WORD_BREAK = re.compile(r".*\S(?= \S)|.*\S\n(?=\S)", re.S)
STARTS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
END_OF_TEXT = "<|endoftext|>"


def read_source(
    source: Source, shards: Sequence[Shard], activity: str, downloads: Path | None = None
) -> Generator[Piece, None, None]:
    """The pieces of all shards, or of the source's sample of them."""
    pieces = _read_shards(source, shards, activity, downloads)
    return _sampled(pieces, source.sample) if source.sample else pieces


def _sampled(pieces: Generator[Piece, None, None], sample: Sample) -> Generator[Piece, None, None]:
    """Its text decides a document's side, so copies fall on the same one. A long one counts as several."""
    unit: list[Piece] = []
    with closing(pieces):
        for piece in pieces:
            unit.append(piece)
            text = "".join(text for text, _, _ in unit)
            if piece[2] or len(text) > PIECE_CHARACTERS // 2:
                chance = xxh3_64_intdigest(text.encode(), sample.seed % 2**64) / 2**64
                if (chance < sample.fraction) == sample.held_out:
                    yield from ((each[0], i == 1, i == len(unit)) for i, each in enumerate(unit, 1))
                unit = []


def _read_shards(
    source: Source, shards: Sequence[Shard], activity: str, downloads: Path | None
) -> Generator[Piece, None, None]:
    """With a progress bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        for shard in shards:
            with _open(shard, downloads) as file:
                yield from _read_file(file, shard.path, source, Findings())
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(
            f"{activity} {PurePath(source.name).name}", total=sum(shard.size for shard in shards)
        )
        done = 0
        for shard in shards:
            with _open(shard, downloads) as file:
                for count, piece in enumerate(_read_file(file, shard.path, source, Findings())):
                    if count % 256 == 0 and not file.closed:
                        progress.update(task, completed=done + file.tell())
                    yield piece
            done += shard.size


def read_shard(
    source: Source, shard: Shard, findings: Findings | None = None
) -> Generator[Piece, None, None]:
    with _open(shard) as file:
        yield from _read_file(file, shard.path, source, findings or Findings())


@contextmanager
def _open(shard: Shard, downloads: Path | None = None) -> Iterator[IO[bytes]]:
    try:
        with (
            io.BufferedReader(RemoteFile(shard.path, shard.size, shard.stamp, downloads), 1 << 16)
            if "://" in shard.path
            else open(shard.path, "rb")
        ) as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot read {shard.path}: {error.strerror or error}") from error


def _read_file(file: IO[bytes], name: str, source: Source, findings: Findings) -> Iterator[Piece]:
    kind = format_in(source, name)
    if source.loss_on == "answers" and kind == "tokens":
        raise UserError(f"{name} does not say which tokens are answers. Set data.loss_on to all")
    if name.lower().endswith((".zip", ".7z", ".rar", ".xlsx", ".xls", ".docx", ".pdf")):
        raise UserError(
            f"cannot read {name}. Unpack it, or save it as plain text, JSON Lines, CSV or Parquet"
        )
    try:
        if kind == "tar":
            yield from _read_archive(file, name, source, findings)
        elif kind == "tokens":
            findings.formats.add(kind)
            yield from read_token_file(_decompress(file, name), name, source.token_dtype)
        elif kind == "text":
            yield from _read_text(_decode(file, name, source), name, source, findings)
        else:
            findings.formats.add(kind)
            yield from _read_records(_records(kind, file, name, source), name, source, findings)
    except UnicodeError as error:
        raise UserError(
            f"{name} is not valid {source.encoding or 'UTF-8'} text. "
            "Name its encoding with --data.encoding, such as latin-1, cp1252 or utf-16"
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
        raise UserError(
            f"cannot read {name}: {error}. If it is damaged or cut short, fetch it again"
        ) from error


def _read_records(records: Records, name: str, source: Source, findings: Findings) -> Iterator[Piece]:
    for text in record_texts(records, name, source, findings):
        if len(text) <= PIECE_CHARACTERS or type(text) is not str:  # a chat, say, is encoded whole
            yield text, True, True
        else:
            yield from cut([text])


def _records(kind: str, file: IO[bytes], name: str, source: Source) -> Records:
    if kind == "json":
        return json_records(_decode(file, name, source), name)
    if kind == "csv":
        return table_records(_decode(file, name, source), name, source)
    return arrow_records(_decompress(file, name), name, source, kind)


def _decode(file: IO[bytes], name: str, source: Source) -> IO[str]:
    encoding = codecs.lookup(source.encoding or "utf-8").name
    return io.TextIOWrapper(_decompress(file, name), "utf-8-sig" if encoding == "utf-8" else encoding)


def _decompress(file: IO[bytes], name: str) -> IO[bytes]:
    suffix = PurePath(name).suffix.lower()
    if suffix in (".zst", ".zstd"):
        import pyarrow  # zstandard's reader takes a file that was cut short for a whole one

        return pyarrow.CompressedInputStream(file, "zstd")
    opener: Any = {".gz": gzip.open, ".tgz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}.get(suffix)
    return opener(file) if opener else file


def _read_text(file: IO[str], name: str, source: Source, findings: Findings) -> Iterator[Piece]:
    start = file.read(PIECE_CHARACTERS)
    if "\0" in start:
        raise UserError(
            f"{name} holds NUL bytes, so it is not plain text in this encoding. "
            "Set --data.encoding (utf-16-le, say) or --data.format, or remove them"
        )
    if source.format is None and STARTS_LIKE_JSON.match(start):
        if named_fields(source) and source.reading_rules > 1:
            findings.formats.add("json")
            return _read_records(json_records(file, name, start), name, source, findings)
        warn(f"{name} looks like JSON, but is read as plain text. Set --data.format to json, or to text")
    if source.loss_on == "answers":
        raise UserError(f"{name}: {NO_ANSWERS}")
    findings.formats.add("text")
    chunks = chain([start], iter(lambda: file.read(CHUNK_CHARACTERS), ""))
    if mark := unescape(source.split_on):
        return _split(chunks, mark, name)
    if END_OF_TEXT in start:
        warn(
            f"{name} is read as one document, with {END_OF_TEXT} as text in it. "
            f"To end a document at each, set --data.split_on '{END_OF_TEXT}'"
        )
    return cut(chunks)


def _split(chunks: Iterable[str], mark: str, name: str) -> Iterator[Piece]:
    def numbered_parts() -> Iterator[tuple[int, str]]:
        document, rest = 0, ""
        for chunk in chunks:
            *ended, rest = (rest + chunk).split(mark)
            yield from enumerate(ended, document)
            document += len(ended)
            sure = max(len(rest) - len(mark) + 1, 0)  # what follows may be the start of a mark
            yield document, rest[:sure]
            rest = rest[sure:]
        yield document, rest
        if not document:
            warn(f"{name} does not hold data.split_on, {mark!r}, so it is one document")

    for _, parts in groupby(numbered_parts(), itemgetter(0)):
        for text, starts, ends in cut(map(itemgetter(1), parts)):
            yield "" if starts and ends and text.isspace() else text, starts, ends


def cut(chunks: Iterable[str]) -> Iterator[Piece]:
    """Cut one document into pieces, at places that depend on its text alone and not on how it arrives."""
    text, start, first = "", 0, True
    for chunk in chunks:
        text, start = text[start:] + chunk, 0
        while len(text) - start > PIECE_CHARACTERS:
            limit = start + PIECE_CHARACTERS
            found = LAST_WORD_BREAK.match(text, limit - 256, limit) or LAST_WORD_BREAK.match(
                text, start, limit
            )
            end = found.end() if found else limit
            yield text[start:end], first, False
            start, first = end, False
    yield text[start:], first, True


def _read_archive(file: IO[bytes], name: str, source: Source, findings: Findings) -> Iterator[Piece]:
    """Members come in the archive's order, since a compressed file can only be read from its start."""
    chosen = None
    if source.max_shards is not None:
        chosen = set(sorted(member for member, _ in _members(file, name, source))[: source.max_shards])
        file.seek(0)
    for member, content in _members(file, name, source):
        if chosen is None or member in chosen:
            yield from _read_file(content, f"{name}/{member}", source, findings)
        if chosen is not None:
            chosen.discard(member)
            if not chosen:
                return


class _ForwardOnly(io.RawIOBase):
    """Wraps a file so that it cannot seek, and stays open when the wrapper is closed."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _members(file: IO[bytes], name: str, source: Source) -> Iterator[tuple[str, IO[bytes]]]:
    stream = _decompress(io.BufferedReader(_ForwardOnly(file)), name)
    with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
        for member in archive:
            path = PurePath(member.name).as_posix()
            if not member.isfile() or is_hidden(path):
                continue
            content = archive.extractfile(member)
            assert isinstance(content, io.BufferedReader)
            refuse_lfs_pointer(content.peek(len(LFS_POINTER)), f"{name}/{path}", source)
            if is_metadata_file(path):
                warn(f"left out {path} in {name}, as not part of the corpus")
            elif format_of(path) == "parquet":  # its index is at its end
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(content, copy)
                    yield path, copy
            else:
                yield path, io.BufferedReader(_ForwardOnly(content), 1 << 16)
    while stream.read(1 << 20):  # the checksum comes last
        pass
