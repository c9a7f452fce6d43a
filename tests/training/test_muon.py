"""Muon against torch's own Muon and AdamW, and against the iteration in float64."""

import copy

import pytest
import torch

from moe_lightning.kernels import muon
from moe_lightning.training.optim.muon import MuonWithAdamW, orthogonalize

SHAPES = [(16, 16), (20, 16), (64, 16), (16, 48), (3, 64, 16), (3, 16, 32), (2, 8, 8), (4, 8, 40)]


def optimizer(parameters, is_muon=True, lr=0.02, weight_decay=0.1):
    group = {"params": parameters, "lr": lr, "weight_decay": weight_decay, "muon": is_muon}
    return MuonWithAdamW([group], betas=(0.9, 0.95), eps=1e-8, momentum=0.95)


def draw(shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape, dtype=dtype) / 10) for shape in shapes]


def matrices(tensors):
    return [matrix for tensor in tensors for matrix in tensor.view(-1, *tensor.shape[-2:])]


@pytest.mark.parametrize("backend, batch_elements", [("auto", 1), ("auto", 2**17), ("reference", 1)])
def test_each_expert_moves_as_under_torchs_muon(backend, batch_elements, monkeypatch):
    monkeypatch.setattr(MuonWithAdamW, "backend", backend)
    monkeypatch.setattr(muon, "GRAM_ELEMENTS_PER_THREAD", batch_elements)
    ours = draw(SHAPES)
    start = [matrix.detach().clone() for matrix in matrices(ours)]
    theirs = [torch.nn.Parameter(matrix.clone()) for matrix in start]
    optimizers = optimizer(ours), torch.optim.Muon(theirs, lr=0.02, weight_decay=0.1, momentum=0.95)
    for _ in range(3):
        for p in ours:
            p.grad = torch.randn_like(p)
        for p, grad in zip(theirs, matrices([p.grad for p in ours]), strict=True):
            p.grad = grad.clone()
        for each in optimizers:
            each.step()
    for actual, expected, before in zip(matrices(ours), theirs, start, strict=True):
        # torch iterates in bfloat16.
        assert (actual - expected).norm() < 0.04 * (expected - before).norm()


@pytest.mark.parametrize("rank", [1, 3, 16])
@pytest.mark.parametrize("shape", [(20, 16, 64), (20, 64, 16)])
def test_the_gram_iteration_stays_accurate_on_ill_conditioned_gradients(shape, rank):
    (p,) = draw([shape])
    before = p.detach().clone()
    spectrum = torch.arange(1, rank + 1) ** -2.0
    p.grad = (torch.randn(*shape[:2], rank) * spectrum) @ torch.randn(shape[0], rank, shape[2])
    optimizer([p], weight_decay=0.0).step()
    rate = 0.02 * max(1, shape[1] / shape[2]) ** 0.5
    expected = before - rate * orthogonalize(p.grad.double())
    torch.testing.assert_close(p.double(), expected, atol=5e-5 * rate, rtol=0)


def test_an_idle_expert_only_decays():
    (p,) = draw([(2, 64, 16)])
    before = p.detach().clone()
    p.grad = torch.randn_like(p)
    p.grad[1] = 0
    optimizer([p]).step()
    torch.testing.assert_close(p[1], before[1] * (1 - 0.02 * 0.1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_take_the_same_step(dtype):
    plain, other = draw(SHAPES), [torch.nn.Parameter(p.detach().to(dtype)) for p in draw(SHAPES)]
    for p, q in zip(plain, other, strict=True):
        p.grad = torch.randn_like(p).bfloat16().float()
        q.grad = p.grad.to(dtype)
    optimizer(plain, lr=0.5).step()
    optimizer(other, lr=0.5).step()
    tolerance = 0.04 if dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close([q.float() for q in other], plain, atol=tolerance, rtol=0)


def test_other_groups_move_as_under_torchs_adamw():
    ours, theirs = draw([(7,), (5, 3), (2, 4, 4)]), draw([(7,), (5, 3), (2, 4, 4)])
    optimizers = (
        optimizer(ours, is_muon=False),
        torch.optim.AdamW(theirs, lr=0.02, betas=(0.9, 0.95), weight_decay=0.1),
    )
    for _ in range(3):
        for p, q in zip(ours, theirs, strict=True):
            p.grad = q.grad = torch.randn_like(p)
        for each in optimizers:
            each.step()
    torch.testing.assert_close(ours, theirs)


def test_a_step_leaves_the_gradients_and_resumes_exactly_from_its_state():
    first = draw(SHAPES)
    grads = [torch.randn_like(p) for p in first]
    for p, grad in zip(first, grads, strict=True):
        p.grad = grad.clone()
    running = optimizer(first)
    running.step()
    assert all(state["momentum"].shape == p.shape for p, state in running.state.items())

    second = copy.deepcopy(first)
    for p, grad in zip(second, grads, strict=True):
        p.grad = grad
    resumed = optimizer(second)
    resumed.load_state_dict(copy.deepcopy(running.state_dict()))
    running.step()
    resumed.step()
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("elements_at_once", [1, 3000, 2**18])
def test_matrices_of_one_shape_move_together_as_each_does_alone(elements_at_once, monkeypatch):
    """A GPU takes this path for every matrix."""
    monkeypatch.setattr(muon, "gains_from_grams", lambda parameter: False)
    monkeypatch.setattr(muon, "ELEMENTS_AT_ONCE_ON_A_CPU", elements_at_once)
    shapes = [*SHAPES, (8, 40), *SHAPES]
    together = draw(shapes, torch.float64)
    alone = draw(shapes, torch.float64)
    optimizers = optimizer(together), optimizer(alone)
    optimizers[1].backend = "reference"
    for _ in range(2):
        for p, q in zip(together, alone, strict=True):
            p.grad = q.grad = torch.randn_like(p)
        for each in optimizers:
            each.step()
    assert not optimizers[0].usage.bypassed
    torch.testing.assert_close(together, alone, atol=1e-12, rtol=0)
