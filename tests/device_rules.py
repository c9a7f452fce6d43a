"""Which arguments of an operator CUDA lets stay on the CPU, after torch's own checks.

torch generates a check for every operator that native_functions.yaml does not mark `device_check: NoCheck`:
all tensors, scalars too, must be on one device. An operator with that mark checks for itself, and the tables
below say how. They refuse whatever they leave out, so they err on the strict side.
"""

import functools
from pathlib import Path

import torch
import torchgen
import yaml
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
NATIVE_FUNCTIONS = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"

ANY_DEVICES = {aten.copy_, aten.is_same_size, aten.is_set_to}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # these take CPU indices
# TensorIterator lets one input of a binary operator be a CPU scalar. These are binary, but not `pointwise`.
UNTAGGED_BINARY = {aten.rsub, aten.floor_divide, aten.floor_divide_}
UNTAGGED_BINARY |= {aten.eq_, aten.ne_, aten.lt_, aten.le_, aten.gt_, aten.ge_}
# The other operators that take a CPU scalar, and as which arguments.
SCALAR_ARGUMENTS = {
    aten.clamp: (),
    aten.clamp_: (),
    aten.where: ("self", "other"),
    aten.addcmul: ("tensor2",),
    aten.addcmul_: ("tensor2",),
    **dict.fromkeys([aten.lerp, aten.lerp_], ("weight",)),
    **dict.fromkeys([aten.fill_, aten.masked_fill, aten.masked_fill_], ("value",)),
    **dict.fromkeys([aten.index_fill, aten.index_fill_], ("value",)),
    **dict.fromkeys(INDEXING, ("values",)),
    **dict.fromkeys([aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_], ("lr",)),
    **dict.fromkeys([aten._foreach_add_, aten._foreach_mul_, aten._foreach_div_], ("other",)),
    **dict.fromkeys([aten._foreach_add, aten._foreach_mul, aten._foreach_div], ("other",)),
}


@functools.cache
def unchecked_operators():
    """Names such as "aten::add.Tensor"."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    entries = yaml.load(NATIVE_FUNCTIONS.read_text(encoding="utf-8"), loader)
    unchecked = [entry["func"] for entry in entries if entry.get("device_check") == "NoCheck"]
    return {f"aten::{schema.partition('(')[0]}" for schema in unchecked}


def named_tensors(operator, args, kwargs):
    """Each tensor with its argument in the operator's schema."""
    for index, argument in enumerate(operator._schema.arguments):
        value = args[index] if index < len(args) else kwargs.get(argument.name)
        for leaf in tree_leaves(value):
            if isinstance(leaf, torch.Tensor):
                yield argument, leaf


def is_written(argument):
    return argument.alias_info is not None and argument.alias_info.is_write


def may_be_on_the_cpu(operator, argument, tensor, inputs):
    """`inputs` counts the operator's tensors, without any `out`."""
    kind = operator.overloadpacket
    if operator.name() not in unchecked_operators():
        return False
    if kind in INDEXING and argument.name == "indices":
        return True
    if tensor.ndim or is_written(argument):
        return False
    if kind in SCALAR_ARGUMENTS:
        return argument.name in SCALAR_ARGUMENTS[kind]
    return inputs == 2 and (torch.Tag.pointwise in operator.tags or kind in UNTAGGED_BINARY)


def check_devices(operator, args, kwargs):
    """Raise as CUDA would if the operator has tensors on the CPU beside those on another device."""
    if operator.namespace != "aten" or operator.overloadpacket in ANY_DEVICES:
        return
    tensors = list(named_tensors(operator, args, kwargs))
    on_cpu = [(argument, tensor) for argument, tensor in tensors if tensor.is_cpu]
    if len(on_cpu) == len(tensors):
        return
    inputs = sum(not argument.is_out for argument, _ in tensors)
    for argument, tensor in on_cpu:
        if not may_be_on_the_cpu(operator, argument, tensor, inputs):
            raise RuntimeError(f"{operator} got tensors on two devices: `{argument.name}` is on the CPU")
