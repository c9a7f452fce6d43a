"""What the user gave: config files and flags, still apart."""

import os
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moe_lightning.config.files import parse_yaml, read_text
from moe_lightning.config.layers import CLASS_SETTINGS, NESTED, Layer, expand, lookup, merged, nest
from moe_lightning.config.optim import OWN_RATES
from moe_lightning.data.locations import locate
from moe_lightning.errors import UserError
from moe_lightning.shipped import is_quickstart

# These go with one source, and mean nothing to another that a flag or a later file puts in its place.
SETTINGS_OF_A_SOURCE = ("subset", "split", "val_split", "val_source", "revision")
# The quickstart's are tuned for AdamW beside Muon, and would be far too high for AdamW alone.
SETTINGS_OF_AN_OPTIMIZER = ("lr", "betas", "muon_lr", "muon_momentum", *OWN_RATES)


@dataclass(frozen=True)
class Arguments:
    """A command line, read. Flags win over files, and a later file over an earlier one."""

    files: list[tuple[Path, Layer]] = field(default_factory=list)
    flags: list[Layer] = field(default_factory=list)
    rest: list[str] = field(default_factory=list)  # the words that are the verb's own
    command: str | None = None  # as the user would type it again
    kept: Layer = field(default_factory=dict)  # what an earlier run brings, below all that the user gave

    @property
    def layers(self) -> list[Layer]:
        given = merged([layer for _, layer in self.files] + self.flags)
        optimizer = lookup(given, "model.optim.name")
        files = [
            _for_optimizer(each, optimizer) if is_quickstart(path) else each for path, each in self.files
        ]
        return [_for_source(layer, lookup(given, "data.source")) for layer in files] + self.flags

    @property
    def name(self) -> str:
        """What a new folder is called after."""
        if not self.files:
            return "run"
        first, _ = self.files[0]
        if first.name == "config.yaml":
            return first.absolute().parent.name
        return first.stem

    def flagged(self, key: str, missing: Any = None) -> Any:
        """What the flags alone make of this setting."""
        return lookup(merged(self.flags), key, missing)

    def with_flags(self, settings: Layer) -> "Arguments":
        return replace(self, flags=[*self.flags, expand(settings)])

    def combined(self) -> Layer:
        return merged(self.layers)


def _for_source(layer: Layer, source: Any) -> Layer:
    """A file's layer, without what goes with its own source if `source` has replaced that."""
    if source is None or lookup(layer, "data.source") in (None, source, locate(source)):
        return layer
    data = {key: value for key, value in layer["data"].items() if key not in SETTINGS_OF_A_SOURCE}
    return {**layer, "data": data}


def _for_optimizer(layer: Layer, name: Any) -> Layer:
    """A file's layer, without the rates of its own optimiser if `name` has replaced that."""
    optim = lookup(layer, "model.optim", {})
    if optim.get("name") == name:
        return layer
    kept = {key: value for key, value in optim.items() if key not in SETTINGS_OF_AN_OPTIMIZER}
    return {**layer, "model": {**layer["model"], "optim": kept}}


def flag_layer(key: str, text: str) -> Layer:
    """The layer of `--key=text`."""
    if key == "allow":
        return {"allow+": text}
    return expand(nest(key, _flag_value(key, text)))


def _flag_value(key: str, text: str) -> Any:
    """Most values stay text, which jsonargparse reads by the setting's type: a separator of 007 is not 7."""
    if text == "null":
        return None
    if key in NESTED or key.rstrip("+") in CLASS_SETTINGS:
        if text.endswith((".yaml", ".yml", ".json")) and Path(text).is_file():
            return parse_yaml(read_text(Path(text)), text)
        return parse_yaml(text, f"--{key}")
    if key.startswith("model.") or ".dict_kwargs" in key:
        return parse_yaml(text, f"--{key}")
    return text


def as_plain_data(value: Any) -> Any:
    """A setting that was given in Python, as a config file would hold it."""
    if isinstance(value, Mapping):
        return {as_plain_data(key): as_plain_data(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_plain_data(inner) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        return _class_path(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if getattr(value, "ndim", None) is not None:  # a number or an array of NumPy's or torch's
        return value.tolist()
    raise UserError(
        f"settings are written to config.yaml, which cannot hold a {type(value).__name__} object. "
        'Give plain values, or a class as {"class_path": TheClass, "init_args": {...}}'
    )


def _class_path(cls: type) -> str:
    path = f"{cls.__module__}.{cls.__qualname__}"
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        found = None
    if found is not cls:
        raise UserError(
            f"the class {cls.__name__} cannot be found again by its name, {path}. "
            "Define it at the top level of a file or a notebook"
        )
    return path
