"""A mix of sources: what `data.source` names, each with its share and its validation source."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from moe_lightning.data.sources.listing import list_files
from moe_lightning.data.sources.source import Source, SourceFile
from moe_lightning.errors import UserError

Listings = Mapping[Source, Sequence[SourceFile]]


@dataclass(frozen=True)
class WeightedSource:
    """One source of a mix, or the only one. Without `validation`, a part of `source` is held out."""

    name: str
    share: float
    source: Source
    validation: Source | None


def list_sources(mix: Sequence[WeightedSource]) -> Listings:
    """The files of every training and validation source."""
    listings = {}
    for entry in mix:
        listings[entry.source] = list_files(entry.source)
        if entry.validation is not None:
            listings[entry.validation] = list_files(entry.validation)
    return listings


def parse_mix(
    source: Any, val_source: Any, defaults: Mapping[str, Any], by_parts: bool
) -> list[WeightedSource]:
    """The sources, with shares that add up to 1. `defaults` are the settings that an entry may override."""
    if not isinstance(source, dict):
        return [_parse_entry(None, source=source, val_source=val_source, by_parts=by_parts, **defaults)]
    if not source:
        raise UserError("data.source is an empty mix. Name at least one source")
    if val_source is not None:
        raise UserError(
            "a mix is validated source by source, so data.val_source cannot apply to it. "
            "Give each source its own: {a.txt: {weight: 3, val_source: a_valid.txt}, ...}"
        )
    known = ["weight", "source", "val_source", *defaults]
    mix = []
    for name, entry in source.items():
        options = entry if isinstance(entry, dict) else {"weight": entry}
        unknown = [key for key in options if key not in known]
        if unknown:
            raise UserError(f"{name} in data.source has no setting {unknown[0]!r}. Use: {', '.join(known)}")
        settings = {**defaults, "source": name, **options}
        mix.append(_parse_entry(str(name), by_parts=by_parts, **settings))
    total = sum(entry.share for entry in mix)
    return [replace(entry, share=entry.share / total) for entry in mix]


def _parse_entry(
    name: str | None,
    source: Any,
    weight: Any = 1,
    val_source: Any = None,
    val_split: str | None = None,
    **reading: Any,
) -> WeightedSource:
    if type(weight) not in (int, float) or not 0 < weight < math.inf:
        raise UserError(f"the weight of {name} in data.source is {weight!r}, but must be a number above 0")
    train = Source(_paths(source), **reading)
    validation = None
    if val_source is not None or val_split is not None:
        paths = train.paths if val_source is None else _paths(val_source)
        validation = replace(train, paths=paths, split=val_split, max_shards=None)
        if paths != train.paths:  # the subset and the revision belong to the data set that `source` names
            validation = replace(validation, subset=None, revision=None)
    return WeightedSource(name or train.name, weight, train, validation)


def _paths(source: Any) -> tuple[str, ...]:
    paths = source if isinstance(source, list | tuple) else [source]
    if not paths or not all(paths):
        raise UserError(
            "a source in data.source or data.val_source is blank. Name a file, a folder or a data set"
        )
    return tuple(str(path) for path in paths)
