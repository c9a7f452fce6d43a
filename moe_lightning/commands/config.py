"""The one reader of settings: config files and flags become one mapping, before jsonargparse checks it.

jsonargparse alone would replace a whole mapping where a second config changes one of its keys, and could
not say which settings the user gave.
"""

import copy
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from moe_lightning.data.sources.locations import locate, locate_data
from moe_lightning.errors import UserError
from moe_lightning.runs.moving import as_it_lies
from moe_lightning.shipped import SHIPPED_CONFIGS, SHIPPED_STUDIES

Layer = dict[str, Any]  # settings, nested as in a config file

# The top level of a config.
KEYS = (
    "seed_everything",
    "run_dir",
    "ckpt_path",
    "init_from",
    "allow",
    "model",
    "optimizer",
    "lr_scheduler",
    "data",
    "checkpoint",
    "monitor",
    "expert_parallel_size",
    "check_memory",
    "trainer",
)
# Mappings whose keys are settings, so that `a.b: 1` is `a: {b: 1}`. In any other the keys are the user's.
SECTIONS = {"", "model", "data", "checkpoint", "monitor", "trainer", "model.optim", "model.balancers"}
SECTIONS |= {"model.arch", "model.arch.moe", "model.arch.moe.router"}
# Settings that name a class with its arguments, as each balancer does too.
CLASSES = {"optimizer", "lr_scheduler", "trainer.callbacks", "trainer.logger", "trainer.profiler"}
CLASSES |= {"trainer.plugins", "trainer.strategy", "trainer.accelerator"}
HUB_KEYS = ("subset", "split", "val_split", "revision")
UNSET = object()


@dataclass(frozen=True)
class Arguments:
    """A command line, read. Flags win over files, and a later file over an earlier one."""

    files: list[tuple[Path, Layer]] = field(default_factory=list)
    flags: list[Layer] = field(default_factory=list)
    rest: list[str] = field(default_factory=list)  # the verb's own words

    @property
    def layers(self) -> list[Layer]:
        """A Hub data set's subset and splits mean nothing to the source that a flag puts in its place."""
        given, layers = self.flagged("data.source"), [dict(layer) for _, layer in self.files]
        for layer in layers:
            if given is not None and lookup(layer, "data.source") not in (None, locate(given)):
                layer["data"] = {key: value for key, value in layer["data"].items() if key not in HUB_KEYS}
        return layers + self.flags

    def flagged(self, key: str, missing: Any = None) -> Any:
        """What the flags alone make of this setting."""
        return lookup(merged(self.flags), key, missing)

    def with_flags(self, settings: Layer) -> "Arguments":
        return replace(self, flags=[*self.flags, expand(settings)])

    def combined(self) -> Layer:
        return merged(self.layers)


def read_arguments(
    argv: list[str], keys: Collection[str] = KEYS, *, files: bool = True, studies: bool = False
) -> Arguments:
    """Takes the flags under `keys`, and with `files` each --config. With `studies` that may be a study."""
    arguments, words = Arguments(), iter(argv)
    for word in words:
        flag, equals, text = word.partition("=")
        key = flag[2:] if flag.startswith("--") and not flag.endswith(".help") else ""
        is_file = files and flag in ("-c", "--config")
        if not is_file and key.partition(".")[0].rstrip("+") not in keys:
            arguments.rest.append(word)
            continue
        value = text if equals else next(words, None)
        if value is None or (not equals and value.startswith("--") and value[2:3].isalpha()):
            raise UserError(f"{flag} needs a value")
        if is_file:
            path = find_config(value, studies)
            arguments.files.append((path, read_config(path)))
        elif key == "allow":
            arguments.flags.append({"allow+": value})
        else:
            arguments.flags.append(expand(nest(key, flag_value(key, value))))
    return arguments


def flag_value(key: str, text: str) -> Any:
    """Mostly still text, which jsonargparse reads by the setting's type: a separator of 007 is not 7."""
    if text == "null":
        return None
    names_classes = key.rstrip("+") in CLASSES
    if key in SECTIONS or names_classes:
        if text.endswith((".yaml", ".yml", ".json")) and Path(text).is_file():
            return parse_yaml(Path(text).read_text(encoding="utf-8-sig"), text)
        return parse_yaml(text, f"--{key}")
    return parse_yaml(text, f"--{key}") if key.startswith("model.") or ".dict_kwargs" in key else text


def find_config(name: str, studies: bool = False) -> Path:
    shipped = SHIPPED_CONFIGS / f"{name}.yaml", SHIPPED_CONFIGS / name, SHIPPED_STUDIES / f"{name}.yaml"
    for path in (Path(name).expanduser(), *shipped[: 3 if studies else 2], Path(name) / "config.yaml"):
        if path.exists() and not path.is_dir():
            return path
    config_names, study_names = (
        sorted(path.stem for path in folder.glob("*.yaml")) for folder in (SHIPPED_CONFIGS, SHIPPED_STUDIES)
    )
    if name in study_names:
        raise UserError(f"{name} is a study, not one run's config. Run it with: compare --config {name}")
    others = f"Or a study: {', '.join(study_names)}" if studies else "compare also takes a study"
    raise UserError(
        f"there is no config {name!r}. Name a YAML file, or one of: {', '.join(config_names)}. {others}"
    )


def read_config(path: Path) -> Layer:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text, as a config must be") from error
    config = parse_yaml(text, str(path))
    if not config:
        raise UserError(f"{path} holds no settings. Save them in it, or leave out --config for the defaults")
    if not isinstance(config, dict):
        raise UserError(f"{path} must hold settings as `key: value` lines")
    check_keys_differ(yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), path)
    config = as_it_lies(expand(config), path, text)
    if isinstance(config.get("data"), dict):
        config["data"] = locate_data(config["data"], path.parent)
    return config


def parse_yaml(text: str, where: str) -> Any:
    try:
        return get_loader("yaml")(text)  # unlike PyYAML's own, it reads 1e-3 as a number
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split()).replace('in "<unicode string>",', "at")
        raise UserError(f"{where} is not valid YAML: {reason}") from error


def check_keys_differ(node: yaml.Node | None, path: Path) -> None:
    """PyYAML keeps the last of two equal keys in silence, and so would drop a section or an arm."""
    if not isinstance(node, yaml.MappingNode):
        return
    first: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if first.setdefault(key.value, key) is not key:
            lines = first[key.value].start_mark.line + 1, key.start_mark.line + 1
            raise UserError(f"{path} has {key.value!r} twice, in lines {lines[0]} and {lines[1]}. Keep one")
        check_keys_differ(value, path)


def nest(dotted: str, value: Any) -> Layer:
    first, _, rest = dotted.partition(".")
    return {first: nest(rest, value) if rest else value}


def lookup(config: Any, dotted: str, missing: Any = None) -> Any:
    for key in dotted.split("."):
        if not isinstance(config, dict) or key not in config:
            return missing
        config = config[key]
    return config


def names_class(where: str) -> bool:
    return where in CLASSES or where.rpartition(".")[0] == "model.balancers"


def expand(value: Any, where: str = "") -> Any:
    """Dotted keys as nested ones. The arguments of the module's or the DataModule's class move up a level."""
    if where in ("model", "data") and isinstance(value, str):
        return {"class_path": value}
    if not isinstance(value, dict) or not (where in SECTIONS or names_class(where)):
        return value
    expanded: Layer = {}
    for key, inner in value.items():
        is_name = where == "model.balancers" and lookup(inner, "class_path") is not None
        ((key, inner),) = ({str(key): inner} if is_name else nest(str(key), inner)).items()
        if where in ("model", "data") and key == "init_args" and isinstance(inner, dict):
            unite(expanded, expand(inner, where))
        else:
            unite(expanded, {key: expand(inner, f"{where}.{key}".lstrip("."))})
    return expanded


def unite(base: Layer, more: Layer) -> None:
    """Join the spellings of one layer, such as `load: SwitchLoss` and `load.weight: 0.1`."""
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(base.get(key), str):
            base[key] = {"class_path": base[key]}
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            unite(base[key], value)
        elif key in base and base[key] != value:
            raise UserError(f"the setting {key} is given twice, as {base[key]!r} and {value!r}. Keep one")
        else:
            base[key] = copy.deepcopy(value)


def merged(layers: Iterable[Layer]) -> Layer:
    config: Layer = {}
    for layer in layers:
        merge(config, layer)
    return config


def merge(base: Layer, layer: Layer, path: str = "") -> None:
    for key, value in copy.deepcopy(layer).items():
        where = f"{path}{key}"
        if where.endswith("+"):
            base[key[:-1]] = as_list(base.get(key[:-1])) + as_list(value)
        elif names_class(where) or path == "model.balancers.":
            base[key] = merge_class(base.get(key), value)
        elif isinstance(value, dict) and where != "data.source" and (value or where != "model.balancers"):
            if not isinstance(base.get(key), dict):
                base[key] = {}
            merge(base[key], value, f"{where}.")
        else:
            base[key] = value


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None or isinstance(value, bool) else [value]


def merge_class(old: Any, new: Any) -> Any:
    """A bare name will do, `init_args` may be left out of a key, and another class starts afresh.

    Arguments without a class go to the last class of a list.
    """
    if isinstance(new, str) and new == lookup(old, "class_path"):
        return old
    if not isinstance(new, dict) or not isinstance(new.get("init_args") or {}, dict):
        return new
    if isinstance(old, list) and old and "class_path" not in new:
        return [*old[:-1], merge_class(old[-1], new)]
    old = {"class_path": old} if isinstance(old, str) else old if isinstance(old, dict) else {}
    is_same = "class_path" not in new or old.get("class_path") in (None, new["class_path"])
    spec = old if is_same else {}
    own = {key: new.pop(key) for key in ("class_path", "dict_kwargs") if key in new}
    arguments = new.pop("init_args", None) or {}
    merge(spec, own)
    return {**spec, "init_args": {**(spec.get("init_args") or {}), **arguments, **new}}
