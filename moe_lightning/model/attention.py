"""Causal self-attention, and its key-value cache."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_lightning.kernels.native.attention import native_attention, suits
from moe_lightning.kernels.precision import trains_on_cpu
from moe_lightning.kernels.rotary import Rotation, rotate
from moe_lightning.kernels.short_attention import MAX_TIME, QKNorm, short_attention
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.initialization import linear
from moe_lightning.model.norms import RMSNorm


class KVCache:
    """Keys and values of the tokens so far, for every layer, in buffers of `capacity` tokens."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store [batch, heads, time, d_head] after the first `length` tokens, and return all so far."""
        if layer not in self.layers:
            shape = (*k.shape[:2], self.capacity, k.shape[3])
            self.layers[layer] = k.new_empty(shape), v.new_empty(shape)
        keys, values = self.layers[layer]
        time = k.shape[2]
        keys.narrow(2, self.length, time).copy_(k)
        values.narrow(2, self.length, time).copy_(v)
        return keys.narrow(2, 0, self.length + time), values.narrow(2, 0, self.length + time)


def visibility(attention_mask: Tensor | None, time: int, past: int, device: torch.device) -> Tensor | None:
    """[batch, 1, time, past + time], true where a query may see a key. None if causality alone says it."""
    if attention_mask is None and (past == 0 or time == 1):
        return None
    keys = torch.arange(past + time, device=device)
    queries = keys[past:, None]
    visible = (keys <= queries)[None, None]
    if attention_mask is None:
        return visible
    # Padding sees itself: a row with nothing to see would be NaN.
    return visible & (attention_mask[:, None, None, :] | (keys == queries))


class Attention(nn.Module):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.d_head = arch.d_head
        self.heads = [arch.n_heads, arch.kv_heads, arch.kv_heads]
        self.widths = [heads * arch.d_head for heads in self.heads]
        self.scale = (arch.d_head if arch.attention_scale == "head_dim" else arch.d_model) ** -0.5
        self.dropout = arch.dropout_at("attention")
        self.qkv = linear(arch, "qkv", arch.d_model, sum(self.widths), arch.qkv_bias)
        self.output = linear(
            arch, "attention_output", self.widths[0], arch.d_model, arch.attention_output_bias
        )
        self.qk_norm = arch.qk_norm
        if arch.qk_norm:
            per_head = arch.qk_norm == "head"
            self.q_norm = RMSNorm(arch.d_head if per_head else self.widths[0], arch.norm_eps)
            self.k_norm = RMSNorm(arch.d_head if per_head else self.widths[1], arch.norm_eps)

    def forward(
        self, x: Tensor, rotation: Rotation | None, visible: Tensor | None, cache: KVCache | None
    ) -> Tensor:
        plain = visible is None and not (self.training and self.dropout)
        norm = QKNorm(self.q_norm.weight, self.k_norm.weight, self.q_norm.eps) if self.qk_norm else QKNorm()
        cached = None
        if (
            cache is not None
            and x.shape[1] == 1
            and self.layer in cache.layers
            and not torch.is_grad_enabled()
        ):
            cached = *cache.layers[self.layer], cache.length
        if plain and (cache is None or cached) and suits(x, rotation, norm, self.d_head, *(cached or ())[:2]):
            qkv = self.qkv(x).view(*x.shape[:2], sum(self.heads), self.d_head)
            attended = native_attention(qkv, self.heads, norm, rotation, self.scale, cached)
        elif plain and cache is None and x.shape[1] <= MAX_TIME and trains_on_cpu(x):
            attended = short_attention(
                x, self.qkv.weight, self.qkv.bias, self.heads, norm, rotation, self.scale
            )
        else:
            attended = self.attend(x, rotation, visible, cache)
        return self.output(attended)

    def attend(
        self, x: Tensor, rotation: Rotation | None, visible: Tensor | None, cache: KVCache | None
    ) -> Tensor:
        """[batch, time, d_model] -> [batch, time, heads * d_head]"""
        qkv = self.qkv(x).view(*x.shape[:2], sum(self.heads), self.d_head)
        q, k, v = qkv.split_with_sizes(self.heads, dim=2)  # [batch, time, heads, d_head]
        if self.qk_norm == "full":
            q, k = self.q_norm(q.flatten(2)).view_as(q), self.k_norm(k.flatten(2)).view_as(k)
        elif self.qk_norm == "head":
            q, k = self.q_norm(q), self.k_norm(k)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(self.layer, k, v)
        attended = F.scaled_dot_product_attention(
            q,
            k,
            v,
            attn_mask=visible,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=visible is None and q.shape[2] > 1,
            scale=self.scale,
            enable_gqa=self.widths[0] != self.widths[1],
        )
        return attended.transpose(1, 2).flatten(2)
