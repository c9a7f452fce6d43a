"""Merges the layers of a command line, which are its config files and its flags, into one mapping.

jsonargparse alone would replace a whole mapping where a second config changes one of its keys, and could
not say which settings the user gave.
"""

import copy
import re
from collections.abc import Iterable
from typing import Any

from moe_lightning.config.run_config import SECTIONS
from moe_lightning.errors import UserError

Layer = dict[str, Any]  # settings, nested as in a config file

BALANCERS = "model.balancers"
PARTS = "model.arch.parts"
BY_LAYER = "model.arch.moe.by_layer"
# In these mappings `a.b: 1` means `a: {b: 1}`. In any other the keys are the user's, and may hold dots.
NESTED = frozenset({"", BALANCERS, *SECTIONS})
# Settings that name a class with its arguments, as each balancer and each part does too.
CLASS_SETTINGS = frozenset(
    {
        "optimizer",
        "lr_scheduler",
        "trainer.accelerator",
        "trainer.callbacks",
        "trainer.logger",
        "trainer.plugins",
        "trainer.profiler",
        "trainer.strategy",
    }
)
UNSET = object()


def nest(dotted: str, value: Any) -> Layer:
    first, _, rest = dotted.partition(".")
    return {first: nest(rest, value) if rest else value}


def lookup(layer: Any, dotted: str, missing: Any = None) -> Any:
    for key in dotted.split("."):
        if not isinstance(layer, dict) or key not in layer:
            return missing
        layer = layer[key]
    return layer


def is_set(layer: Layer, dotted: str) -> bool:
    return lookup(layer, dotted, UNSET) is not UNSET


def names_class(where: str) -> bool:
    return where in CLASS_SETTINGS or where.rpartition(".")[0] in (BALANCERS, PARTS)


def is_nested(where: str) -> bool:
    is_by_layer = re.fullmatch(rf"{re.escape(BY_LAYER)}(\.[^.]+(\.router)?)?", where) is not None
    return where in NESTED or is_by_layer


def expand(value: Any, where: str = "") -> Any:
    """Turn dotted keys into nested ones, and move the `init_args` of `model` and `data` up a level."""
    takes_own_class = where in ("model", "data")
    if takes_own_class and isinstance(value, str):
        return {"class_path": value}
    if not isinstance(value, dict) or not (is_nested(where) or names_class(where)):
        return value
    expanded: Layer = {}
    for dotted, inner in value.items():
        key, _, rest = str(dotted).partition(".")
        if where == BALANCERS and lookup(inner, "class_path") is not None:
            key = str(dotted)  # a balancer's name, dots and all
        elif rest:
            inner = nest(rest, inner)
        if takes_own_class and key == "init_args" and isinstance(inner, dict):
            _unite(expanded, expand(inner, where))
        else:
            _unite(expanded, {key: expand(inner, f"{where}.{key}".lstrip("."))})
    return expanded


def _unite(base: Layer, more: Layer) -> None:
    """Join the spellings within one layer, such as `load: SwitchLoss` and `load.weight: 0.1`."""
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(base.get(key), str):
            base[key] = {"class_path": base[key]}
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            _unite(base[key], value)
        elif key in base and base[key] != value:
            raise UserError(f"the setting {key} is given twice, as {base[key]!r} and {value!r}. Keep one")
        else:
            base[key] = copy.deepcopy(value)


def merged(layers: Iterable[Layer]) -> Layer:
    result: Layer = {}
    for layer in layers:
        merge(result, layer)
    return result


def merge(base: Layer, layer: Layer, prefix: str = "") -> None:
    """Lay `layer` over `base`, in place. A key that ends in + appends to a list."""
    for key, value in copy.deepcopy(layer).items():
        where = f"{prefix}{key}"
        if where.endswith("+"):
            name = key.removesuffix("+")
            base[name] = _as_list(base.get(name)) + _as_list(value)
        elif names_class(where) or prefix == f"{BALANCERS}.":
            base[key] = _merge_class(base.get(key), value)
        elif _is_merged_by_key(where, value):
            if not isinstance(base.get(key), dict):
                base[key] = {}
            merge(base[key], value, f"{where}.")
        else:
            base[key] = value


def _is_merged_by_key(where: str, value: Any) -> bool:
    """A later mix replaces the earlier one whole, and `balancers: {}` or `by_layer: {}` means none."""
    if not isinstance(value, dict) or where == "data.source":
        return False
    return bool(value) or where not in (BALANCERS, BY_LAYER)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    if value is None or isinstance(value, bool):
        return []
    return [value]


def _merge_class(old: Any, new: Any) -> Any:
    """A bare name stands for a class, `init_args` may be left out of a key, and another class starts afresh.

    Arguments without a class go to the last class of a list.
    """
    if isinstance(new, str) and new == lookup(old, "class_path"):
        return old
    if not isinstance(new, dict) or not isinstance(new.get("init_args") or {}, dict):
        return new
    if isinstance(old, list) and old and "class_path" not in new:
        return [*old[:-1], _merge_class(old[-1], new)]
    if isinstance(old, str):
        old = {"class_path": old}
    if not isinstance(old, dict):
        old = {}
    is_same_class = "class_path" not in new or old.get("class_path") in (None, new["class_path"])
    spec = old if is_same_class else {}
    merge(spec, {key: new.pop(key) for key in ("class_path", "dict_kwargs") if key in new})
    nested_arguments = new.pop("init_args", None) or {}
    earlier_arguments = spec.get("init_args") or {}
    return {**spec, "init_args": {**earlier_arguments, **nested_arguments, **new}}
