"""Runs' settings under the dotted keys of their flags, for loggers and for listings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moe_lightning.config.run_config import SECTIONS, effect_of_setting
from moe_lightning.runs.record import RunRecord
from moe_lightning.setting import Effect

# The user and password of an address, and its query, which in a signed address is a key.
CREDENTIALS = re.compile(r"(?P<scheme>\w+://)([^/\s]*@)?(?P<place>[^?\s]*)(\?\S*=\S*)?")


def shown_settings(record: RunRecord) -> dict[str, Any]:
    """The settings that the record knows, nested as in a config file.

    They are for other people's eyes, so they hold neither an address's credentials nor a logger's arguments,
    among which may be its key. Those that concern only one attempt, such as `ckpt_path`, are left out.
    """
    values = record.config.to_dict()
    values["trainer"]["logger"] = _without_arguments(values["trainer"]["logger"])
    values = {key: value for key, value in values.items() if effect_of_setting(key) is not Effect.ATTEMPT}
    values = _known(values, record, "")
    values["init_from"] = record.origin.source if record.origin else None
    return without_credentials(values)


def _without_arguments(logger: Any) -> Any:
    if isinstance(logger, list):
        return [_without_arguments(each) for each in logger]
    return logger.get("class_path") if isinstance(logger, Mapping) else logger


def _known(values: Mapping[str, Any], record: RunRecord, prefix: str) -> dict[str, Any]:
    known = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if record.knows(key):
            known[name] = value
        elif isinstance(value, Mapping) and (inner := _known(value, record, f"{key}.")):
            known[name] = inner
    return known


def without_credentials(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {without_credentials(key): without_credentials(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [without_credentials(inner) for inner in value]
    if isinstance(value, str) and "://" in value:
        return CREDENTIALS.sub(r"\g<scheme>\g<place>", value)
    return value


def _has_plain_keys(value: Any) -> bool:
    """Whether this is a mapping whose keys can be parts of a dotted key. The paths in a mix cannot."""
    return isinstance(value, Mapping) and all(re.fullmatch(r"[\w-]+", str(key)) for key in value)


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting with a key that any logger takes. Callbacks, and the paths in a mix, go by their place."""
    if isinstance(value, Mapping) and not _has_plain_keys(value):
        value = [{"name": name, "value": inner} for name, inner in value.items()]
    if isinstance(value, list) and any(isinstance(inner, Mapping) for inner in value):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping) or not value:
        yield key, value
        return
    for name, inner in value.items():
        yield from flatten(inner, f"{key}.{name}" if key else str(name))


def differing_settings(settings: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For each of these `shown_settings`, its values of the settings that are not the same in all.

    A run has no entry for a setting that it lacks, as a dense model lacks `model.arch.moe.top_k`.
    """
    differing: list[dict[str, Any]] = [{} for _ in settings]
    for key, by_run in _differing(dict(enumerate(settings)), ""):
        for run, value in by_run.items():
            differing[run][key] = value
    return differing


def _differing(by_run: Mapping[int, Any], key: str) -> Iterator[tuple[str, Mapping[int, Any]]]:
    values = list(by_run.values())
    if all(value == values[0] for value in values):
        return
    sections = {run: value for run, value in by_run.items() if _has_plain_keys(value)}
    if len(sections) < len(by_run):
        yield key, by_run
    # Where the keys are the user's own, as the names of balancers are, a missing one counts as null.
    is_declared = not key or key in SECTIONS
    for name in {name: None for section in sections.values() for name in section}:
        may_be_unknown = is_declared and name != "class_path"
        inner = {run: each.get(name) for run, each in sections.items() if name in each or not may_be_unknown}
        yield from _differing(inner, f"{key}.{name}" if key else str(name))
