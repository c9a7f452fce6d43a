"""All in which one run differs from another, in phrases for a verdict."""

import os
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from moe_lightning.config.differences import Difference, brief
from moe_lightning.config.layers import UNSET, lookup
from moe_lightning.runs.record import CHANGES, START, TEXT, TOKENIZER, WINDOWS, RunRecord

TOKENIZER_KEYS = (TOKENIZER, "data.tokenizer", "data.bpe_vocab_size")
# These decide what is scored, and the rule for what compares has settled that.
SCORING_KEYS = ("data.val_tokens", "data.val_bytes", "data.val_without", "data.val_source")


def contrasts(record: RunRecord, other: RunRecord) -> list[str]:
    """Each phrase names one thing, with the value of `record` against that of `other`."""
    return list(dict.fromkeys(_phrase(each, record, other) for each in _causes(record, other)))


def short_labels(records: Sequence[RunRecord]) -> list[str]:
    """For each record, its values of the settings that are not the same in all, as in "moe, lr=0.01"."""
    keys = [each.key for pair in combinations(records, 2) for each in _causes(*pair)]
    labels = []
    for record in records:
        parts = dict.fromkeys(_label(key, record) for key in dict.fromkeys(keys))
        labels.append(", ".join(filter(None, parts)))
    return labels


def _causes(record: RunRecord, other: RunRecord) -> list[Difference]:
    """The differences, without those that only follow from another."""
    found = other.differences_in_making(record)
    keys = {each.key for each in found}
    implied: tuple[str, ...] = SCORING_KEYS
    if TOKENIZER in keys:
        implied += ("model.arch.vocab_size",)
    if "model.arch.moe" in keys:
        implied += ("model.balancers",)
    if record.config.arch.moe is None or other.config.arch.moe is None:
        implied += ("model.optim.router_lr",)
    return [each for each in found if not each.key.startswith(implied)]


def _label(key: str, record: RunRecord) -> str | None:
    if key == TEXT or key.startswith("data.source"):
        return describe_source(record)
    if key == "model.arch.moe":
        return "dense" if record.config.arch.moe is None else "moe"
    if key == WINDOWS:
        return f"batch={record.training.windows_per_step}"
    value = lookup(record.config.to_dict(), key, UNSET)
    if value is UNSET:
        return None
    if key == "data.tokenizer":
        return _file_name(value)
    return f"{key.removesuffix('.class_path').rpartition('.')[2]}={_value(value)}"


def _phrase(difference: Difference, record: RunRecord, other: RunRecord) -> str:
    key = difference.key
    if key == TEXT or key.startswith("data.source"):
        return _against("the training text", describe_source(record), describe_source(other))
    if key in TOKENIZER_KEYS:
        return _against("the tokenizer", describe_tokenizer(record), describe_tokenizer(other))
    if key == "model.arch.moe":
        return _against("the experts", _describe_experts(record), _describe_experts(other))
    if key == START:
        return _against("the weights at the start", _file_name(difference.new), _file_name(difference.old))
    if key == CHANGES:
        return _against(CHANGES, _describe_changes(difference.new), _describe_changes(difference.old))
    name = "the windows in a step" if key == WINDOWS else key
    return _against(name, _value(difference.new), _value(difference.old))


def _against(what: str, ours: str, theirs: str) -> str:
    if ours == theirs:
        return f"{what} (both are {ours}, but with other contents)"
    return f"{what} ({ours} against {theirs})"


def _value(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() and value.strip() else brief(value)


def _file_name(path: Any) -> str:
    """Results are shared, so they hold no folder of this machine."""
    if isinstance(path, list):
        return " + ".join(map(_file_name, path))
    return os.path.basename(path) if os.path.isabs(str(path)) else str(path)


def describe_source(record: RunRecord) -> str:
    data = record.config.to_dict()["data"]
    source = data.get("source") or data.get("class_path")
    if not isinstance(source, Mapping):
        return _file_name(source)
    parts = []
    for name, entry in source.items():
        weight = entry.get("weight", 1) if isinstance(entry, Mapping) else entry
        parts.append(f"{weight:g} × {_file_name(name)}")
    return " + ".join(parts)


def describe_tokenizer(record: RunRecord) -> str:
    """As in "bpe of 4,096". A run that started from another's weights has that one's tokenizer."""
    name = record.config.to_dict()["data"].get("tokenizer")
    size = record.config.arch.vocab_size
    if name is None or record.origin is not None:
        name = "a vocabulary"
    return f"{_file_name(name)} of {size:,}" if size else _file_name(name)


def _describe_experts(record: RunRecord) -> str:
    arch = record.config.arch
    return "none" if arch.moe is None else arch.describe_experts()


def _describe_changes(changes: list[Any]) -> str:
    return ", ".join(f"{change.key} at step {change.step:,}" for change in changes) or "nothing"
