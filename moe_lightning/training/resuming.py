"""Which settings may change when a run is continued."""

from collections.abc import Iterator, Mapping
from typing import Any

from moe_lightning.errors import UserError

FIXED = ("seed_everything", "model.arch", "model.optim.name", "data")
# How batches are cut up is checked by the windows in a step; where the text lies, by its hash.
FREE_DATA = ("batch_size", "num_workers")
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
)
NOT_SETTINGS = ("run_dir", "init_from", "allow")


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key whose value differs, with both values. A setting newer than the run is no change."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in [
            *old,
            *(name for name in new if name not in old and key in ("model.balancers", "data.source")),
        ]:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
    elif old != new:
        yield key, old, new


def _brief(value: Any) -> str:
    return "null" if value is None else "{...}" if isinstance(value, Mapping) else repr(value)


def check_changes(earlier: dict[str, Any], now: dict[str, Any], finished: bool) -> list[str]:
    """The changes that the continued run will apply. Any that it cannot is refused by name."""
    cure = "Restore it, or start another run with a new --run_dir"
    if (
        None not in (earlier["data_sha256"], now["data_sha256"])
        and earlier["data_sha256"] != now["data_sha256"]
    ):
        raise UserError(f"the text in data.source is not the text that this run has trained on. {cure}")
    is_mix = any(isinstance(record["config"]["data"]["source"], Mapping) for record in (earlier, now))
    hashed = now["data_sha256"] is not None and not is_mix  # a mix's entries hold weights too
    free = {f"data.{name}" for name in FREE_DATA + (LOCATION if hashed else ())}
    applied = []
    changes = differences(earlier["config"], now["config"])
    # vocab_size last: when it changes, it mostly follows from a data setting that did.
    for key, old, new in sorted(changes, key=lambda change: change[0] == "model.arch.vocab_size"):
        if key in NOT_SETTINGS:
            continue
        change = f"{key} was {_brief(old)} and is now {_brief(new)}"
        if key not in free and any(key == fixed or key.startswith(f"{fixed}.") for fixed in FIXED):
            raise UserError(f"{change}, which a continued run cannot follow. {cure}")
        if finished and key.startswith(
            ("model.", "trainer.max_steps", "trainer.gradient_clip", "trainer.precision")
        ):
            raise UserError(
                f"{change}, but no steps are left to apply that to. "
                "Raise --trainer.max_steps, or use a new --run_dir"
            )
        applied.append(change)
    if earlier["windows_per_step"] != now["windows_per_step"]:
        raise UserError(
            "data.batch_size × trainer.accumulate_grad_batches × processes was "
            f"{earlier['windows_per_step']} and is now {now['windows_per_step']}. {cure}"
        )
    return applied
