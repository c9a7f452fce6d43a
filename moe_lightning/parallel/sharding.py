"""Shards a model over processes: FSDP2 for all of it, or for all but the experts."""

import warnings
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from moe_lightning.errors import UserError
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.feedforward import Experts
from moe_lightning.model.transformer import CausalLM, build_parts
from moe_lightning.parallel.experts import STACKS, AllToAllDispatch, check_spreadable
from moe_lightning.parallel.units import float32_parts, sharing_groups
from moe_lightning.shards import local, local_rows

# Under autocast alone, every block would keep a whole bfloat16 copy of its weights for the backward pass.
# The inputs are not cast, so the sum of the branches stays in float32, as it does without sharding.
GATHER_IN_BFLOAT16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


def build_sharded(
    arch: Architecture,
    backend: str,
    seed: int,
    device: torch.device,
    dtype: torch.dtype,
    expert_group: int | None,
    is_mixed: bool = False,
) -> CausalLM:
    """The model, sharded while it is still on the meta device, then filled one block at a time.

    With `expert_group`, the processes form groups of that size, and each group splits the experts.
    `is_mixed` makes it compute in bfloat16, with weights that are stored in float32.
    """
    model = skeleton(arch, backend).to(dtype)
    world = dist.get_world_size()
    experts = set() if expert_group is None else _shard_experts(model, device, expert_group)
    mesh = init_device_mesh(device.type, (world,))
    _shard_blocks(model, mesh, experts, is_mixed)
    # The lookup table stays whole. Gathering it for every step would cost more the larger it is.
    table = set() if arch.lookup is None else set(model.lookup.parameters())
    fully_shard(model, mesh=mesh, ignored_params=experts | table)
    model.to_empty(device=device)
    if is_mixed:  # a callback calls the model outside Lightning's autocast, and still meets bfloat16 weights
        autocast = torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
        model.forward = autocast(model.forward)  # type: ignore[method-assign]
    _fill(model, seed, is_expert_parallel=expert_group is not None)
    return model


@torch.no_grad()
def _fill(model: CausalLM, seed: int, is_expert_parallel: bool) -> None:
    """Give this process's rows their initial values. A shared weight goes by its first name."""
    unfilled = dict([*model.named_parameters(), *model.named_buffers()])
    for prefix, part in build_parts(model.arch, seed):
        for module in part.modules():
            if is_expert_parallel and isinstance(module, Experts):
                check_spreadable(module)
        for name, value in [*part.named_parameters(prefix), *part.named_buffers(prefix)]:
            if name in unfilled:
                target = unfilled.pop(name)
                local(target).copy_(value[local_rows(target)] if target.ndim else value)
    if unfilled:
        raise UserError(
            f"{next(iter(unfilled))} is made by no constructor, so a sharded model cannot initialise it. "
            "Let tie_weights only share what earlier blocks have, or use ddp"
        )


def _shard_blocks(model: CausalLM, mesh: DeviceMesh, ignored: set[nn.Parameter], is_mixed: bool) -> None:
    groups = sharing_groups(model.blocks)
    if not is_mixed:
        for blocks in groups:
            fully_shard(blocks, mesh=mesh, ignored_params=ignored)
        return
    # A routing may hold views, and FSDP warns against changing those in place. Nothing does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    previous: list[nn.Module] = []
    for blocks in groups:
        exact_parts = sharing_groups(float32_parts(blocks))
        for parts in exact_parts:
            fully_shard(parts, mesh=mesh)
        fully_shard(blocks, mesh=mesh, ignored_params=ignored, mp_policy=GATHER_IN_BFLOAT16)
        # By default the backward pass fetches one unit ahead, which would be the router and not a block.
        ahead = [parts[0] for parts in exact_parts] + previous
        cast(FSDPModule, blocks[0]).set_modules_to_backward_prefetch(cast(list[FSDPModule], ahead))
        previous = blocks[:1]


def _shard_experts(model: CausalLM, device: torch.device, group_size: int) -> set[nn.Parameter]:
    """Leave each process its slice of every stack of experts. Returns those parameters."""
    groups = dist.get_world_size() // group_size
    mesh = init_device_mesh(device.type, (groups, group_size), mesh_dim_names=("data", "expert"))
    sharded: dict[nn.Parameter, nn.Parameter] = {}  # layers may share a stack
    for layer in model.moe_layers():
        layer.dispatch = AllToAllDispatch(mesh.get_group("expert"))
        for name, stack in list(layer.experts.named_parameters(recurse=False)):
            if name not in STACKS or isinstance(stack, DTensor):
                continue
            if stack not in sharded:
                own_slice = stack.new_empty(len(stack) // group_size, *stack.shape[1:])
                sharded[stack] = nn.Parameter(DTensor.from_local(own_slice, mesh, [Replicate(), Shard(0)]))
            layer.experts.register_parameter(name, sharded[stack])
    return set(sharded.values())


def average_expert_gradients(model: CausalLM) -> None:
    """Make the experts' gradients means over all processes, as the other gradients are already.

    After the backward pass, each is a sum over the processes of its own group.
    """
    layers = [layer for layer in model.moe_layers() if isinstance(layer.dispatch, AllToAllDispatch)]
    for stack in dict.fromkeys(stack for layer in layers for stack in layer.experts.parameters()):
        if not stack.requires_grad:
            continue
        mesh = cast(DTensor, stack).device_mesh
        grad = local(stack.grad)
        if mesh["data"].size() > 1:
            dist.all_reduce(grad, group=mesh.get_group("data"))
        grad.div_(dist.get_world_size())
