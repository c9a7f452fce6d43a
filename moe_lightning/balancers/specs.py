"""From a config's {class_path, init_args} entries to balancers."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from moe_lightning.balancers import BUILT_IN_BALANCERS, AdaptiveL1, Balancer
from moe_lightning.balancers.base import suitable_layers
from moe_lightning.class_paths import construct, find_class
from moe_lightning.errors import UserError, require
from moe_lightning.model.architecture import Architecture, MoEConfig

# The balancers that a kind of routing needs in order to work: the name under `model.balancers`, the class,
# and its arguments.
IMPLIED: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {
    "TopPRouter": {"entropy": ("RouterEntropy", {"weight": 0.0001})},
    "ReLURouter": {"l1": ("AdaptiveL1", {}), "lift": ("AdaptiveLift", {})},
    "zero_experts": {"target": ("TargetBias", {})},
}


def with_implied(specs: Mapping[str, Any] | None, arch: Architecture) -> dict[str, Any]:
    """The balancers that act: `specs`, and those that the routing needs, unless they are there already.

    An implied balancer that was set to None keeps that entry, because without it the balancer would return.
    """
    specs = specs or {}
    if arch.moe is None:
        return {}
    acting = {name: spec for name, spec in specs.items() if spec is not None}
    implied: dict[str, tuple[str, dict[str, Any]]] = {}
    for moe in arch.moe_settings:
        implied |= IMPLIED.get("zero_experts" if moe.zero_experts else moe.router.class_path, {})
    for name, (class_path, arguments) in implied.items():
        given = specs.get(name, {})
        is_replaced = not isinstance(given, Mapping) or "class_path" in given
        if is_replaced:
            acting[name] = given
            continue
        has_another_name = any(_class_name(spec) == class_path for spec in acting.values())
        if given or not has_another_name:
            init_args = arguments | (given.get("init_args") or {})
            acting[name] = {**given, "class_path": class_path, "init_args": init_args}
    return acting


def _class_name(spec: object) -> object:
    if isinstance(spec, Balancer):
        return type(spec).__name__
    return spec.get("class_path") if isinstance(spec, Mapping) else spec


def complete_spec(name: str, spec: object) -> dict[str, Any]:
    """`spec` with its arguments checked against the class's annotations, and their defaults filled in."""
    where = f"model.balancers.{name}"
    if isinstance(spec, str):
        spec = {"class_path": spec}
    if not isinstance(spec, Mapping) or not isinstance(spec.get("class_path"), str):
        raise UserError(f"{where} needs a class_path, such as --{where}=SwitchLoss")
    if not isinstance(spec.get("init_args") or {}, Mapping):
        raise UserError(f"{where}.init_args must hold `key: value` arguments")
    cls = find_class(spec["class_path"], Balancer, BUILT_IN_BALANCERS)
    direct = {key: value for key, value in spec.items() if key not in ("class_path", "init_args")}
    given = {**(spec.get("init_args") or {}), **direct}
    _check_argument_names(where, cls, given)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(cls, fail_untyped=False)
    try:
        return {"class_path": spec["class_path"], "init_args": parser.parse_object(given).as_dict()}
    except ArgumentError as error:
        raise UserError(f"{where}: {' '.join(str(error).split())}") from error


def _check_argument_names(where: str, cls: type[Balancer], given: Mapping[str, Any]) -> None:
    known = inspect.signature(cls).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    unknown = [key for key in given if key not in known]
    if unknown and not takes_any:
        names = ", ".join(known) or "nothing"
        raise UserError(f"{where}: {cls.__name__} has no {unknown[0]!r}. It takes: {names}")


def describe_balancers(specs: Mapping[str, Any] | None) -> dict[str, dict[str, Any] | None]:
    """The entries as plain data, whether they are specs or balancers."""
    described: dict[str, dict[str, Any] | None] = {}
    for name, spec in (specs or {}).items():
        if spec is None:
            described[name] = None
        elif isinstance(spec, Balancer):
            described[name] = _describe_instance(spec)
        else:
            described[name] = complete_spec(name, spec)
    return described


def _describe_instance(balancer: Balancer) -> dict[str, Any]:
    """`init_args` is None unless the balancer keeps each argument as a plain attribute of the same name."""
    cls = type(balancer)
    is_built_in = BUILT_IN_BALANCERS.get(cls.__name__) is cls
    class_path = cls.__name__ if is_built_in else f"{cls.__module__}.{cls.__qualname__}"
    missing = object()
    values = {key: getattr(balancer, key, missing) for key in inspect.signature(cls).parameters}
    is_plain = all(isinstance(value, bool | int | float | str | None) for value in values.values())
    return {"class_path": class_path, "init_args": values if is_plain else None}


def build_balancers(specs: Mapping[str, object] | None, arch: Architecture) -> dict[str, Balancer]:
    """Entries may be balancers already. Those that are None are off, and a dense model ignores all."""
    balancers: dict[str, Balancer] = {}
    if arch.moe is None:
        return balancers
    for name, spec in (specs or {}).items():
        if isinstance(spec, Balancer):
            balancers[name] = spec
        elif spec is not None:
            spec = complete_spec(name, spec)
            cls = find_class(spec["class_path"], Balancer, BUILT_IN_BALANCERS)
            balancers[name] = construct(cls, init_args=spec["init_args"])
    for balancer in balancers.values():
        _check_layers(balancer, arch.moe_settings)
    return balancers


def _check_layers(balancer: Balancer, layers: Sequence[MoEConfig]) -> None:
    suitable = suitable_layers(balancer, layers)
    if not suitable:
        balancer.check(layers[0])  # raises with the reason
    targets = {layers[index].expected_experts for index in suitable}
    require(
        len(targets) <= 1 or not isinstance(balancer, AdaptiveL1),
        f"{type(balancer).__name__} has one weight for all its layers, so it needs one target. "
        "Give them the same target_experts in model.arch.moe.by_layer",
    )
