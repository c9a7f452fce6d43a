"""Causal attention, computed by `attention.h`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_lightning.devices.processors import bfloat16_unit
from moe_lightning.kernels.autograd import Context, first_order
from moe_lightning.kernels.interfaces import Rotation
from moe_lightning.kernels.native import declarations, library
from moe_lightning.kernels.native.library import applies, call, threads_for
from moe_lightning.kernels.native.saving import save, saved

MAX_TIME = 2048  # in a longer sequence, a head's keys and values do not fit in the processor's cache


class QKNorm(NamedTuple):
    """The RMSNorms of queries and keys. A gain is as long as one head, or as all heads together."""

    q_gain: Tensor | None = None
    k_gain: Tensor | None = None
    eps: float = 0.0


class Settings(NamedTuple):
    heads: int
    kv_heads: int
    scale: float
    eps: float


class Inputs(NamedTuple):
    qkv: Tensor  # [batch, time, heads + 2 * kv_heads, d_head]
    q_gain: Tensor | None
    k_gain: Tensor | None
    cos: Tensor | None  # [time, 1, half_rotary], or that for each sequence
    sin: Tensor | None
    starts: Tensor | None  # [batch, time], where each token's document starts


def supports(x: Tensor, rotation: Rotation | None, norm: QKNorm, d_head: int) -> bool:
    """`x` is [batch, time, width]. Each head must have a norm of its own."""
    gains = [gain for gain in (norm.q_gain, norm.k_gain) if gain is not None]
    if not applies(x, *gains) or x.ndim != 3 or x.shape[1] > MAX_TIME:
        return False
    if rotation is not None:
        cos, sin = rotation
        if not applies(cos, sin) or cos.shape != sin.shape:
            return False
        batch, time, _ = x.shape
        if cos.shape[:-1] not in ((time, 1), (batch, time, 1)) or 2 * cos.shape[-1] > d_head:
            return False
    return all(gain.shape == (d_head,) for gain in gains)


def prefers_float32(qkv: Tensor) -> bool:
    """Whether to cast bfloat16 inputs for this kernel. With AMX, torch's attention should be faster."""
    return (
        qkv.dtype is torch.bfloat16
        and qkv.is_cpu
        and library.LIBRARY is not None
        and bfloat16_unit() != "amx"
    )


def supports_step(qkv: Tensor, keys: Tensor, values: Tensor) -> bool:
    """Whether the kernel can decode this token, and write it into a cache's buffers."""
    is_decoding = qkv.shape[1] == 1 and not torch.is_grad_enabled()
    return is_decoding and applies(keys, values) and keys.is_contiguous() and values.is_contiguous()


def as_struct(inputs: Inputs, settings: Settings, past: int = 0) -> declarations.Attention:
    qkv = inputs.qkv
    batch, time, _, d_head = qkv.shape
    threads = threads_for(qkv.numel() * (past + time))
    half_rotary = 0 if inputs.cos is None else inputs.cos.shape[-1]
    shares_positions = inputs.cos is None or inputs.cos.ndim == 3
    return declarations.Attention(
        batch=batch,
        time=time,
        heads=settings.heads,
        kv_heads=settings.kv_heads,
        d_head=d_head,
        half_rotary=half_rotary,
        threads=threads,
        rotation_stride=0 if shares_positions else time * half_rotary,
        scale=settings.scale,
        eps=settings.eps,
        qkv=qkv,
        q_gain=inputs.q_gain,
        k_gain=inputs.k_gain,
        cos=inputs.cos,
        sin=inputs.sin,
        starts=inputs.starts,
        scratch=qkv.new_empty(threads, call("attention_scratch", past + time, d_head)),
    )


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, settings: Settings, *tensors: Any) -> Tensor:
        """`tensors` are the fields of `Inputs`, which autograd must see one by one."""
        inputs = Inputs(*tensors)
        batch, time, _, d_head = inputs.qkv.shape
        out = inputs.qkv.new_empty(batch, time, settings.heads * d_head)
        call("attention_forward", as_struct(inputs, settings), out)
        save(ctx, *inputs)
        ctx.settings = settings
        return out

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = Inputs(*saved(ctx))
        batch, _, _, d_head = inputs.qkv.shape
        d_qkv = torch.empty_like(inputs.qkv)
        d_gains = inputs.qkv.new_zeros(batch * ctx.settings.kv_heads, 2, d_head)
        call("attention_backward", as_struct(inputs, ctx.settings), grad.contiguous(), d_qkv, d_gains)
        if inputs.q_gain is None:
            return None, d_qkv, None, None, None, None, None
        d_q_gain, d_k_gain = d_gains.sum(0)
        return None, d_qkv, d_q_gain, d_k_gain, None, None, None


def attend(
    qkv: Tensor,
    heads: list[int],
    d_head: int,
    norm: QKNorm,
    rotation: Rotation | None,
    scale: float,
    cached: tuple[Tensor, Tensor, int] | None = None,
    starts: Tensor | None = None,
) -> Tensor:
    """[batch, time, sum(heads) * d_head] -> [batch, time, heads[0] * d_head]

    `heads` counts the heads of queries, keys and values. To decode one token without gradients, `cached`
    gives the buffers of keys and values, and the number of tokens that they hold. Without a cache, `starts`
    may give for each token, as [batch, time], the first token that it sees. They must not fall along a row.
    """
    settings = Settings(heads=heads[0], kv_heads=heads[1], scale=scale, eps=norm.eps)
    if settings.heads % settings.kv_heads:
        raise ValueError(f"{settings.kv_heads} key-value heads do not divide {settings.heads} heads")
    if starts is not None and (starts.shape != qkv.shape[:2] or starts.dtype != torch.int64):
        raise IndexError(f"documents of {list(starts.shape)} do not fit tokens of {list(qkv.shape[:2])}")
    qkv = qkv.unflatten(2, (settings.heads + 2 * settings.kv_heads, d_head))
    cos, sin = rotation or (None, None)
    optional = (norm.q_gain, norm.k_gain, cos, sin, starts)
    others = [None if tensor is None else tensor.contiguous() for tensor in optional]
    inputs = Inputs(qkv.contiguous(), *others)
    if cached is None:
        return Attend.apply(settings, *inputs)
    return decode_step(inputs, settings, *cached)


def decode_step(inputs: Inputs, settings: Settings, keys: Tensor, values: Tensor, past: int) -> Tensor:
    batch, _, _, d_head = inputs.qkv.shape
    capacity = keys.shape[2]
    shape = (batch, settings.kv_heads, capacity, d_head)
    if not 0 <= past < capacity or keys.shape != shape or values.shape != shape:
        raise IndexError(
            f"a cache of {list(keys.shape)} has no room for token {past + 1} of {batch} sequences"
        )
    out = inputs.qkv.new_empty(batch, 1, settings.heads * d_head)
    call("attention_step", as_struct(inputs, settings, past), keys, values, capacity, past, out)
    return out
