"""A source, which says where documents lie and how to read them, and the files that it stands for."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, get_args, get_origin

from moe_lightning.errors import UserError

BUILT_IN = "python-stdlib"
RECORD_FORMATS = ("json", "csv", "parquet", "arrow")
ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}

Format = Literal["text", "json", "csv", "parquet", "arrow", "tokens"]
LossOn = Literal["all", "answers"]
TokenType = Literal["uint8", "uint16", "uint32", "int32", "int64"]


class Sample(NamedTuple):
    """The documents that `holdout: legacy` holds out with a `val_seed`, or all others."""

    seed: int
    fraction: float
    held_out: bool


@dataclass(frozen=True)
class Source:
    """Each field that shares its name with a `data.*` setting takes its value, and can be set in a mix.

    A field with `formats` acts only on files of those formats, and draws a warning where there are none.
    """

    paths: tuple[str, ...]
    text_field: str | None = field(default=None, metadata={"formats": RECORD_FORMATS})
    template: str | None = field(default=None, metadata={"formats": RECORD_FORMATS})
    encoding: str | None = field(default=None, metadata={"formats": ("text", "json", "csv")})
    delimiter: str | None = field(default=None, metadata={"formats": ("csv",)})
    quoting: bool = field(default=True, metadata={"formats": ("csv",)})
    format: Format | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    max_shards: int | None = None
    split_on: str | None = field(default=None, metadata={"formats": ("text",)})
    prompt: str | None = field(default=None, metadata={"formats": RECORD_FORMATS})
    loss_on: LossOn | None = None
    token_dtype: TokenType = field(default="uint16", metadata={"formats": ("tokens",)})
    by_parts: bool = True  # whether a glob or a list has train, validation and test parts, as a folder does
    sample: Sample | None = None
    without: "Source | None" = None  # the validation source, whose files are not trained on

    def __post_init__(self) -> None:
        self._check_types()
        if self.text_field is not None and self.template is not None:
            raise UserError("data.text_field and data.template are both set. Set one of them to null")
        if self.format == "tokens" and self.template is not None:
            raise UserError("data.template joins texts, and data.format is tokens. Set one of them to null")
        if self.max_shards is not None and (type(self.max_shards) is not int or self.max_shards < 1):
            raise UserError(f"data.max_shards is {self.max_shards!r}, but must be at least 1")
        if self.delimiter is not None and not re.fullmatch('[^"\r\n]', unescape(self.delimiter)):
            raise UserError(
                rf"data.delimiter is {self.delimiter!r}, but must be one character, such as ';' or '\t'"
            )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"data.encoding {self.encoding!r} is unknown. Try latin-1, cp1252 or utf-16"
            ) from None

    def _check_types(self) -> None:
        """No parser has checked the entries of a mix."""
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type == str | None and not isinstance(value, str | None):
                raise UserError(f"{each.name} of {self.name} must be text. Put quotes round {value}")
            choices = _choices(each.type)
            if choices and value != each.default and value not in choices:
                raise UserError(f"data.{each.name} is {value!r}, but must be one of {', '.join(choices)}")

    @property
    def name(self) -> str:
        if len(self.paths) == 1:
            return self.paths[0]
        return f"{self.paths[0]} and {len(self.paths) - 1} more"


def _choices(annotation: Any) -> tuple[str, ...]:
    """The values that a Literal, or an optional Literal, allows. Any other type has none."""
    for option in (annotation, *get_args(annotation)):
        if get_origin(option) is Literal:
            return get_args(option)
    return ()


@dataclass(frozen=True)
class SourceFile:
    """A file, on disk or on the Hub. `stamp` changes when its content does."""

    path: str
    size: int
    stamp: str
    card: dict[str, Any] = field(default_factory=dict, hash=False)  # reading settings from a data set's card

    @property
    def is_remote(self) -> bool:
        return "://" in self.path


def reading_key(source: Source, files: Sequence[SourceFile]) -> list[Any]:
    """Everything that decides a source's documents, for the key of a cache entry."""
    settings = dict(vars(source))
    # These two only choose the files, which are in the key themselves.
    del settings["paths"]
    del settings["without"]
    return [settings, [_file_key(file) for file in files]]


def _file_key(file: SourceFile) -> list[Any]:
    if file.is_remote and file.stamp:
        # An address on the Hub holds the commit, which changes when any other file does.
        return [PurePath(file.path).name, file.size, file.stamp, file.card]
    return [file.path, file.size, file.stamp, file.card]


def no_text(source: Source) -> UserError:
    if source.sample is None:
        return UserError(f"{source.name} is empty: it holds no text. Check data.source and data.text_field")
    purpose = "validate" if source.sample.held_out else "train"
    return UserError(
        f"data.val_seed leaves no document of {source.name} to {purpose} on. Change it or data.val_fraction"
    )


def unescape(text: str) -> str:
    r"""A shell passes \n and \t as two characters each. Give them their meaning; \\ is a backslash."""
    return re.sub(r"\\([nt\\])", lambda match: ESCAPES[match[1]], text)
