"""Where transformers keeps each of our weights."""

from collections.abc import Iterator
from typing import NamedTuple

from moe_lightning.convert.families import GRANITE_MOE, Family
from moe_lightning.model.architecture import Architecture

BIAS = ".selection_bias"  # all of our routers have one, but of transformers' only GLM-4-MoE's has


class Link(NamedTuple):
    """The name of one of our tensors, and of those of transformers that make it up along dimension 0."""

    ours: str
    theirs: list[str]


def links(arch: Architecture, family: Family) -> Iterator[Link]:
    """Every weight that either side can have, for a model of `arch`'s layers."""
    yield Link("token_embedding.weight", ["model.embed_tokens.weight"])
    yield Link("final_norm.weight", ["model.norm.weight"])
    yield Link("head.weight", ["lm_head.weight"])
    for layer in range(arch.n_layers):
        for ours, theirs in _block(layer in arch.moe_layers, family).items():
            yield Link(f"blocks.{layer}.{ours}", [f"model.layers.{layer}.{name}" for name in theirs])


def _block(has_experts: bool, family: Family) -> dict[str, list[str]]:
    attention = {
        "attention_norm.weight": ["input_layernorm.weight"],
        "attention.qkv.weight": [f"self_attn.{part}_proj.weight" for part in "qkv"],
        "attention.qkv.bias": [f"self_attn.{part}_proj.bias" for part in "qkv"],
        "attention.q_norm.weight": ["self_attn.q_norm.weight"],
        "attention.k_norm.weight": ["self_attn.k_norm.weight"],
        "attention.output.weight": ["self_attn.o_proj.weight"],
        "attention.output.bias": ["self_attn.o_proj.bias"],
        "ffn_norm.weight": ["post_attention_layernorm.weight"],
    }
    if not has_experts:
        return attention | _feed_forward("ffn", "mlp")
    moe, router = ("block_sparse_moe", "router") if family is GRANITE_MOE else ("mlp", "gate")
    return attention | {
        "ffn.router.weight": [f"{moe}.{router}.weight"],
        "ffn.router.selection_bias": ["mlp.gate.e_score_correction_bias"],
        "ffn.experts.w_in": [f"{moe}.experts.gate_up_proj"],
        "ffn.experts.w_out": [f"{moe}.experts.down_proj"],
        **_feed_forward("ffn.shared", "mlp.shared_experts"),
    }


def _feed_forward(ours: str, theirs: str) -> dict[str, list[str]]:
    return {
        f"{ours}.w_in": [f"{theirs}.gate_proj.weight", f"{theirs}.up_proj.weight"],
        f"{ours}.b_in": [f"{theirs}.gate_proj.bias", f"{theirs}.up_proj.bias"],
        f"{ours}.w_out": [f"{theirs}.down_proj.weight"],
        f"{ours}.b_out": [f"{theirs}.down_proj.bias"],
    }
