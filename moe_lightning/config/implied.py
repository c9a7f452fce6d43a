"""What a command line implies beyond a plain merge: default balancers, `init_from` and the dense twin."""

import copy
from typing import Any, NamedTuple

from moe_lightning.config.arguments import Arguments
from moe_lightning.config.layers import BALANCERS, BY_LAYER, PARTS, UNSET, Layer, is_set, lookup, merge
from moe_lightning.config.model import DEFAULT_BALANCERS
from moe_lightning.config.parser import Parser, check_section
from moe_lightning.errors import UserError
from moe_lightning.model.architecture import Architecture, MoEConfig, RouterConfig, read_by_layer
from moe_lightning.model.part_settings import MOE_PARTS, LookupConfig, PartsConfig

MOE = "model.arch.moe"
LOOKUP = "model.arch.lookup"


class Merged(NamedTuple):
    values: Layer
    twin_of: Architecture | None  # the MoE, if `moe=null` has made this its dense twin


def merge_layers(arguments: Arguments, start_arch: Architecture | None) -> Merged:
    """`start_arch` is the architecture of the run that `init_from` names."""
    layers = arguments.layers
    first_flag = len(arguments.files)
    values = copy.deepcopy(arguments.kept)
    if not any(is_set(layer, BALANCERS) for layer in layers[:first_flag]):
        merge(values, {"model": {"balancers": DEFAULT_BALANCERS}})

    # init_from's architecture replaces that of earlier files. Flags apply on top, wherever they stand.
    start_index = min(last_to_set(layers, "init_from"), first_flag)
    removed_moe = None
    removed_parts: Layer = {}
    for index, layer in enumerate(layers):
        if start_arch is not None and index == start_index:
            merge(values, {"model": {"arch": None}})
            values["model"]["arch"] = start_arch.to_dict()
        before = lookup(values, MOE, UNSET)
        given = lookup(layer, MOE, UNSET)
        if before is None and isinstance(given, dict) and "num_experts" not in given:
            raise UserError(
                f"{MOE}.{next(iter(given), 'top_k')} is set after {MOE}=null. "
                f"Drop one of them, or set {MOE}.num_experts first to make it an MoE"
            )
        if given is None and isinstance(before, dict):
            removed_moe = before
        if given is None:
            removed_parts |= _take_moe_parts(values)
        merge(values, layer)

    is_twin = removed_moe is not None and lookup(values, MOE) is None
    has_own_width = last_to_set(layers, "model.arch.d_ff") >= min(first_flag, last_to_set(layers, MOE))
    if not is_twin or has_own_width:
        return Merged(values, None)
    parts = (lookup(values, PARTS) or {}) | removed_parts
    moe_arch = check_architecture({**values["model"]["arch"], "moe": removed_moe, "parts": parts})
    values["model"]["arch"]["d_ff"] = moe_arch.dense_twin().d_ff
    return Merged(values, moe_arch)


def _take_moe_parts(values: Layer) -> Layer:
    """Remove the parts that a dense model has no place for, and return them."""
    parts = lookup(values, PARTS)
    if not isinstance(parts, dict):
        return {}
    return {name: parts.pop(name) for name in MOE_PARTS if name in parts}


def last_to_set(layers: list[Layer], key: str) -> int:
    """The index of the last layer that sets `key`, or -1."""
    return max((index for index, layer in enumerate(layers) if is_set(layer, key)), default=-1)


def add_architecture(parser: Parser) -> None:
    """Level by level: jsonargparse neither lists nor merges the fields of a dataclass that may be null."""
    parser.add_class_arguments(Architecture, "model.arch", skip={"moe", "lookup", "parts"}, instantiate=False)
    parser.add_class_arguments(MoEConfig, MOE, skip={"router"}, instantiate=False)
    parser.add_class_arguments(RouterConfig, f"{MOE}.router", instantiate=False)
    parser.add_class_arguments(LookupConfig, LOOKUP, instantiate=False)
    parser.add_class_arguments(PartsConfig, PARTS, instantiate=False)


def check_architecture(values: Any) -> Architecture:
    """The user's classes stay out of jsonargparse's hands, which would import and build them."""
    arch = check_section(Architecture, "model.arch", values, "moe", "lookup", "parts")
    if arch.get("moe", {}) is not None:
        moe = _check_moe(MOE, arch.get("moe", {}))
        by_layer = read_by_layer(moe.get("by_layer"))
        moe["by_layer"] = {
            layer: _only_given(_check_moe(f"{BY_LAYER}.{layer}", given), given)
            for layer, given in by_layer.items()
        }
        arch["moe"] = moe
    if arch.get("lookup") is not None:
        arch["lookup"] = check_section(LookupConfig, LOOKUP, arch["lookup"])
    return Architecture.from_dict(arch)


def _check_moe(where: str, given: Any) -> Layer:
    if isinstance(lookup(given, "num_experts"), list):
        raise UserError(
            f"{where}.num_experts takes one number. For one layer, set --{BY_LAYER}.1.num_experts=16"
        )
    moe = check_section(MoEConfig, where, given, "router", "by_layer")
    router = moe.get("router", {})
    moe["router"] = check_section(RouterConfig, f"{where}.router", router, "class_path", "init_args")
    return moe


def _only_given(checked: Layer, given: Layer) -> Layer:
    """One layer's settings without the defaults, since for those it follows the other layers."""
    return {key: _only_given(checked[key], given[key]) if key == "router" else checked[key] for key in given}
