"""The rules by which layers of settings combine: default balancers, `init_from` and the dense twin."""

import copy
from typing import Any

from moe_lightning.commands.layering import Arguments, locate, lookup, merge, read_config
from moe_lightning.commands.parsing import Parser
from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture, MoEConfig, RouterConfig
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.folder import RunFolder
from moe_lightning.training.module import DEFAULT_BALANCERS

UNSET = object()


def merge_layers(arguments: Arguments) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The merged config, and if `moe=null` made it a dense twin, the MoE's architecture."""
    files = [read_config(path) for path in arguments.files]
    for file in files:
        forget_replaced_source(file, arguments.rest)
    layers = files + arguments.flags
    merged: dict[str, Any] = {}
    if all(lookup(layer, "model.balancers", UNSET) is UNSET for layer in files):
        merged["model"] = {"balancers": copy.deepcopy(DEFAULT_BALANCERS)}

    def last(key: str) -> int:
        return max(
            (i for i, layer in enumerate(layers) if lookup(layer, key, UNSET) is not UNSET), default=-1
        )

    # init_from's architecture replaces that of earlier files. Flags apply on top, wherever they stand.
    start = min(last("init_from"), len(files))
    source = layers[last("init_from")]["init_from"] if start >= 0 else None
    run_dir = layers[last("run_dir")]["run_dir"] if last("run_dir") >= 0 else None
    if source is not None and run_dir is not None and RunFolder(str(run_dir)).has_checkpoint:
        source = run_dir  # a continued run no longer needs the one that it started from
    dense_by = None
    for index, layer in enumerate(layers):
        if index == start and source is not None:
            merge(merged, {"model": {"arch": None}})
            merged["model"]["arch"] = Checkpoint(str(source)).arch.to_dict()
        moe, before = lookup(layer, "model.arch.moe", UNSET), lookup(merged, "model.arch.moe", UNSET)
        if isinstance(moe, dict) and before is None and "num_experts" not in moe:
            raise UserError(
                f"model.arch.moe.{next(iter(moe), 'top_k')} is set after model.arch.moe=null. "
                "Drop one of them, or set model.arch.moe.num_experts first to make it an MoE"
            )
        if moe is None and isinstance(before, dict):
            dense_by = before
        merge(merged, layer)
    sets_width = last("model.arch.d_ff") >= min(len(files), last("model.arch.moe"))
    if dense_by is None or merged["model"]["arch"]["moe"] is not None or sets_width:
        return merged, None
    moe_arch = check_architecture({**merged["model"]["arch"], "moe": dense_by})
    merged["model"]["arch"]["d_ff"] = moe_arch.dense_twin().d_ff
    return merged, moe_arch.to_dict()


def forget_replaced_source(file: dict[str, Any], flags: list[str]) -> None:
    """A Hub data set's subset and splits mean nothing to the source that a flag puts in its place."""
    own, given = lookup(file, "data.source"), None
    for word, following in zip(flags, [*flags[1:], None], strict=False):
        if word.partition("=")[0] == "--data.source":
            given = word.partition("=")[2] or following
    if own is not None and given is not None and locate(given) != own:
        for key in ("subset", "split", "val_split", "revision"):
            file["data"].pop(key, None)


def add_architecture(parser: Parser) -> None:
    """Level by level: jsonargparse neither lists nor merges the fields of a dataclass that may be null."""
    parser.add_class_arguments(Architecture, "model.arch", skip={"moe"}, instantiate=False)
    parser.add_class_arguments(MoEConfig, "model.arch.moe", skip={"router"}, instantiate=False)
    parser.add_class_arguments(RouterConfig, "model.arch.moe.router", instantiate=False)


def check_architecture(values: Any) -> Architecture:
    """Refuses unknown keys and wrong types by name."""

    def check(cls: type, where: str, given: Any, *unchecked: str) -> dict[str, Any]:
        if not isinstance(given, dict):
            raise UserError(f"{where} must hold `key: value` settings, not {given!r}")
        parser = Parser()
        parser.add_class_arguments(cls, where, skip=set(unchecked), instantiate=False)
        flags = {f"{where}.{key}": value for key, value in given.items() if key not in unchecked}
        return given | parser.parse_object(flags)[where].as_dict()

    arch = check(Architecture, "model.arch", values, "moe")
    if arch.get("moe", {}) is not None:
        moe = arch["moe"] = check(MoEConfig, "model.arch.moe", arch.get("moe", {}), "router")
        where = "model.arch.moe.router"
        moe["router"] = check(RouterConfig, where, moe.get("router", {}), "class_path", "init_args")
    return Architecture.from_dict(arch)
