"""Which kernel takes the place of each of the model's methods. Each function has that method's arguments."""

from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_lightning.kernels.backends import decide, run_experts, run_filled_slots
from moe_lightning.kernels.cross_entropy import chunk_tokens, chunked_cross_entropy
from moe_lightning.kernels.documents import Documents, attend_by_document
from moe_lightning.kernels.fast_path import reason_to_call
from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.kernels.interfaces import (
    Attention,
    BatchContext,
    Experts,
    FeedForward,
    KVCache,
    LanguageModel,
    Recorder,
    RMSNorm,
    Rotation,
)
from moe_lightning.kernels.native import attention as native_attention
from moe_lightning.kernels.native import experts as native_experts
from moe_lightning.kernels.native import head as native_head
from moe_lightning.kernels.native import linear as native_linear
from moe_lightning.kernels.native.attention import QKNorm
from moe_lightning.kernels.native.library import applies
from moe_lightning.kernels.native.norm import native_norm
from moe_lightning.kernels.precision import at_least_float32, product_dtype


def may_skip(module: nn.Module, name: str, owner: Recorder, method: str) -> bool:
    """Whether the kernel of `method` may use this module's weights without calling it. Records why not."""
    reason = reason_to_call(module)
    if reason is not None:
        owner.record_bypass(method, f"{name} {reason}")
    return reason is None


def has_native_product(layer: nn.Module, x: Tensor) -> bool:
    if not (native_linear.is_large(x) and isinstance(layer, nn.Linear)):
        return False
    return native_linear.supports(x, layer.weight, product_dtype(x))


def fast_attention_products(attention: Attention, x: Tensor, context: BatchContext) -> Tensor:
    layer = attention.qkv
    if has_native_product(layer, x) and may_skip(layer, "qkv", attention, "Attention.forward"):
        qkv = native_linear.native_linear(x, layer.weight, layer.bias, product_dtype(x))  # stays in float32
    else:
        qkv = layer(x)
    qkv = attention.adjust_keys_and_values(qkv, context)
    attended = attention.attend(qkv, context)
    layer = attention.output
    if has_native_product(layer, attended) and may_skip(layer, "output", attention, "Attention.forward"):
        dtype = product_dtype(attended)
        return native_linear.native_linear(attended, layer.weight, layer.bias, dtype).to(dtype)
    return layer(attended)


def fast_attention(attention: Attention, qkv: Tensor, context: BatchContext) -> Tensor:
    if type(attention.scale) is not float or attention.scale <= 0 or not qkv.numel():
        return NotImplemented
    rotation = context.rotation
    visibility = context.visibility
    cache = context.cache
    if isinstance(visibility, Documents) and visibility.ids.shape != qkv.shape[:2]:
        return NotImplemented
    dropout = attention.dropout if attention.training else 0.0
    learns_positions = rotation is not None and (rotation[0].requires_grad or rotation[1].requires_grad)
    needs_torch = dropout or learns_positions or torch.compiler.is_compiling()
    if not needs_torch and not isinstance(visibility, Tensor):
        attended = attend_natively(attention, qkv, rotation, visibility, cache)
        if attended is not None:
            return attended
    q, k, v = attention.split_heads(qkv, rotation, cache)
    if isinstance(visibility, Documents):
        attend_causally = partial(attend_with_torch, visible=None, dropout=dropout, scale=attention.scale)
        return attend_by_document(q, k, v, visibility, attend_causally)
    return attend_with_torch(q, k, v, visibility, dropout, attention.scale)


def attend_natively(
    attention: Attention,
    qkv: Tensor,
    rotation: Rotation | None,
    documents: Documents | None,
    cache: KVCache | None,
) -> Tensor | None:
    """Causal attention by our compiled kernel, or None if that cannot compute it."""
    widens = cache is None and native_attention.prefers_float32(qkv)
    inputs = qkv.float() if widens else qkv
    if not applies(inputs):
        return None
    norm = fusable_norm(attention)
    if norm is None or not native_attention.supports(inputs, rotation, norm, attention.d_head):
        return None
    starts = None
    if documents is not None:
        starts = documents.starts
        if starts is None:
            return None
    cached = None
    if cache is not None:
        buffers = cache.layers.get(attention.layer)
        if buffers is None or not native_attention.supports_step(qkv, *buffers):
            return None
        cached = (*buffers, cache.length)
    attended = native_attention.attend(
        inputs, attention.heads, attention.d_head, norm, rotation, attention.scale, cached, starts
    )
    return attended.to(qkv.dtype) if widens else attended


def fusable_norm(attention: Attention) -> QKNorm | None:
    """The norms of queries and keys as the kernel takes them, or None if they have to be called."""
    if not attention.qk_norm:
        return QKNorm()
    q_norm = attention.q_norm
    k_norm = attention.k_norm
    for name, norm in (("q_norm", q_norm), ("k_norm", k_norm)):
        if not may_skip(norm, name, attention, "Attention.attend"):
            return None
    if type(q_norm.eps) is not float or q_norm.eps != k_norm.eps:
        return None
    return QKNorm(q_norm.weight, k_norm.weight, q_norm.eps)


def attend_with_torch(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, dropout: float, scale: float
) -> Tensor:
    """[batch, heads, time, d_head] -> [batch, time, heads * d_head]"""
    time = q.shape[2]
    keys = k.shape[2]
    if visible is None and 1 < time < keys:  # is_causal would line the queries up with the first keys
        visible = q.new_ones(time, keys, dtype=torch.bool).tril(keys - time)
    is_causal = visible is None and time > 1
    group_size = q.shape[1] // k.shape[1]
    is_grouped = q.shape[1] != k.shape[1]
    # On a GPU, enable_gqa often leaves only the kernel that stores all scores.
    if is_grouped and not q.is_cpu:
        k = k.repeat_interleave(group_size, dim=1)
        v = v.repeat_interleave(group_size, dim=1)
        is_grouped = False
    attended = F.scaled_dot_product_attention(
        q, k, v, visible, dropout, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
    )
    return attended.transpose(1, 2).flatten(2)


def fast_norm(norm: RMSNorm, x: Tensor) -> Tensor:
    weight = norm.weight
    if type(norm.eps) is not float or weight.shape != x.shape[-1:] or not x.numel():
        return NotImplemented
    if applies(x, weight):
        return native_norm(x, weight, norm.eps)
    exact = at_least_float32(x.dtype)
    return F.rms_norm(x.to(exact), weight.shape, weight.to(exact), norm.eps).to(x.dtype)


def fast_feed_forward(module: FeedForward, x: Tensor) -> Tensor:
    network = module.weights()
    if native_experts.supports_dense(x, network):
        return native_experts.native_feed_forward(x, network).to(product_dtype(x))
    return NotImplemented


def fast_experts(
    module: Experts,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    networks: FeedForwardWeights,
    empty: Tensor | None = None,
) -> Tensor:
    if x.is_meta:
        return NotImplemented
    if module.training:
        backend, _ = decide(module.backend, x.device, product_dtype(x), networks)
        module.record_path("Experts.forward", backend)
    if empty is None:
        return run_experts(module.backend, x, experts, weights, networks)
    return run_filled_slots(module.backend, x, experts, weights, networks, empty)


def fast_cross_entropy(
    model: LanguageModel, hidden: Tensor, targets: Tensor, reduction: Literal["mean", "none"]
) -> Tensor:
    weight = model.head_weight
    bias = getattr(model.head, "bias", None)
    has_kernel = native_head.supports(hidden, weight, bias, targets, product_dtype(hidden))
    if (
        (has_kernel or targets.numel() > chunk_tokens(weight))
        and targets.shape == hidden.shape[:-1]
        and reduction in ("mean", "none")
        and may_skip(model.head, "head", model, "CausalLM.cross_entropy")
    ):
        return chunked_cross_entropy(hidden, weight, bias, targets, reduction)
    return NotImplemented
