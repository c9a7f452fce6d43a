"""The settings in which two configs differ."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from moe_lightning.config.run_config import SECTIONS, effect_of_setting
from moe_lightning.setting import Effect


@dataclass(frozen=True)
class Difference:
    key: str  # dotted, as in a flag
    old: Any
    new: Any
    effect: Effect

    def __str__(self) -> str:
        return f"{self.key} was {brief(self.old)} and is now {brief(self.new)}"


def brief(value: Any) -> str:
    """A setting's value for a message. A class stands for itself without its arguments."""
    if value is None:
        return "null"
    if isinstance(value, Mapping):
        return str(value.get("class_path", "{...}"))
    if isinstance(value, list):
        return f"[{', '.join(map(brief, value))}]"
    return repr(value)


def setting_differences(old: Any, new: Any, key: str = "") -> Iterator[Difference]:
    """Compare the plain data of two configs, key by key.

    A setting that only one side has is no difference: Lightning, or a class of the user's, has gained it
    since. Where the keys are the user's own, as the names of balancers are, a missing one counts as null.
    """
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        if old != new:
            yield Difference(key, old, new, effect_of_setting(key))
        return
    for name in {**old, **new}:
        is_one_sided = name not in old or name not in new
        if is_one_sided and key in SECTIONS and name != "class_path":
            continue
        inner = f"{key}.{name}" if key else str(name)
        yield from setting_differences(old.get(name), new.get(name), inner)
