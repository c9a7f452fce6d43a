"""Activations that work out their slopes on the way forward, so that the way back is one multiplication."""

import torch
import torch.nn.functional as F
from torch import Tensor


def activate(h: Tensor, activation: str) -> Tensor:
    """The plain version."""
    if activation == "swiglu":
        gate, up = h.chunk(2, dim=-1)
        return F.silu(gate) * up
    return getattr(F, activation)(h)


def activate_with_slopes(h: Tensor, activation: str, out: Tensor) -> None:
    """Write the activation of `h` to `out`, and overwrite `h` with what `through_slopes` needs."""
    if activation == "swiglu":
        gate, up = h.chunk(2, dim=-1)
        sigmoid = gate.sigmoid()
        torch.mul(gate.mul_(sigmoid), up, out=out)  # silu(gate) is the slope in `up`
        torch.lerp(out, up, sigmoid, out=up)  # up * silu'(gate) is the slope in `gate`
    elif activation == "relu":
        torch.clamp(h, min=0, out=out)
        torch.sign(out, out=h)
    else:
        out.copy_(activate(h, activation))
        backward = getattr(torch.ops.aten, f"{activation}_backward")
        backward(h.new_ones(()).expand_as(h), h, grad_input=h)


def through_slopes(grad: Tensor, slopes: Tensor) -> Tensor:
    """The gradient of an activation's input, from that of its output, which may be overwritten."""
    if slopes.shape == grad.shape:
        return grad.mul_(slopes)
    result = torch.empty_like(slopes)
    (in_up, in_gate), (gate, up) = slopes.chunk(2, dim=-1), result.chunk(2, dim=-1)
    torch.mul(grad, in_gate, out=gate)
    torch.mul(grad, in_up, out=up)
    return result
