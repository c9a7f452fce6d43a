"""What a source's name stands for: a list of files."""

import glob
import hashlib
import io
import os
import re
import sysconfig
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path, PurePath
from typing import Literal, NamedTuple, get_args

from moe_lightning.data.sources.hub import has_data_set_card, hub_files
from moe_lightning.data.sources.locations import matches
from moe_lightning.data.sources.parts import PART_WORDS, by_part, divided
from moe_lightning.errors import UserError, warn

BUILT_IN = "python-stdlib"
# Raise it when the same files and settings would give other documents, and keep the old way for old runs.
READING_RULES = 2
LFS_POINTER, LFS_POINTER_BYTES = b"version https://git-lfs.github.com/spec/", 1024
# Tests and installed packages, then generated tables.
NOT_SOURCE_CODE = re.compile(
    r"test|tests|idle_test|site-packages|dist-packages|__pycache__|config-.*"
    r"|encodings|pydoc_data|_sysconfigdata.*|entities\.py|stringprep\.py|_opcode_metadata\.py"
)
METADATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_info|dataset_dict|state)\.json", re.I)
COMPRESSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")
FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".tar", ".tgz"), "tar"),
    **dict.fromkeys((".bin", ".npy"), "tokens"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}

Format = Literal["text", "json", "csv", "parquet", "arrow", "tokens"]
LossOn = Literal["all", "answers"]
TokenType = Literal["uint8", "uint16", "uint32", "int32", "int64"]


class Sample(NamedTuple):
    """A seeded share of the documents: the held-out ones, or all others."""

    seed: int
    fraction: float
    held_out: bool


@dataclass(frozen=True)
class Source:
    """Where documents lie and how to read them. Most fields are `data.*` settings of the same names."""

    paths: tuple[str, ...]
    text_field: str | None = None
    template: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoting: bool = True
    format: str | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    max_shards: int | None = None
    split_on: str | None = None
    prompt: str | None = None
    loss_on: str = "all"
    token_dtype: str = "uint16"
    reading_rules: int = READING_RULES
    sample: Sample | None = None
    without: "Source | None" = None  # the validation source, whose files are not trained on

    def __post_init__(self) -> None:
        for key in (
            "text_field",
            "template",
            "encoding",
            "delimiter",
            "subset",
            "split",
            "revision",
            "split_on",
            "prompt",
        ):
            if not isinstance(getattr(self, key), str | None):  # no parser has checked the entries of a mix
                raise UserError(f"{key} of {self.name} must be text. Put quotes round {getattr(self, key)}")
        if self.text_field is not None and self.template is not None:
            raise UserError("data.text_field and data.template are both set. Set one of them to null")
        if self.split_on == "":
            raise UserError(r"data.split_on is empty. Name the text between documents, such as '\n\n'")
        if self.max_shards is not None and (type(self.max_shards) is not int or self.max_shards < 1):
            raise UserError(f"data.max_shards is {self.max_shards!r}, but must be at least 1")
        if self.delimiter is not None and not re.fullmatch('[^"\r\n]', unescape(self.delimiter) or ""):
            raise UserError(
                rf"data.delimiter is {self.delimiter!r}, but must be one character, such as ';' or '\t'"
            )
        for key, choices in {"format": Format, "loss_on": LossOn, "token_dtype": TokenType}.items():
            if (value := getattr(self, key)) not in (getattr(Source, key), *get_args(choices)):
                raise UserError(f"data.{key} is {value!r}, but must be one of {', '.join(get_args(choices))}")
        if self.format == "tokens" and self.template is not None:
            raise UserError("data.template joins texts, and data.format is tokens. Set one of them to null")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"data.encoding {self.encoding!r} is unknown. Try latin-1, cp1252 or utf-16"
            ) from None

    @property
    def name(self) -> str:
        more = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        return self.paths[0] + more


@dataclass(frozen=True)
class Shard:
    """A file, on disk or on the Hub. `stamp` changes when its content does."""

    path: str
    size: int
    stamp: str


def unescape(text: str | None) -> str | None:
    r"""A shell passes \n and \t as two characters each. Give them their meaning; \\ is a backslash."""
    return text and re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t", "\\": "\\"}[match[1]], text)


def format_of(name: str) -> str:
    path = PurePath(name.lower())
    return FORMATS.get((path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix, "text")


def format_in(source: Source, name: str) -> str:
    """How the source reads this file. Tokens may be a field of records, and an archive holds any format."""
    kind = format_of(name)
    if kind == "tar" or (source.format == "tokens" and kind != "text"):
        return kind
    return source.format or ("text" if kind == "tokens" and source.reading_rules == 1 else kind)


def is_hidden(name: str) -> bool:
    return any(re.match(r"\.[^.]|__pycache__$|__MACOSX$", part) for part in PurePath(name).parts)


def is_metadata_file(name: str) -> bool:
    return bool(METADATA.fullmatch(PurePath(name).name))


def list_shards(source: Source) -> list[Shard]:
    """The source's files, in the order in which they are read."""
    shards = [shard for path in source.paths for shard in _expand(path, source)]
    if source.reading_rules > 1:
        shards = _once_each(shards, source)
    shards = shards[: source.max_shards]
    for shard in shards:
        if shard.size < LFS_POINTER_BYTES and "://" not in shard.path and os.access(shard.path, os.R_OK):
            refuse_lfs_pointer(Path(shard.path).read_bytes(), shard.path, source)
    return shards


def _once_each(shards: list[Shard], source: Source) -> list[Shard]:
    """Without repeats, and without the files of the validation source."""

    def identity(shard: Shard) -> str:
        return shard.path if "://" in shard.path else os.path.realpath(shard.path)

    other = source.without and replace(source.without, reading_rules=source.reading_rules)
    validated = set(map(identity, list_shards(other) if other else ()))
    kept: dict[str, Shard] = {}
    for shard in shards:
        if (name := identity(shard)) not in validated:
            kept.setdefault(name, shard)
    if not kept:
        raise UserError(
            f"every file of {source.name} is validated on too. Name other files in data.val_source or "
            "data.val_split, or set them to null to hold out a part of the source"
        )
    return list(kept.values())


def validation_part(source: Source) -> Source | None:
    """That of the source's folders, if they have one and no split is named."""
    if source.reading_rules == 1 or source.split is not None:
        return None
    part = replace(source, split="validation", max_shards=None)
    paths = tuple(name for name in source.paths if "validation" in _parts(Path(name).expanduser(), part))
    return replace(part, paths=paths) if paths else None


def held_out_split(name: str) -> str | None:
    """The validation part of a folder that has parts, or else its test part."""
    parts = _parts(Path(name).expanduser(), Source((name,)))
    return next((split for split in ("validation", "test") if split in parts), None)


def _parts(path: Path, source: Source) -> dict[str | None, list[Path]]:
    """The files of each part of a folder, unless `datasets` is to find them."""
    if (
        source.reading_rules == 1
        or source.subset
        or source.revision
        or not path.is_dir()
        or has_data_set_card(path)
    ):
        return {}
    files = [file for file in _files_in(path, source) if not is_metadata_file(file.name)]
    parts = divided(files, path)
    if (path / "dataset_dict.json").is_file():  # `save_to_disk` has a subfolder for each split, of any name
        parts |= {
            name: list(group) for name, group in groupby(files, lambda file: file.relative_to(path).parts[0])
        }
    return parts


def refuse_lfs_pointer(start: bytes, name: str, source: Source) -> None:
    if start.startswith(LFS_POINTER) and source.reading_rules > 1:
        raise UserError(
            f"{name} is a Git LFS pointer, and not the file itself. Fetch that with `git lfs pull`"
        )


def _expand(name: str, source: Source) -> list[Shard]:
    path = Path(name).expanduser()
    hub_settings = [key for key in ("subset", "split", "revision") if getattr(source, key) is not None]
    parts, split = _parts(path, source), source.split or "train"
    if name == BUILT_IN:
        files = _standard_library()
    elif files := parts.get(split) or parts.get(PART_WORDS.get(split, split), []):
        unused = {file for each in parts.values() for file in each} - {*files, *parts.get("validation", ())}
        if unused and source.split is None:
            warn(f"training reads the train part of {name}, and not {_some(sorted(unused), path)}")
        return [_local(file) for file in files]
    elif path.is_dir() and (hub_settings or has_data_set_card(path)):
        return _data_set(str(path.resolve()), source)
    elif path.is_dir():
        files = _folder(path, source)
        _warn_of_parts(files, path, name)
    elif path.exists():  # before globbing, since a name may hold brackets
        files = [path]
    elif re.search(r"[*?[]", name):
        files = [file for file in sorted(matches(path)) if file.is_file()]
        _warn_of_parts(files, Path(os.path.commonpath([file.parent for file in files] or [Path()])), name)
    elif _could_be_on_the_hub(name):
        return _data_set(name, source)
    else:
        raise UserError(
            f"there is no file or folder {name}. Check the path in data.source or data.val_source; "
            "a Hub data set is named as OWNER/NAME"
        )
    if not files:
        raise UserError(f"no files were found in {name}. Check the path in data.source or data.val_source")
    if hub_settings:
        raise UserError(
            f"{name} is not a Hub data set, so it has no {hub_settings[0]}. "
            "Set data.subset, data.split, data.val_split and data.revision to null"
        )
    return [_local(file) for file in files]


def _could_be_on_the_hub(name: str) -> bool:
    """Hub names are OWNER/NAME. One that ends like a file, or starts with a folder, is a mistyped path."""
    like_a_file = format_of(name) != "text" or name.lower().endswith((".txt", ".md", ".zip", *COMPRESSIONS))
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))
        and not like_a_file
        and not Path(name).parent.is_dir()
    )


def _data_set(name: str, source: Source) -> list[Shard]:
    files = hub_files(name, source.subset, source.split or "train", source.revision)
    return [Shard(file, *facts) if "://" in file else _local(Path(file)) for file, facts in files.items()]


def _local(file: Path) -> Shard:
    if not file.is_file():
        raise UserError(
            f"{file} is not a regular file, and a corpus is read more than once. Save it to a file"
        )
    status = file.stat()
    return Shard(os.path.abspath(file), status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")


def _files_in(folder: Path, source: Source) -> list[Path]:
    names = glob.glob("**", root_dir=folder, recursive=True)
    files = sorted(folder / name for name in names if not is_hidden(name) and not (folder / name).is_dir())
    if source.reading_rules == 1:
        return files
    # `datasets` leaves a copy of a saved data set beside it after each `map`.
    return [file for file in files if not re.fullmatch(r"cache-[0-9a-f]{16}.*\.arrow", file.name)]


def _folder(folder: Path, source: Source) -> list[Path]:
    files = _files_in(folder, source)
    corpus = [file for file in files if not is_metadata_file(file.name)]
    if len(corpus) < len(files) and corpus and all(format_of(file.name) != "text" for file in corpus):
        left_out = ", ".join(sorted({file.name for file in files if is_metadata_file(file.name)}))
        warn(f"left out {left_out} in {folder}, as not part of the corpus")
        return corpus
    return files


def _warn_of_parts(files: list[Path], folder: Path, name: str) -> None:
    if parts := by_part(files, folder):
        others = _some([*parts.get("validation", ()), *parts.get("test", ())], folder)
        warn(f"{name} includes {others}. If that is validation or test data, name the training files alone")


def _some(files: list[Path], folder: Path) -> str:
    more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
    return ", ".join(str(file.relative_to(folder)) for file in files[:3]) + more


def _standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    files = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not NOT_SOURCE_CODE.fullmatch(name)]
        files += [
            Path(folder, name)
            for name in names
            if name.endswith(".py") and not NOT_SOURCE_CODE.fullmatch(name)
        ]
    # Shuffled, so that the held-out tail is like the rest; by a hash, so that it is the same everywhere.
    files.sort(key=lambda file: hashlib.sha256(file.relative_to(root).as_posix().encode()).digest())
    return [file for file in files if file.is_file()]
