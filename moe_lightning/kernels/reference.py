"""The plain loop over experts: the specification of every fast path."""

import torch
from torch import Tensor

from moe_lightning.kernels.activations import activate
from moe_lightning.kernels.feedforward import FeedForwardWeights, feed_forward


def reference_experts(x: Tensor, experts: Tensor, weights: Tensor, networks: FeedForwardWeights) -> Tensor:
    """y[t] = sum over k of weights[t, k] * networks[experts[t, k]](x[t])"""
    y = torch.zeros_like(x)
    for e in range(len(networks.w_in)):
        token, slot = torch.where(experts == e)
        network = networks._replace(
            w_in=networks.w_in[e],
            w_out=networks.w_out[e],
            b_in=None if networks.b_in is None else networks.b_in[e],
            b_out=None if networks.b_out is None else networks.b_out[e],
        )
        computed = feed_forward(x[token], network, activate=activate)
        y = y.index_add(0, token, (computed * weights[token, slot, None]).to(y.dtype))
    return y
