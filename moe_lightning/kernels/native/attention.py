"""Causal attention on `attention.h`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_lightning.kernels.native.library import applies, call, structure, threads_for
from moe_lightning.kernels.rotary import Rotation
from moe_lightning.kernels.short_attention import QKNorm

MAX_TIME = 2048  # longer, a head's keys and values leave the cache

Settings = tuple[int, int, float, float]  # heads, key-value heads, the scale, and the norm's eps
Attention = structure("lllllllffpppppp")


def suits(x: Tensor, rotation: Rotation | None, norm: QKNorm, d_head: int, *buffers: Tensor) -> bool:
    """All sequences must have the same positions, and a norm must be over each head."""
    gains = [gain for gain in norm[:2] if isinstance(gain, Tensor)]
    return (
        applies(x, *gains, *buffers, *([] if rotation is None else [rotation.cos]))
        and x.shape[1] <= MAX_TIME
        and all(gain.shape == (d_head,) for gain in gains)
        and (rotation is None or rotation.cos.shape[:-1] == (x.shape[1], 1))
    )


def run(kernel: str, inputs: tuple[Any, ...], settings: Settings, *rest: Any, past: int = 0) -> None:
    (qkv, _, _, cos, _), (heads, kv_heads, scale, eps) = inputs, settings
    batch, time, _, d_head = qkv.shape
    threads = threads_for(qkv.numel() * (past + time))
    scratch = qkv.new_empty(threads, call("attention_scratch", past + time, d_head))
    sizes = batch, time, heads, kv_heads, d_head, 0 if cos is None else cos.shape[-1], threads
    call(kernel, Attention(*sizes, scale, eps, *inputs, scratch), *rest)


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, *inputs: Any) -> Tensor:
        """`inputs` are qkv, the gains of q and k, cos and sin."""
        batch, time, _, d_head = inputs[0].shape
        out = inputs[0].new_empty(batch, time, settings[0] * d_head)
        run("attention_forward", inputs, settings, out)
        ctx.save_for_backward(*inputs)
        ctx.settings = settings
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, q_gain, *_ = inputs = ctx.saved_tensors
        d_qkv, d_gains = torch.empty_like(qkv), qkv.new_zeros(len(qkv) * ctx.settings[1], 2, qkv.shape[3])
        run("attention_backward", inputs, ctx.settings, grad.contiguous(), d_qkv, d_gains)
        return None, d_qkv, *((None, None) if q_gain is None else d_gains.sum(0)), None, None


def native_attention(
    qkv: Tensor,
    heads: list[int],
    norm: QKNorm,
    rotation: Rotation | None,
    scale: float,
    cached: tuple[Tensor, Tensor, int] | None = None,
) -> Tensor:
    """[batch, time, sum(heads), d_head] -> [batch, time, heads * d_head]. `heads` counts those of q, k and v.

    For one token without gradients, `cached` is buffers of keys and values, and how many they hold so far.
    """
    settings = heads[0], heads[1], scale, norm.eps
    inputs = qkv.contiguous(), *norm[:2], *((None, None) if rotation is None else rotation[:2])
    if cached is None:
        return Attend.apply(settings, *inputs)
    (keys, values, past), (batch, _, _, d_head) = cached, qkv.shape
    capacity, out = keys.shape[2], qkv.new_empty(batch, 1, heads[0] * d_head)
    if not (past < capacity and keys.shape == values.shape == (batch, heads[1], capacity, d_head)):
        raise IndexError(
            f"a cache of {list(keys.shape)} has no room for token {past + 1} of {batch} sequences"
        )
    run("attention_step", inputs, settings, keys, values, capacity, past, out, past=past)
    return out
