"""A balancer's state: those of its attributes that training has changed."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from moe_lightning.balancers.base import Balancer
from moe_lightning.errors import UserError, warn

INITIAL = "_initial_attributes"
KEEP_PLAIN = "Keep a balancer's state in numbers, tensors, lists and dicts"


def is_storable(value: object) -> bool:
    if isinstance(value, dict):
        return type(value) is dict and all(is_storable(item) for item in value.items())
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and all(is_storable(item) for item in value)
    return value is None or type(value) in (bool, int, float, str, Tensor)


def as_text(value: object) -> str:
    """A text that is the same for equal values, whatever device their tensors are on."""
    return repr(tree_map_only(Tensor, Tensor.tolist, value))


def remember_initial(balancer: Balancer) -> None:
    if INITIAL not in vars(balancer):
        setattr(balancer, INITIAL, {key: as_text(value) for key, value in vars(balancer).items()})


def state_of(balancer: Balancer) -> dict[str, Any]:
    """Each changed attribute, with the value that it started from."""
    initial = getattr(balancer, INITIAL)
    changed = {}
    lost = []
    for key, value in vars(balancer).items():
        if key in (INITIAL, "moe") or as_text(value) == initial.get(key):
            continue
        if is_storable(value):
            detached = tree_map_only(Tensor, Tensor.detach, value)
            changed[key] = (initial.get(key), copy.deepcopy(detached))
        else:
            lost.append(key)
            warn(
                f"{type(balancer).__name__}.{key} changes in training, but a checkpoint cannot hold it, so "
                f"this run cannot be continued. {KEEP_PLAIN}"
            )
    if not changed and not lost:
        return {}
    state = {"class": type(balancer).__name__, "changed": changed}
    return state | {"lost": lost} if lost else state


def restore(balancer: Balancer, state: Mapping[str, Any], device: torch.device) -> None:
    """Restore each attribute, unless it now starts from another value: a changed setting must act."""
    if state["class"] != type(balancer).__name__:
        return
    if state.get("lost"):
        raise UserError(
            f"the checkpoint could not hold {state['class']}.{state['lost'][0]}, so a continued run would "
            f"differ. {KEEP_PLAIN}, and start from its weights with --init_from"
        )
    initial = getattr(balancer, INITIAL)
    for key, (start, value) in state["changed"].items():
        if start == initial.get(key):
            on_device = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), value)
            setattr(balancer, key, on_device)
