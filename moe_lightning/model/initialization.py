"""Initial values for each kind of weight, under each of `Architecture.init`'s schemes."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from moe_lightning.model.architecture import Architecture

WeightKind = Literal["embedding", "qkv", "attention_output", "ffn_input", "ffn_output", "router", "head"]


def init_matrix(arch: Architecture, kind: WeightKind, *shape: int) -> Tensor:
    """A weight of `shape` [..., out, in]. Each stacked expert is drawn as a lone matrix would be."""
    weight = torch.empty(shape)
    if weight.is_meta:
        return weight
    fan_out, fan_in = shape[-2:]
    if arch.zero_init_outputs and kind in ("attention_output", "ffn_output"):
        return weight.zero_()
    if kind == "embedding":
        return weight.normal_(0.0, 1.0 if arch.init == "torch" else arch.init_std)
    if arch.init == "normal":
        return weight.normal_(0.0, arch.init_std)
    if arch.init == "xavier" and kind not in ("attention_output", "head"):
        if kind == "ffn_input" and arch.activation == "swiglu":
            fan_out //= 2  # this weight holds two matrices
        bound = math.sqrt(6 / (fan_in + fan_out))
    else:
        bound = 1 / math.sqrt(fan_in)
    return weight.uniform_(-bound, bound)


def init_bias(arch: Architecture, *shape: int, fan_in: int) -> Tensor:
    bias = torch.zeros(shape)
    if arch.init == "torch" and not bias.is_meta:
        bound = 1 / math.sqrt(fan_in)
        bias.uniform_(-bound, bound)
    return bias


def linear(arch: Architecture, kind: WeightKind, d_in: int, d_out: int, bias: bool) -> nn.Linear:
    layer = nn.Linear(d_in, d_out, bias=bias, device="meta")
    layer.weight = nn.Parameter(init_matrix(arch, kind, d_out, d_in))
    if bias:
        layer.bias = nn.Parameter(init_bias(arch, d_out, fan_in=d_in))
    return layer


def embedding(arch: Architecture, rows: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(init_matrix(arch, "embedding", rows, arch.d_model), freeze=False)
