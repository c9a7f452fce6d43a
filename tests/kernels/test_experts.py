"""Every expert path against the reference loop, forward and backward."""

import random

import pytest
import torch

from moe_lightning.kernels.backends import run_experts
from moe_lightning.kernels.feedforward import FeedForwardWeights

ACTIVATIONS = ["swiglu", "gelu", "relu", "silu"]


def problem(tokens=37, d=16, hidden=24, experts=5, k=2, activation="swiglu", bias=False, dtype=torch.float32):
    rows = hidden * (2 if activation == "swiglu" else 1)
    shapes = [(tokens, d), (tokens, k), (experts, rows, d), (experts, d, hidden)]
    shapes += [(experts, rows), (experts, d)] * bias
    x, weights, w_in, w_out, *biases = [(torch.randn(s, dtype=dtype) / 3).requires_grad_() for s in shapes]
    chosen = torch.rand(tokens, experts).topk(k).indices
    return x, chosen, weights, FeedForwardWeights(w_in, w_out, *(biases or [None, None]), activation)


def results(backend, x, experts, weights, networks):
    y = run_experts(backend, x, experts, weights, networks)
    leaves = [t for t in (x, weights, *networks[:4]) if t is not None]
    return y, *torch.autograd.grad(y, leaves, torch.arange(y.numel()).view_as(y).sin().to(y))


@pytest.mark.parametrize("seed", range(40))
def test_equal(seed):
    r = random.Random(seed)
    p = problem(
        r.choice([0, 1, 37, 3000]),
        k=r.choice([1, 2]),
        activation=r.choice(ACTIVATIONS),
        bias=r.random() < 0.5,
        hidden=r.choice([85, 300]),
        dtype=torch.float64,
    )
    torch.testing.assert_close(results("sorted", *p), results("reference", *p))
