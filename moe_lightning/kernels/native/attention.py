"""Causal attention on `attention.h`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_lightning.devices.processors import bfloat16_unit
from moe_lightning.kernels.autograd import Context, first_order
from moe_lightning.kernels.native import library
from moe_lightning.kernels.native.library import applies, call, save, saved, structure, threads_for

MAX_TIME = 2048  # longer, a head's keys and values leave the cache

Rotation = tuple[Tensor, Tensor]  # cos and sin, as in model/rotary.py
Settings = tuple[int, int, float, float]  # heads, key-value heads, the scale, and the norm's eps
Attention = structure("lllllllffpppppp")


class QKNorm(NamedTuple):
    """RMSNorm gains, as long as a head or as all heads."""

    q_gain: Tensor | None = None
    k_gain: Tensor | None = None
    eps: float = 0.0


def supports(x: Tensor, rotation: Rotation | None, norm: QKNorm, d_head: int) -> bool:
    """`x` is [batch, time, width]. Sequences must share their positions, and a norm be over each head."""
    gains = [gain for gain in norm[:2] if isinstance(gain, Tensor)]
    if not (applies(x, *gains, *(rotation or ())) and x.ndim == 3 and x.shape[1] <= MAX_TIME):
        return False
    if rotation is not None:
        cos, sin = rotation[0].shape, rotation[1].shape
        if not (cos == sin and cos[:-1] == (x.shape[1], 1) and 2 * cos[-1] <= d_head):
            return False
    return all(gain.shape == (d_head,) for gain in gains)


def prefers_float32(qkv: Tensor) -> bool:
    """Whether to compute this in float32. With AMX, torch's attention in bfloat16 should be the faster."""
    return (
        qkv.dtype is torch.bfloat16
        and qkv.is_cpu
        and library.LIBRARY is not None
        and bfloat16_unit() != "amx"
    )


def supports_step(qkv: Tensor, keys: Tensor, values: Tensor) -> bool:
    """Whether a cache's buffers can take the token without torch."""
    alone = qkv.shape[1] == 1 and not torch.is_grad_enabled()
    return alone and applies(keys, values) and keys.is_contiguous() and values.is_contiguous()


def run(kernel: str, inputs: tuple[Any, ...], settings: Settings, *rest: Tensor | int, past: int = 0) -> None:
    (qkv, _, _, cos, _), (heads, kv_heads, scale, eps) = inputs, settings
    batch, time, _, d_head = qkv.shape
    threads = threads_for(qkv.numel() * (past + time))
    scratch = qkv.new_empty(threads, call("attention_scratch", past + time, d_head))
    sizes = batch, time, heads, kv_heads, d_head, 0 if cos is None else cos.shape[-1], threads
    call(kernel, Attention(*sizes, scale, eps, *inputs, scratch), *rest)


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, settings: Settings, *inputs: Any) -> Tensor:
        """`inputs` are qkv, the gains of q and k, cos and sin."""
        batch, time, _, d_head = inputs[0].shape
        out = inputs[0].new_empty(batch, time, settings[0] * d_head)
        run("attention_forward", inputs, settings, out)
        save(ctx, *inputs)
        ctx.settings = settings
        return out

    @staticmethod
    @first_order
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, q_gain, *_ = inputs = saved(ctx)
        d_qkv, d_gains = torch.empty_like(qkv), qkv.new_zeros(len(qkv) * ctx.settings[1], 2, qkv.shape[3])
        run("attention_backward", inputs, ctx.settings, grad.contiguous(), d_qkv, d_gains)
        return None, d_qkv, *((None, None) if q_gain is None else d_gains.sum(0)), None, None


def attend(
    qkv: Tensor,
    heads: list[int],
    d_head: int,
    norm: QKNorm,
    rotation: Rotation | None,
    scale: float,
    cached: tuple[Tensor, Tensor, int] | None = None,
) -> Tensor:
    """[batch, time, sum(heads) * d_head] -> [batch, time, heads * d_head]. `heads` is of q, k and v.

    For one token without gradients, `cached` is buffers of keys and values, and how many they hold so far.
    """
    if heads[0] % heads[1]:
        raise ValueError(f"{heads[1]} key-value heads do not divide {heads[0]} heads")
    qkv = qkv.unflatten(2, (heads[0] + 2 * heads[1], d_head))
    settings = heads[0], heads[1], scale, norm.eps
    given = qkv, norm.q_gain, norm.k_gain, *(rotation or (None, None))
    inputs = tuple(t if t is None else t.contiguous() for t in given)
    if cached is None:
        return Attend.apply(settings, *inputs)
    (keys, values, past), batch = cached, qkv.shape[0]
    capacity, out = keys.shape[2], qkv.new_empty(batch, 1, heads[0] * d_head)
    if not (0 <= past < capacity and keys.shape == values.shape == (batch, heads[1], capacity, d_head)):
        raise IndexError(
            f"a cache of {list(keys.shape)} has no room for token {past + 1} of {batch} sequences"
        )
    run("attention_step", inputs, settings, keys, values, capacity, past, out, past=past)
    return out
