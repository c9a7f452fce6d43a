"""The reader options of a data set's card. Each that changes the text is honoured or refused."""

import csv
from dataclasses import fields, replace
from typing import Any

from moe_lightning.data.sources.source import Source, SourceFile
from moe_lightning.errors import UserError

# These change which rows there are, or what a cell holds, and no setting of ours does the same.
REFUSED_OPTIONS = (
    "column_names",
    "names",
    "header",
    "skiprows",
    "skipfooter",
    "nrows",
    "comment",
    "quotechar",
    "escapechar",
    "doublequote",
    "lineterminator",
    "dialect",
    "filters",
)


def card_settings(config: Any, name: str) -> dict[str, Any]:
    """Our reading settings for the options in `config`, which is a builder's config of `datasets`."""
    options = {}
    for option in fields(config):
        value = getattr(config, option.name)
        if value != option.default:
            options[option.name] = value
    if options.get("header") == 0:  # the first line, as by default
        del options["header"]
    refused = [option for option in REFUSED_OPTIONS if option in options]
    if len(options.get("sep") or "") > 1:
        refused.append("sep")
    if refused:
        raise UserError(
            f"the card of {name} sets {refused[0]}: {options[refused[0]]!r:.40}, which our readers cannot "
            "follow. Load it with `datasets`, and name the file that `to_parquet` writes in data.source"
        )

    settings: dict[str, Any] = {}
    if options.get("sep"):
        settings["delimiter"] = options["sep"]
    if options.get("encoding"):
        settings["encoding"] = options["encoding"]
    if options.get("quoting") == csv.QUOTE_NONE:
        settings["quoting"] = False
    if options.get("sample_by") == "paragraph":
        settings["split_on"] = "\n\n"
    return settings


def with_card_settings(source: Source, file: SourceFile) -> Source:
    """The source as it reads this file. A setting that the user has given overrules the card's."""
    if not file.card:
        return source
    defaults = {each.name: each.default for each in fields(Source)}
    unset = {name: value for name, value in file.card.items() if getattr(source, name) == defaults[name]}
    return replace(source, **unset)
