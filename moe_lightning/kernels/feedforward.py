"""The weights of feed-forward networks, as the model hands them to a kernel."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class FeedForwardWeights(NamedTuple):
    """One network, or with a leading dimension on every tensor, a stack of experts."""

    w_in: Tensor  # [hidden, d_model]; for swiglu [2 * hidden, d_model], the gate first
    w_out: Tensor  # [d_model, hidden]
    b_in: Tensor | None
    b_out: Tensor | None
    activation: str
    hidden_dropout: float = 0.0
    output_dropout: float = 0.0

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "FeedForwardWeights":
        return FeedForwardWeights(
            w_in=function(self.w_in),
            w_out=function(self.w_out),
            b_in=None if self.b_in is None else function(self.b_in),
            b_out=None if self.b_out is None else function(self.b_out),
            activation=self.activation,
            hidden_dropout=self.hidden_dropout,
            output_dropout=self.output_dropout,
        )

    def expert(self, index: int) -> "FeedForwardWeights":
        return self.map_tensors(lambda stack: stack[index])

    def to(self, dtype: torch.dtype) -> "FeedForwardWeights":
        if self.w_in.dtype == dtype:
            return self
        return self.map_tensors(lambda tensor: tensor.to(dtype))


def activate(h: Tensor, activation: str) -> Tensor:
    if activation != "swiglu":
        return getattr(F, activation)(h)
    gate, up = h.chunk(2, dim=-1)
    return F.silu(gate) * up


def grouped_feed_forward(
    x: Tensor, network: FeedForwardWeights, linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
) -> Tensor:
    """The networks on rows sorted by expert. `linear` multiplies each row by its expert's matrix."""
    h = activate(linear(x, network.w_in, network.b_in), network.activation)
    if network.hidden_dropout:
        h = F.dropout(h, network.hidden_dropout)
    y = linear(h, network.w_out, network.b_out)
    return F.dropout(y, network.output_dropout) if network.output_dropout else y
