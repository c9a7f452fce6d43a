"""Attention on torch's fused operator against the reference."""

import random

import pytest
import torch

from moe_lightning.model.architecture import Architecture
from moe_lightning.model.attention import Attention
from moe_lightning.model.rotary import rotation_at
from tests.contexts import context_for


@pytest.mark.parametrize("seed", range(40))
def test_equals_the_reference_forward_and_backward(seed):
    draw = random.Random(seed).choice
    torch.manual_seed(seed)
    arch = Architecture(
        d_model=16,
        n_kv_heads=draw([1, 2, 4]),
        head_dim=draw([4, 12]),
        qk_norm=draw([None, "head", "full"]),
        rotary_fraction=draw([0.5, 1.0]),
        qkv_bias=draw([False, True]),
        attention_output_bias=draw([False, True]),
        attention_scale=draw(["head_dim", "d_model"]),
    )
    attention = Attention(arch, 0).double()
    for parameter in attention.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    batch, time = draw([1, 3]), draw([1, 2, 9, 33])
    x = torch.randn(batch, time, 16, dtype=torch.float64, requires_grad=True)
    positions = draw([None, torch.arange(time), torch.randint(50, (batch, time))])
    rotation = None if positions is None else rotation_at(positions, arch.d_rotary, 100.0, x.dtype)
    grad = torch.randn_like(x)

    attention.backend = "reference"
    expected = attention(x, context_for(x, rotation))
    attention.backend = "auto"
    actual = attention(x, context_for(x, rotation))

    torch.testing.assert_close(actual, expected)
    leaves = [x, *attention.parameters()]
    expected_grads = torch.autograd.grad(expected, leaves, grad)
    for _ in range(2):
        torch.testing.assert_close(
            torch.autograd.grad(actual, leaves, grad, retain_graph=True), expected_grads
        )
