"""Causal self-attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_lightning.kernels.documents import Documents
from moe_lightning.kernels.fast_path import BackendModule, fast_path
from moe_lightning.kernels.paths import fast_attention, fast_attention_products
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.context import NO_TOKEN, BatchContext, KVCache
from moe_lightning.model.initialization import init_matrix, linear
from moe_lightning.model.norms import RMSNorm
from moe_lightning.model.rotary import Rotation, rotate


def visibility(
    attention_mask: Tensor | None, documents: Documents | None, time: int, past: int, device: torch.device
) -> Tensor | Documents | None:
    """Which keys each query may see, as `BatchContext.visibility`. `documents` cover the padding too."""
    if documents is not None:
        return documents if past == 0 else documents.visible(past)
    if attention_mask is None and (past == 0 or time == 1):
        return None
    keys = torch.arange(past + time, device=device)
    queries = keys[past:, None]
    visible = (keys <= queries)[None, None]
    if attention_mask is None:
        return visible
    # Padding sees itself, because the softmax of a row that sees nothing is NaN.
    return visible & (attention_mask[:, None, None, :] | (keys == queries))


class Attention(BackendModule):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        arch.check_attention()
        self.layer = layer
        self.d_head = arch.d_head
        self.d_rotary = arch.d_rotary
        self.shifted_keys = arch.shifted_keys
        self.qk_norm = arch.qk_norm
        self.heads = [arch.n_heads, arch.kv_heads, arch.kv_heads]  # of queries, keys and values
        self.scale = arch.attention_factor
        self.dropout = arch.dropout_at("attention")
        d_q = arch.n_heads * arch.d_head
        d_kv = arch.kv_heads * arch.d_head
        self.qkv = linear(arch, "qkv", arch.d_model, d_q + 2 * d_kv, arch.qkv_bias)
        self.output = linear(arch, "attention_output", d_q, arch.d_model, arch.attention_output_bias)
        if arch.qk_norm:
            self.q_norm = RMSNorm(arch.d_head if arch.qk_norm == "head" else d_q, arch.norm_eps)
            self.k_norm = RMSNorm(arch.d_head if arch.qk_norm == "head" else d_kv, arch.norm_eps)
        self.value_embedding: nn.Embedding | None = None
        if arch.value_embeddings:
            assert arch.vocab_size is not None
            weight = init_matrix(arch, "embedding", arch.vocab_size, d_kv)
            self.value_embedding = nn.Embedding(arch.vocab_size, d_kv, _weight=weight)

    def project(self, x: Tensor, context: BatchContext) -> Tensor:
        """[batch, time, d_model] -> the queries, keys and values side by side, [batch, time, width]."""
        return self.adjust_keys_and_values(self.qkv(x), context)

    def adjust_keys_and_values(self, qkv: Tensor, context: BatchContext) -> Tensor:
        if self.shifted_keys:
            qkv = self.shift_keys(qkv, context)
        if self.value_embedding is not None:
            rows = self.value_embedding(context.token_ids).to(qkv.dtype)
            qkv = qkv + F.pad(rows, (qkv.shape[-1] - rows.shape[-1], 0))  # the values come last
        return qkv

    def shift_keys(self, qkv: Tensor, context: BatchContext) -> Tensor:
        """Give each key the unrotated channels of the token before, or zeros at the start of a document."""
        q, k, v = qkv.unflatten(2, (sum(self.heads), self.d_head)).split_with_sizes(self.heads, dim=2)
        rotated, unrotated = k.split_with_sizes([self.d_rotary, self.d_head - self.d_rotary], dim=3)
        if context.cache is not None:
            unrotated = context.cache.remember(("keys", self.layer), unrotated)
        time = qkv.shape[1]
        earlier = F.pad(unrotated, (0, 0, 0, 0, 1, 0))[:, -time - 1 : -1]  # [batch, time, heads, channels]
        is_first = context.earlier_ids(1) == NO_TOKEN
        k = torch.cat([rotated, earlier.masked_fill(is_first[:, :, None, None], 0)], dim=3)
        return torch.cat([q, k, v], dim=2).flatten(2)

    @fast_path(fast_attention_products, covers=[project])
    def forward(self, x: Tensor, context: BatchContext) -> Tensor:
        return self.output(self.attend(self.project(x, context), context))

    def split_heads(
        self, qkv: Tensor, rotation: Rotation | None, cache: KVCache | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [batch, heads, time, d_head]. The cached ones come first."""
        q, k, v = qkv.unflatten(2, (sum(self.heads), self.d_head)).split_with_sizes(self.heads, dim=2)
        if self.qk_norm == "full":
            q = self.q_norm(q.flatten(2)).view_as(q)
            k = self.k_norm(k.flatten(2)).view_as(k)
        elif self.qk_norm == "head":
            q = self.q_norm(q)
            k = self.k_norm(k)
        if rotation is not None:
            q = rotate(q, rotation)
            k = rotate(k, rotation)
        q = q.transpose(1, 2)
        k = k.transpose(1, 2)
        v = v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(self.layer, k, v)
        return q, k, v

    @fast_path(fast_attention, covers=[split_heads, rotate, RMSNorm.forward])
    def attend(self, qkv: Tensor, context: BatchContext) -> Tensor:
        """What `project` gives -> [batch, time, heads * d_head]"""
        q, k, v = self.split_heads(qkv, context.rotation, context.cache)
        group_size = self.heads[0] // self.heads[1]  # the query heads that share one key-value head
        k = k.repeat_interleave(group_size, dim=1)
        v = v.repeat_interleave(group_size, dim=1)
        scores = (q * self.scale) @ k.mT  # [batch, heads, time, keys]
        visible = context.visible
        if visible is None:
            visible = q.new_ones(scores.shape[-2:], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        probs = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        attended = F.dropout(probs.to(v.dtype), self.dropout, self.training) @ v
        return attended.transpose(1, 2).flatten(2)
