"""To be deleted. Which settings may change when a run is continued."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from moe_lightning.data.sources.locations import map_paths
from moe_lightning.errors import UserError
from moe_lightning.runs.added_settings import ADDED_SETTINGS

FIXED = ("seed_everything", "model.arch", "model.optim.name", "optimizer.class_path", "lr_scheduler", "data")
# How batches are cut up is checked by the windows in a step; where the text lies, by its hash;
# a stream's order, by its cursor.
FREE_DATA = ("batch_size", "num_workers", "shuffle_buffer")
LOCATION = (
    "source",
    "val_source",
    "text_field",
    "template",
    "encoding",
    "delimiter",
    "quoting",
    "format",
    "subset",
    "split",
    "revision",
    "split_on",
)
NOT_SETTINGS = (
    "run_dir",
    "ckpt_path",
    "init_from",
    "allow",
    "check_memory",
    "data.reading_rules",
)  # the data checks that one
NEED_STEPS = ("model.", "optimizer", "trainer.max_steps", "trainer.gradient_clip", "trainer.precision")
CLASSES = ("model.class_path", "optimizer", "lr_scheduler")
ANEW = "start anew from the weights with load_from_checkpoint or --init_from"
OUT_OF_TIME = "the time ran out"


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key whose value differs, with both values.

    A key that only `new` has is no change if Lightning has added it, or `old` is a Trainer's few settings.
    """
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        keys_are_the_users = key in ("model.balancers", "data.source") or key.endswith("init_args")
        for name in {**old, **new}:
            inner = f"{key}.{name}" if key else name
            if name in old or keys_are_the_users or inner in ADDED_SETTINGS:
                absent = ADDED_SETTINGS.get(inner)
                yield from differences(old.get(name, absent), new.get(name, absent), inner)
    elif old != new:
        yield key, old, new


def describe_change(key: str, old: Any, new: Any) -> str:
    def brief(value: Any) -> str:
        if isinstance(value, Mapping):
            return value.get("class_path", "{...}")
        return (
            "null"
            if value is None
            else f"[{', '.join(map(brief, value))}]"
            if isinstance(value, list)
            else repr(value)
        )

    return f"{key} was {brief(old)} and is now {brief(new)}"


def without_folders(config: dict[str, Any]) -> dict[str, Any]:
    """With the data's files known by their names alone, so that they can move. What is in them is checked
    by the hash, or in a stream by the cursor."""

    def name(path: str) -> str:
        return os.path.basename(path) if os.path.isabs(path) else path

    data = map_paths(config.get("data") or {}, name)
    if isinstance(mix := data.get("source"), Mapping) and len(set(map(name, map(str, mix)))) == len(mix):
        data["source"] = {name(str(key)): entry for key, entry in mix.items()}
    return {**config, "data": data}


def has_finished(earlier: dict[str, Any], step: int, config: dict[str, Any]) -> bool:
    """It has taken its last step, or been stopped by a callback that would stop it again."""
    callbacks = earlier["config"].get("trainer", {}).get("callbacks")
    stopped = (
        earlier.get("stopped") not in (None, OUT_OF_TIME) and callbacks == config["trainer"]["callbacks"]
    )
    return stopped or step >= config["trainer"]["max_steps"]


def check_changes(earlier: dict[str, Any], now: dict[str, Any], finished: bool) -> list[str]:
    """The changes that the continued run will apply. Any that it cannot is refused by name."""
    cure = "Restore it, or start another run with a new --run_dir"
    if now["config"]["ckpt_path"]:
        cure = "Give the settings that it was trained with, or start anew from its weights with --init_from"
    if (
        None not in (earlier["data_sha256"], now["data_sha256"])
        and earlier["data_sha256"] != now["data_sha256"]
    ):
        source = now["config"]["data"].get("source")
        where = f"data.source, {source}," if isinstance(source, str) else "data.source"
        raise UserError(f"the text in {where} is not the text that this run has trained on. {cure}")
    sources = [record["config"].get("data", {}).get("source") for record in (earlier, now)]
    is_mix = any(isinstance(source, Mapping) for source in sources)  # its entries hold weights too
    hashed = now["data_sha256"] is not None and not is_mix
    free = {f"data.{name}" for name in FREE_DATA + (LOCATION if hashed else ())}
    applied = []
    if "class_path" in now["config"]["data"] and now["data_sha256"] is None:  # nothing else checks its files
        changes = differences(earlier["config"], now["config"])
    else:
        changes = differences(without_folders(earlier["config"]), without_folders(now["config"]))
    # vocab_size last: when it changes, it mostly follows from a data setting that did.
    for key, old, new in sorted(changes, key=lambda change: change[0] == "model.arch.vocab_size"):
        # The module checks the optimiser's class, and a Trainer's checkpoint does not name its classes.
        if key in NOT_SETTINGS or ("trainer" not in earlier["config"] and key in CLASSES):
            continue
        change = describe_change(key, old, new)
        is_fixed = key == "optimizer" or any(f"{key}.".startswith(f"{fixed}.") for fixed in FIXED)
        if is_fixed and key not in free:
            raise UserError(f"{change}, which a continued run cannot follow. {cure}")
        if finished and key.startswith(NEED_STEPS):
            more = "Change trainer.callbacks" if earlier.get("stopped") else "Raise --trainer.max_steps"
            raise UserError(
                f"{change}, but no steps are left to apply that to. {more}, or use a new --run_dir"
            )
        applied.append(change)
    if earlier["windows_per_step"] != now["windows_per_step"]:
        raise UserError(
            "data.batch_size × trainer.accumulate_grad_batches × processes was "
            f"{earlier['windows_per_step']} and is now {now['windows_per_step']}. {cure}"
        )
    return applied
