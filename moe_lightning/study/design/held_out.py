"""Brings arms that differ in tokenizer, context, corpus or mix onto one held-out text, all of it scored."""

from collections.abc import Collection, Mapping
from typing import Any

from moe_lightning.config.layers import Layer, expand, merged
from moe_lightning.config.run_config import RunConfig
from moe_lightning.data.settings import DataSettings
from moe_lightning.runs.comparing import OTHER_TEXT

BYTES_FOR_A_TOKEN = 4  # of `val_tokens`. It is about what a subword holds
# The data settings that do not decide which text is trained on.
NOT_OF_THE_CORPUS = (
    *("tokenizer", "bpe_vocab_size", "batch_size", "num_workers", "document_mask"),
    *("val_tokens", "val_bytes", "val_without"),
)


def with_shared_val_source(overrides: Layer, shared: RunConfig) -> Layer:
    """An arm's settings. Another source would drop the study's `val_source`, so this gives that back."""
    layer = expand(overrides)
    data = layer.get("data") or {}
    shared_data = shared.to_dict()["data"]
    if "source" not in data or "val_source" in data or shared_data.get("val_source") is None:
        return layer
    validation = {key: shared_data.get(key) for key in ("val_source", "val_split")}
    if not isinstance(data["source"], Mapping):
        return merged([{"data": validation}, layer])
    mix = {}
    for name, entry in data["source"].items():
        mix[name] = validation | (entry if isinstance(entry, dict) else {"weight": entry})
    return merged([layer, {"data": {"source": mix, "val_source": None, "val_split": None}}])


def one_text_for(arms: Mapping[str, DataSettings]) -> dict[str, Any]:
    """The data settings under which all of these score the same bytes, if their sources allow that."""
    settings: dict[str, Any] = {"val_tokens": None}
    if any(data.stream for data in arms.values()):
        return settings
    first = next(iter(arms.values()))
    val_bytes = first.val_bytes
    if val_bytes is None and first.val_tokens is not None:
        sources = len(first.source) if isinstance(first.source, Mapping) else 1
        val_bytes = BYTES_FOR_A_TOKEN * first.val_tokens // sources or 1
    settings["val_bytes"] = val_bytes
    corpora = distinct_corpora(arms)
    if len(corpora) > 1 and have_one_validation_source(arms.values()):
        settings["val_without"] = {**(first.val_without or {}), **corpora}
    return settings


def have_one_validation_source(arms: Collection[DataSettings]) -> bool:
    """Whether they hold out the same files, and leave out of the score what they train on."""
    if any(data.holdout != "sample" for data in arms):
        return False
    held_out = {
        frozenset(entry.validation and entry.validation.paths for entry in data.weighted_sources())
        for data in arms
    }
    return len(held_out) == 1 and None not in held_out.pop()


def distinct_corpora(arms: Mapping[str, DataSettings]) -> dict[str, dict[str, Any]]:
    """By the first arm that trains on it, each corpus as the data settings in which the arms differ."""
    values = {name: data.as_dict() for name, data in arms.items()}
    first = next(iter(values.values()))
    differing = [key for key in first if any(own[key] != first[key] for own in values.values())]
    deciding = [key for key in differing if key not in NOT_OF_THE_CORPUS]
    # With its own tokenizer, a corpus is found in the cache.
    stored = dict.fromkeys(["source", *deciding, "tokenizer", "bpe_vocab_size"])
    corpora: dict[str, dict[str, Any]] = {}
    for name, own in values.items():
        if not any(all(own[key] == other[key] for key in deciding) for other in corpora.values()):
            corpora[name] = {key: own[key] for key in stored}
    return corpora


def cure_for(reason: str) -> str:
    """What to change, if the settings of `one_text_for` have not made two arms compare."""
    if reason == OTHER_TEXT:
        return (
            "Give them one data.val_source that none of them trains on, one data.separator, and tokenizers "
            "that keep a text as it is"
        )
    return (
        "Leave out trainer.limit_val_batches, and give each a context that holds every record and a "
        "tokenizer that knows every character"
    )
