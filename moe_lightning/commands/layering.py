"""Merges config files and `--model.*` flags into one mapping, before jsonargparse checks it.

jsonargparse alone would replace a whole mapping where a second config changes one of its keys, and would
bring back an MoE with default settings for `moe.top_k=2` after `moe=null`.
"""

import copy
import glob
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from moe_lightning.errors import UserError
from moe_lightning.shipped import SHIPPED_CONFIGS, SHIPPED_STUDIES

LAYERED_FLAGS = ("model", "init_from", "run_dir")


@dataclass
class Arguments:
    """A command line, split. Flags win over files, and a later file over an earlier one."""

    files: list[Path] = field(default_factory=list)
    flags: list[dict[str, Any]] = field(default_factory=list)  # each as a nested mapping
    rest: list[str] = field(default_factory=list)  # for jsonargparse


def find_config(name: str) -> Path:
    for path in (Path(name).expanduser(), SHIPPED_CONFIGS / f"{name}.yaml", SHIPPED_CONFIGS / name):
        if path.exists() and not path.is_dir():
            return path
    if (Path(name) / "config.yaml").is_file():
        return Path(name) / "config.yaml"
    configs, studies = (
        sorted(path.stem for path in folder.glob("*.yaml")) for folder in (SHIPPED_CONFIGS, SHIPPED_STUDIES)
    )
    if name in studies:
        raise UserError(f"{name} is a study, not one run's config. Run it with: compare --config {name}")
    raise UserError(
        f"there is no config {name!r}. Name a YAML file, or one of: {', '.join(configs)}. "
        f"compare also takes a study: {', '.join(studies)}"
    )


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


def nest(dotted: str, value: Any) -> dict[str, Any]:
    first, _, rest = dotted.partition(".")
    return {first: nest(rest, value) if rest else value}


def expand(config: dict[Any, Any]) -> dict[str, Any]:
    """`a.b: 1` as `a: {b: 1}`."""
    expanded: dict[str, Any] = {}
    for key, value in config.items():
        merge(expanded, nest(str(key), value))
    return expanded


def read_config(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text, as a config must be") from error
    config = parse_yaml(text, str(path)) or {}
    if not isinstance(config, dict):
        raise UserError(f"{path} must hold settings as `key: value` lines")
    check_keys_differ(yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), path)
    config = expand(config)
    for key in ("source", "val_source", "tokenizer"):
        if isinstance(config.get("data"), dict) and key in config["data"]:
            config["data"][key] = locate(config["data"][key], path.parent)
    return config


def locate(source: Any, beside: Path = Path()) -> Any:
    """Local paths as absolute ones, looked for in the working folder and then `beside` their config."""
    if isinstance(source, list):
        return [locate(part, beside) for part in source]
    if isinstance(source, dict):
        mix = {}
        for name, entry in source.items():
            options = {"source": name, **(entry if isinstance(entry, dict) else {"weight": entry})}
            mix[name] = options | {
                key: locate(options[key], beside) for key in ("source", "val_source") if key in options
            }
        return mix
    if isinstance(source, str) and source not in ("", "python-stdlib", "char", "byte", "bpe"):
        for folder in (Path(), beside):
            if (folder / source).exists() or glob.glob(source, root_dir=folder, recursive=True):
                return str((folder / source).absolute())
    return source


def split_arguments(argv: list[str]) -> Arguments:
    arguments, words = Arguments(), iter(argv)
    for word in words:
        flag, equals, text = word.partition("=")
        name = flag.removeprefix("--") if flag.startswith("--") else ""
        if flag not in ("-c", "--config") and name.partition(".")[0] not in LAYERED_FLAGS:
            arguments.rest.append(word)
            continue
        value = text if equals else next(words, None)
        if value is None:
            raise UserError(f"{flag} needs a value")
        if flag in ("-c", "--config"):
            arguments.files.append(find_config(value))
        elif name in ("init_from", "run_dir"):
            arguments.flags.append({name: None if value == "null" else value})
        else:
            arguments.flags.append(nest(name, parse_yaml(value, flag)))
    return arguments


def merge(base: dict[str, Any], layer: dict[str, Any], path: str = "") -> None:
    for key, value in layer.items():
        where = f"{path}{key}"
        if path == "model.balancers.":
            base[key] = merge_balancer(base.get(key), value, where)
        elif isinstance(value, dict) and where != "data.source" and (value or where != "model.balancers"):
            if not isinstance(base.get(key), dict):
                base[key] = {}
            merge(base[key], value, f"{where}.")
        else:
            base[key] = copy.deepcopy(value)


def merge_balancer(old: Any, new: Any, where: str) -> Any:
    """A bare class name will do, `init_args` may be left out of a key, and another class starts afresh."""
    if new is None:
        return None
    if isinstance(new, str):
        new = {"class_path": new}
    if not isinstance(new, dict) or not isinstance(new.get("init_args") or {}, dict):
        raise UserError(f"{where} must be a class name, {{class_path, init_args}} or null, not {new!r}")
    old = old or {}
    class_path = new.get("class_path", old.get("class_path"))
    kept = old.get("init_args", {}) if old.get("class_path") in (None, class_path) else {}
    direct = {key: value for key, value in new.items() if key not in ("class_path", "init_args")}
    arguments = {**kept, **(new.get("init_args") or {}), **direct}
    return {**({"class_path": class_path} if class_path else {}), "init_args": arguments}


def lookup(config: Any, dotted: str, missing: Any = None) -> Any:
    for key in dotted.split("."):
        if not isinstance(config, dict) or key not in config:
            return missing
        config = config[key]
    return config
