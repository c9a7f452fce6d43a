"""Parameters and FLOPs of a model, counted from its real modules without allocating them."""

import copy
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from moe_lightning.model.architecture import TWIN_TOLERANCE, Architecture
from moe_lightning.model.parts import own_classes_in
from moe_lightning.model.transformer import CausalLM
from moe_lightning.model.work import Work, built_in_work, traced_work

# A measured number of experts per token: one for each MoE layer, or their mean. None takes the planned ones.
ExpertsPerToken = Sequence[float] | float | None


class Size(NamedTuple):
    total_parameters: int  # a shared weight counts once
    active_parameters: int  # the total less the experts that a token skips and the rows it does not read
    expert_parameters: int  # all routed experts
    flops_per_token: int  # forward and backward
    uncounted: tuple[str, ...] = ()  # a sentence for each thing that these figures could not take in


def skeleton(arch: Architecture, backend: str = "auto") -> CausalLM:
    """The model on the meta device: every shape, no storage."""
    try:
        with torch.device("meta"):
            return CausalLM(arch, backend, seed=0)
    except (RuntimeError, TypeError):
        if not arch.own_classes:
            raise
    return _without_storage(CausalLM(arch, backend, seed=0))  # a constructor of the user's needs values


def measure(arch: Architecture, experts_per_token: ExpertsPerToken = None) -> Size:
    """Count the parameters and FLOPs. This imports the classes that `arch` names.

    FLOPs are 6 for each matrix weight that a token meets, plus attention over a full context, as in PaLM
    (Chowdhery et al. 2022, appendix B).
    """
    model = skeleton(arch)
    visited = _visited_experts(arch, experts_per_token)
    return _size(model, traced_work(model, visited) if arch.own_classes else built_in_work(model, visited))


def measure_model(model: CausalLM, experts_per_token: ExpertsPerToken = None) -> Size:
    """The same for a model that exists, and may have been changed since it was built."""
    model = getattr(model, "_orig_mod", model)  # torch.compile may have wrapped it
    if _outline(model) == _outline(skeleton(model.arch)):
        return measure(model.arch, experts_per_token)
    visited = _visited_experts(model.arch, experts_per_token)
    try:
        shapes = _without_storage(model)
    except (AssertionError, RuntimeError, TypeError):  # FSDP refuses, and so does an open file or a lock
        reason = "it was changed after it was built, and cannot be copied"
        return _size(model, built_in_work(model, visited).without_own_modules(reason))
    for module in shapes.modules():  # a hook may belong to a callback, and must not see this pass
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()
    return _size(shapes, traced_work(shapes, visited))


def twin_mismatch(arch: Architecture) -> str | None:
    """A sentence, if `arch` and its dense twin differ in active parameters by more than the tolerance."""
    ours = measure(arch).active_parameters
    twin = measure(arch.dense_twin()).active_parameters
    if abs(ours - twin) <= TWIN_TOLERANCE * ours:
        return None
    cause = "routers and the rounding of widths make the difference"
    if arch.parts.block or arch.parts.moe or arch.parts.experts:
        cause = "its width is worked out for the built-in parts. To match yours, set its d_ff"
    return (
        f"the dense twin has {twin:,} active parameters against the MoE's {ours:,} ({twin / ours - 1:+.1%}): "
        f"{cause}"
    )


def _size(model: CausalLM, work: Work) -> Size:
    total = sum(weight.numel() for weight in model.parameters())
    unused = sum(max(0.0, weight.numel() - used) for weight, used in work.partly_used.items())
    experts = {weight for layer in model.moe_layers() for weight in layer.experts.parameters()}
    return Size(
        total_parameters=total,
        active_parameters=total - round(unused),
        expert_parameters=sum(weight.numel() for weight in experts),
        flops_per_token=6 * round(work.multiplications),
        uncounted=work.uncounted,
    )


def _visited_experts(arch: Architecture, measured: ExpertsPerToken) -> list[float]:
    """For each MoE layer, the mean number of routed experts that a token visits."""
    planned = [moe.expected_experts for moe in arch.moe_settings]
    if measured is None or not planned:
        return planned
    if isinstance(measured, Sequence):
        return list(measured)
    mean = statistics.fmean(planned)
    return [measured * (each / mean) for each in planned]


def _outline(model: CausalLM) -> tuple[object, ...]:
    """What tells a changed model from the one that its architecture builds."""
    modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    return modules, shapes, own_classes_in(model)


def _without_storage(model: CausalLM) -> CausalLM:
    """A copy on the meta device, in which shared weights are still shared."""
    replacements: dict[int, Any] = {}
    for weight in model.parameters():
        shape = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        replacements[id(weight)] = nn.Parameter(shape, weight.requires_grad)
    for buffer in model.buffers():
        replacements[id(buffer)] = torch.empty(buffer.shape, dtype=buffer.dtype, device="meta")
    return copy.deepcopy(model, replacements)
