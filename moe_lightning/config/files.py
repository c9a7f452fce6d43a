"""Finds a config file and reads its YAML."""

from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from moe_lightning.config.layers import Layer, expand
from moe_lightning.errors import UserError
from moe_lightning.shipped import SHIPPED_CONFIGS, SHIPPED_STUDIES


def find_config(name: str, studies: bool = False) -> Path:
    """`name` is a file, a shipped config or a run folder. With `studies` it may be a shipped study too."""
    candidates = [Path(name).expanduser(), SHIPPED_CONFIGS / f"{name}.yaml", SHIPPED_CONFIGS / name]
    if studies:
        candidates.append(SHIPPED_STUDIES / f"{name}.yaml")
    candidates.append(Path(name).expanduser() / "config.yaml")
    for path in candidates:
        if path.exists() and not path.is_dir():
            return path
    if name in _names_in(SHIPPED_STUDIES):
        raise UserError(f"{name} is a study, not one run's config. Run it with: compare --config {name}")
    configs = ", ".join(_names_in(SHIPPED_CONFIGS))
    others = "compare also takes a study"
    if studies:
        others = f"Or a study: {', '.join(_names_in(SHIPPED_STUDIES))}"
    raise UserError(f"there is no config {name!r}. Name a YAML file, or one of: {configs}. {others}")


def _names_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text, as a config must be") from error


def parse_config(text: str, path: Path) -> Layer:
    values = parse_yaml(text, str(path))
    if not values:
        raise UserError(f"{path} holds no settings. Save them in it, or leave out --config")
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold settings as `key: value` lines")
    _check_keys_differ(yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), path)
    return expand(values)


def parse_yaml(text: str, where: str) -> Any:
    try:
        return get_loader("yaml")(text)  # unlike PyYAML's own, it reads 1e-3 as a number
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split()).replace('in "<unicode string>",', "at")
        raise UserError(f"{where} is not valid YAML: {reason}") from error


def _check_keys_differ(node: yaml.Node | None, path: Path) -> None:
    """PyYAML keeps the last of two equal keys in silence, and so would drop a section or an arm."""
    if not isinstance(node, yaml.MappingNode):
        return
    lines: dict[str, int] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if key.value in lines:
            raise UserError(
                f"{path} has {key.value!r} twice, in lines {lines[key.value]} and {line}. Keep one"
            )
        lines[key.value] = line
        _check_keys_differ(value, path)
