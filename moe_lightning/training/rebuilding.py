"""What `LanguageModelModule.load_from_checkpoint` reads: a checkpoint, and the constructor's arguments."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch

from moe_lightning.balancers import BUILT_IN_BALANCERS
from moe_lightning.config.model import ModelConfig
from moe_lightning.errors import require
from moe_lightning.model.architecture import Architecture
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.checkpoint.files import find_checkpoint, read_contents
from moe_lightning.runs.loading import check_allowed, require_allowed


def open_checkpoint(source: Any, weights_only: bool | None, arch: Architecture | None) -> Checkpoint:
    """`source` is a run folder, a path or an open file."""
    if not isinstance(source, str | os.PathLike):
        contents = torch.load(source, map_location="cpu", weights_only=weights_only is not False)
        return Checkpoint("the checkpoint", contents, arch)
    path = find_checkpoint(os.fspath(source))
    if weights_only is False and path.is_file():
        return Checkpoint(path, torch.load(path, map_location="cpu", weights_only=False), arch)
    return Checkpoint(path, read_contents(path), arch)


def stored_arguments(
    cls: type, saved: Checkpoint, allow: Sequence[str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of `cls` as the checkpoint knows them, with `given` on top."""
    stored = dict(saved.contents.get("hyper_parameters", {}))
    config = saved.record.config
    if saved.training is not None:
        if config.module_class is not None:
            stored |= config.module_class.arguments
        for name, value in config.model.arguments().items():
            if saved.record.knows(f"model.{name}"):
                stored[name] = value
    stored["arch"] = saved.arch
    if "arch" not in given:
        check_allowed(saved.arch, allow)
    if "balancers" not in given:
        _check_balancers(stored.get("balancers") or {}, allow)
    accepted = _parameter_names(cls)
    return {name: value for name, value in stored.items() if name in accepted} | dict(given)


def _check_balancers(specs: Mapping[str, Any], allow: Sequence[str]) -> None:
    for name, spec in specs.items():
        if spec is None:
            continue
        require(
            spec["init_args"] is not None,
            f"the checkpoint does not hold the arguments of the balancer {name!r}. Pass balancers=",
        )
        if spec["class_path"] not in BUILT_IN_BALANCERS:
            require_allowed(f"balancer {name!r}", spec["class_path"], allow)


def _parameter_names(cls: type) -> set[str]:
    """Those that the constructor names, or that its **kwargs hand on to a base class or to ModelConfig."""
    names: set[str] = set()
    for base in cls.__mro__:
        if "__init__" not in vars(base):
            continue
        parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        names |= {each.name for each in parameters}
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            return names
    return names | {each.name for each in fields(ModelConfig)}
