"""Parameters and FLOPs of an architecture, counted without allocating it."""

from typing import NamedTuple

import torch

from moe_lightning.model.architecture import TWIN_TOLERANCE, Architecture
from moe_lightning.model.transformer import CausalLM


class Size(NamedTuple):
    total_parameters: int
    active_parameters: int  # the total less the experts that a token does not visit
    expert_parameters: int  # all routed experts
    flops_per_token: int  # forward and backward


def skeleton(arch: Architecture, backend: str = "auto") -> CausalLM:
    """The model on the meta device: every shape, no storage."""
    with torch.device("meta"):
        return CausalLM(arch, backend, seed=0)


def measure(arch: Architecture, experts_per_token: float | None = None) -> Size:
    """Count the parameters and FLOPs. `experts_per_token` is a measured mean, to use for the planned one.

    FLOPs are 6 for each matrix weight that a token meets, plus attention over a full context, as in PaLM
    (Chowdhery et al. 2022, appendix B).
    """
    model = skeleton(arch)
    total = sum(parameter.numel() for parameter in model.parameters())
    experts = [layer.experts for layer in model.moe_layers()]
    routed = sum(parameter.numel() for stack in experts for parameter in stack.parameters())
    matrices = model.head_weight.numel()
    for name, parameter in model.blocks.named_parameters():
        is_stacked_bias = ".experts.b_" in name
        if parameter.ndim >= 2 and not is_stacked_bias:
            matrices += parameter.numel()
    unvisited = 0
    if arch.moe is not None:
        visited = arch.moe.expected_experts if experts_per_token is None else experts_per_token
        idle = arch.moe.num_experts - visited
        unvisited = round(routed // arch.moe.num_experts * idle)
        matrices_per_expert = sum(stack.w_in[0].numel() + stack.w_out[0].numel() for stack in experts)
        matrices -= round(idle * matrices_per_expert)
    attention = 12 * arch.n_layers * arch.n_heads * arch.d_head * arch.context_length
    return Size(total, total - unvisited, routed, 6 * matrices + attention)


def twin_mismatch(arch: Architecture) -> str | None:
    """A sentence, if `arch` and its dense twin differ in active parameters by more than the tolerance."""
    ours = measure(arch).active_parameters
    twin = measure(arch.dense_twin()).active_parameters
    if abs(ours - twin) <= TWIN_TOLERANCE * ours:
        return None
    return (
        f"the dense twin has {twin:,} active parameters against the MoE's {ours:,} ({twin / ours - 1:+.1%}): "
        "routers and the rounding of widths make the difference"
    )
