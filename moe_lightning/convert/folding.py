"""Rewrites that keep a model's logits and remove a setting that transformers lacks.

Each changes the entries of a state dict, never its tensors, and returns the architecture that now fits it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moe_lightning.model.architecture import Architecture, MoEConfig

State = dict[str, Tensor]


def fold_attention_scale(arch: Architecture, state: State) -> Architecture:
    """Scale the queries instead of the attention logits."""
    if arch.attention_scale == "head_dim":
        return arch
    # A norm on the queries would undo a scale that came before it.
    suffixes = (".q_norm.weight",) if arch.qk_norm else (".qkv.weight", ".qkv.bias")
    query_rows = arch.n_heads * arch.d_head
    factor = (arch.d_head / arch.d_model) ** 0.5
    for name in state:
        if name.endswith(suffixes):
            state[name] = state[name].clone()
            state[name][:query_rows] *= factor
    return replace(arch, attention_scale="head_dim")


def fold_temperature(arch: Architecture, state: State) -> Architecture:
    """Scale the routers' weights instead of their logits."""
    if arch.moe is None or arch.moe.router.temperature == 1:
        return arch
    _scale(state, ".router.weight", 1 / arch.moe.router.temperature)
    return replace(arch, moe=replace(arch.moe, router=replace(arch.moe.router, temperature=1.0)))


def fold_router_scale(arch: Architecture, state: State) -> Architecture:
    """Scale the experts' outputs instead of the weights that combine them."""
    if arch.moe is None or arch.moe.router.scale == 1:
        return arch
    _scale(state, ".experts.w_out", arch.moe.router.scale)
    return replace(arch, moe=replace(arch.moe, router=replace(arch.moe.router, scale=1.0)))


def merge_shared_experts(arch: Architecture, state: State) -> Architecture:
    """Widen every routed expert by a copy of the shared ones. A token's weights must sum to 1."""
    if arch.moe is None or not arch.moe.shared_experts:
        return arch
    for layer in arch.moe_layers:
        ffn = f"blocks.{layer}.ffn"
        shared_in = state.pop(f"{ffn}.shared.w_in").expand(arch.moe.num_experts, -1, -1)
        shared_out = state.pop(f"{ffn}.shared.w_out").expand(arch.moe.num_experts, -1, -1)
        gate, up = state[f"{ffn}.experts.w_in"].chunk(2, dim=1)
        shared_gate, shared_up = shared_in.chunk(2, dim=1)
        state[f"{ffn}.experts.w_in"] = torch.cat([gate, shared_gate, up, shared_up], dim=1)
        state[f"{ffn}.experts.w_out"] = torch.cat([state[f"{ffn}.experts.w_out"], shared_out], dim=2)
    width = arch.d_expert * (1 + arch.moe.shared_experts)
    return replace(arch, moe=replace(arch.moe, shared_experts=0, d_expert=width))


def as_one_expert(arch: Architecture, state: State) -> Architecture:
    """A dense model as an MoE: the softmax of a single logit is 1."""
    for layer in range(arch.n_layers):
        for name in ("w_in", "w_out"):
            state[f"blocks.{layer}.ffn.experts.{name}"] = state.pop(f"blocks.{layer}.ffn.{name}")[None]
    return replace(arch, moe=MoEConfig(num_experts=1, top_k=1, d_expert=arch.d_ff))


def _scale(state: State, suffix: str, factor: float) -> None:
    for name in state:
        if name.endswith(suffix):
            state[name] = state[name] * factor
