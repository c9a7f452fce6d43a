"""The models that an MoE is measured against. Each keeps all of the MoE's other settings."""

from dataclasses import fields, replace
from typing import Any

from moe_lightning.config.run_config import RunConfig
from moe_lightning.errors import require
from moe_lightning.model.accounting import measure, skeleton
from moe_lightning.model.architecture import Architecture, MoEConfig, RouterConfig
from moe_lightning.model.part_settings import LookupConfig
from moe_lightning.model.routers import HashRouter
from moe_lightning.study.design.arms import Arm, ArmSize, total_twin

HASH_ROUTER = HashRouter.__name__


def lookup_twin(arch: Architecture) -> Architecture:
    """The dense twin, with a lookup table that brings it to as many parameters as the whole MoE.

    If the MoE has a table already, the twin's is of the same order, and has more rows.
    """
    require(arch.moe is not None, "a lookup twin takes an MoE's idle parameters, and this model is dense")
    twin = arch.dense_twin()
    idle_parameters = measure(arch).total_parameters - measure(twin).total_parameters
    rows = round(idle_parameters / arch.d_model)
    require(
        rows > 0 and any(moe.expected_experts < moe.num_experts for moe in arch.moe_settings),
        "this MoE has no idle parameters to make a lookup table of. Raise model.arch.moe.num_experts",
    )
    if arch.lookup is None:
        return replace(twin, lookup=LookupConfig(rows))
    return replace(twin, lookup=replace(arch.lookup, rows=arch.lookup.rows + rows))


def hash_twin(arch: Architecture) -> Architecture:
    """The same experts in each layer, of which a hash of the token chooses as many as the router does."""
    require(arch.moe is not None, "a hash twin keeps an MoE's experts, and this model is dense")
    layers = [under_hash(moe) for moe in arch.moe_settings]
    by_layer = {layer: changes(layers[0], moe) for layer, moe in zip(arch.moe_layers, layers, strict=True)}
    twin = replace(arch, moe=replace(layers[0], by_layer=by_layer))
    if twin.own_classes:
        require(
            all(isinstance(router, HashRouter) for router in skeleton(twin).routers()),
            "a class in model.arch.parts brings its own router, so a hash cannot take its place. "
            "Name the router in model.arch.moe.router.class_path",
        )
    return twin


def under_hash(moe: MoEConfig) -> MoEConfig:
    """Of the router's settings, only `scale` acts on a hash."""
    experts = moe.expected_experts
    require(
        experts == round(experts),
        f"a hash gives every token a whole number of experts, and this MoE's tokens take {experts:.3g}. "
        "Set model.arch.moe.target_experts to a whole number",
    )
    router = RouterConfig(HASH_ROUTER, scale=moe.router.scale)
    return replace(moe, top_k=round(experts), zero_experts=0, target_experts=None, router=router)


def changes(first: MoEConfig, layer: MoEConfig) -> dict[str, Any]:
    """The entry of `by_layer` that makes one hashed layer's settings into another's."""
    names = [each.name for each in fields(MoEConfig) if each.name != "router"]
    changed = {name: getattr(layer, name) for name in names if getattr(layer, name) != getattr(first, name)}
    if layer.router.scale != first.router.scale:
        changed["router"] = {"scale": layer.router.scale}
    return changed


def routes_by_hash(arch: Architecture) -> bool:
    return {moe.router.class_path for moe in arch.moe_settings} == {HASH_ROUTER}


TWINS = {"active": Architecture.dense_twin, "total": total_twin, "lookup": lookup_twin, "hash": hash_twin}


def twin_config(config: RunConfig, twin: str | None) -> RunConfig:
    """The config of that kind of twin, or `config` itself for None. No twin has balancers."""
    if twin is None:
        return config
    require(
        config.init_from is None,
        f"a {'hash' if twin == 'hash' else 'dense'} twin cannot start from an MoE's weights. "
        "Drop init_from, or write a study file without that twin",
    )
    config = config.with_model(arch=TWINS[twin](config.arch), balancers={})
    if twin in ("lookup", "hash"):  # so that trials which differ only in the router's rate train once
        config = config.with_optim(router_lr=None)
    return config


def total_to_match(moe: Architecture, twin: str | None) -> int | None:
    """The MoE's total parameters, if that kind of twin is to have as many."""
    return measure(moe).total_parameters if twin in ("total", "lookup") else None


def as_twin(arm: Arm) -> Arm:
    """An arm that holds an MoE, with the twin in its place that its definition asks for."""
    twin = arm.definition.twin
    config = twin_config(arm.config, twin)
    matched_total = total_to_match(arm.arch, twin)
    return replace(arm, config=config, size=ArmSize.of(config.arch), matched_total=matched_total)
