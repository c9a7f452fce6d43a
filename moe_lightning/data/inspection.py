"""A look at the start of each source before it is used, so that a wrong reading shows at once."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import islice

from moe_lightning.data.cache import cached_with_warnings, entry_folder
from moe_lightning.data.readers.documents import Piece, read_shard
from moe_lightning.data.readers.fields import Findings, named_fields, prompt_fields
from moe_lightning.data.settings import DataSettings, WeightedSource
from moe_lightning.data.sources.listing import READING_RULES, Shard, Source, format_of, list_shards
from moe_lightning.data.sources.remote import Unreachable
from moe_lightning.data.store.coverage import few_files, warn_of_coverage
from moe_lightning.data.store.overlap import describe_copies, warn_of_leak
from moe_lightning.data.store.tokens import reading_key
from moe_lightning.errors import SetupWarning, UserError, warn

RECORDS = ("json", "csv", "parquet", "arrow")
APPLIES_TO = {
    "text_field": RECORDS,
    "template": RECORDS,
    "prompt": RECORDS,
    "token_dtype": ("tokens",),
    "encoding": ("text", "json", "csv"),
    "delimiter": ("csv",),
    "quoting": ("csv",),
    "split_on": ("text",),
}
SHOWN_CHARACTERS = 80
SEARCHED_RECORDS = 100_000  # for a template's field
COMPARED_FILES, COMPARED_PIECES = 8, 1000  # between two versions of the rules

Listings = Mapping[Source, Sequence[Shard]]


@dataclass(frozen=True)
class Preview:
    formats: Sequence[str] = ()
    fields: Sequence[str] = ()
    start: str = ""  # of the first document
    outdated: bool = False  # whether the newest rules would read it otherwise

    @property
    def read_as(self) -> str:
        fields = f"; the text is in {', '.join(map(repr, self.fields))}" if self.fields else ""
        return ", ".join(self.formats) + fields


def list_sources(mix: Sequence[WeightedSource]) -> Listings:
    return {
        source: list_shards(source) for each in mix for source in (each.source, each.validation) if source
    }


def inspect_sources(settings: DataSettings, listings: Listings) -> dict[Source, Preview]:
    """A preview of each source. Warns of settings and rules that may mislead."""
    previews = {source: _recall(source, shards, settings.stream) for source, shards in listings.items()}
    for key, formats in APPLIES_TO.items():
        applied: dict[object, bool] = {}  # a value that several sources share need apply to only one
        for source, preview in previews.items():
            if preview.formats and (value := getattr(source, key)) != getattr(Source, key):
                applied[value] = applied.get(value, False) or any(map(formats.__contains__, preview.formats))
        for value in (value for value in applied if not applied[value]):
            warn(
                f"data.{key}={value!r} applies to none of the files, since it is for {', '.join(formats)}. "
                "Set it to its default, or name the files' format with --data.format"
            )
    if any(preview.outdated for preview in previews.values()):
        warn(
            f"the data is read by version {settings.rules} of the reading rules, as when this run or study "
            "began. A new one would read other text, or refuse it: see `moe-lightning prepare`. To train "
            "these weights on that, start a new run with --init_from"
        )
    return previews


def check_held_out_heads(mix: Sequence[WeightedSource], listings: Listings, firsts: list[int]) -> str | None:
    """For streams, whose training begins in the files numbered `firsts`. Returns any leak."""
    train: list[Shard] = []
    validation: list[Shard] = []
    held_out: list[Shard] = []
    for each, first in zip(mix, firsts, strict=True):
        shards = listings[each.source]
        train += shards[first:]
        if each.validation:
            validation += listings[each.validation]
        else:
            held_out += shards[: first + 1]
            warn_of_coverage(each.name, few_files(each.source, shards, shards[: first + 1]), stream=True)
    warn_of_leak(leak := describe_copies(train, validation, held_out))
    return leak


def _recall(source: Source, shards: Sequence[Shard], stream: bool) -> Preview:
    """With a store the preview is kept, so that the files need not be opened again."""
    if stream:
        return _preview(source, shards)
    folder = entry_folder("preview", [reading_key(source, shards), source.reading_rules, source.without])
    try:
        content = cached_with_warnings(folder, lambda _: {"preview": asdict(_preview(source, shards))})
    except Unreachable:
        return Preview()
    return Preview(**content["preview"])


def _preview(source: Source, shards: Sequence[Shard]) -> Preview:
    findings, start, met = Findings(), "", set()
    for shard in shards:
        if not start or format_of(shard.path) not in met:
            met.add(format_of(shard.path))
            with closing(read_shard(source, shard, findings)) as pieces:
                first = next((text for text, _, _ in pieces if text), "")
            start = start or first
    if (source.template is not None or prompt_fields(source)) and findings.fields:
        _find_fields(source, shards, findings)
    outdated = source.reading_rules < READING_RULES and _newest_rules_differ(source, shards)
    return Preview(sorted(findings.formats), findings.fields, start[:SHOWN_CHARACTERS], outdated)


def _find_fields(source: Source, shards: Sequence[Shard], findings: Findings) -> None:
    """A field that some records lack is optional. One that all lack is mistyped."""
    pieces = (piece for shard in shards for piece in read_shard(source, shard, findings))
    named = named_fields(source) + prompt_fields(source)
    with warnings.catch_warnings(action="ignore", category=SetupWarning), closing(pieces):
        if any(set(named) <= set(findings.fields) for _ in islice(pieces, SEARCHED_RECORDS)):
            return
        records = (
            "no record" if next(pieces, None) is None else f"none of the first {SEARCHED_RECORDS:,} records"
        )
    absent = next(name for name in named if name not in findings.fields)
    setting = "prompt" if absent in prompt_fields(source) else "template"
    raise UserError(f"{records} of {source.name} has the field {absent!r}. Change --data.{setting}")


def _newest_rules_differ(source: Source, shards: Sequence[Shard]) -> bool:
    def starts(source: Source) -> list[list[Piece]]:
        return [list(islice(read_shard(source, each), COMPARED_PIECES)) for each in shards[:COMPARED_FILES]]

    is_local = "://" not in shards[0].path
    newest = replace(source, reading_rules=READING_RULES)
    with warnings.catch_warnings(action="ignore", category=SetupWarning):
        try:
            return (is_local and list_shards(newest) != list(shards)) or starts(newest) != starts(source)
        except Unreachable:
            raise
        except UserError:
            return True
