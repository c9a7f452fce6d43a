"""Attention by document against each document on its own, and what it costs on a device."""

import random
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from moe_lightning import Architecture, CausalLM
from moe_lightning.kernels import documents
from moe_lightning.kernels.native import library


def build(backend="auto", context_length=100, **settings):
    arch = Architecture(
        30, 16, 1, 4, context_length=context_length, d_ff=16, moe=None, init="torch", **settings
    )
    return CausalLM(arch, backend, seed=0)


def draw_documents(rng, batch, time):
    """Runs of equal ids, from single tokens to some that span several of the kernel's blocks."""
    rows = []
    for _ in range(batch):
        lengths = [rng.choice([1, 2, 7, 31, 32, 33, 70]) for _ in range(time)]
        rows.append(torch.repeat_interleave(torch.tensor(lengths))[:time])
    return torch.stack(rows)


def logits_and_gradients(model, logits):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)
    return logits, torch.autograd.grad(logits, list(model.parameters()), weights)


def each_alone(model, ids, document_ids):
    logits = torch.zeros(*ids.shape, 30)
    for row, numbers in enumerate(document_ids):
        for number in numbers.unique():
            logits[row, numbers == number] = model(ids[row, numbers == number][None]).logits[0]
    return logits


@pytest.mark.parametrize("seed", range(12))
def test_logits_and_gradients_are_those_of_each_document_alone(each_kernel_set, seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    settings = {
        "n_kv_heads": rng.choice([1, 2, 4]),
        "qk_norm": rng.choice([None, "head", "full"]),
        "positions": rng.choice(["rotary", "rotary", "learned"]),
        "rotary_fraction": rng.choice([0.5, 1.0]),
    }
    ids = torch.randint(30, (rng.choice([1, 3]), [100, 1, 64, 97][seed % 4]))
    is_interleaved = seed % 6 == 0
    document_ids = torch.randint(-1, 2, ids.shape) if is_interleaved else draw_documents(rng, *ids.shape)
    reference = build("reference", **settings)
    expected = logits_and_gradients(reference, each_alone(reference, ids, document_ids))

    monkeypatch.setattr(documents, "MAX_BATCH", 2)
    monkeypatch.setattr(documents.Documents, "visible", Mock(side_effect=AssertionError("built a mask")))
    model = build(**settings)
    found = logits_and_gradients(model, model(ids, document_ids=document_ids).logits)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_no_token_sees_the_padding_in_its_document(backend):
    model = build(backend)
    ids = torch.arange(16).view(2, 8)
    document_ids = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1]] * 2)
    real = torch.tensor([[1, 1, 1, 1, 1, 0, 0, 0], [0, 1, 1, 1, 0, 1, 1, 0]]).bool()
    found = model(ids, real, document_ids=document_ids).logits
    expected = each_alone(model, ids, document_ids.masked_fill(~real, 2))
    torch.testing.assert_close(found[real], expected[real])
    assert found.isfinite().all()


@pytest.mark.skipif(library.LIBRARY is None, reason="the kernels are not built")
def test_packed_rows_run_in_the_compiled_kernel(monkeypatch):
    monkeypatch.setattr(documents, "sort_into_buckets", Mock(side_effect=AssertionError("ran on torch")))
    ids = torch.arange(16).view(2, 8)
    build()(ids, ids % 8 < 6, document_ids=ids // 3, targets=ids).loss.backward()


def test_a_compiled_block_does_not_compile_again_for_other_documents():
    torch._dynamo.reset()
    counter = CompileCounter()
    model = build()
    model.blocks[0].compile(backend=counter)
    ids = torch.randint(30, (2, 100))
    frames = []
    for seed in range(3):
        document_ids = draw_documents(random.Random(seed), 2, 100)
        expected = build()(ids, document_ids=document_ids).logits
        torch.testing.assert_close(model(ids, document_ids=document_ids).logits, expected)
        frames.append(counter.frame_count)
    assert 0 < frames[0] == frames[-1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_it_stays_near_the_reference(each_kernel_set, device, dtype):
    ids = torch.randint(30, (3, 100), generator=torch.Generator().manual_seed(0)).to(device)
    document_ids = draw_documents(random.Random(0), 3, 100).to(device)
    reference = build("reference", head_dim=16, n_kv_heads=2).to(device)
    logits, gradients = logits_and_gradients(reference, reference(ids, document_ids=document_ids).logits)
    model = build(head_dim=16, n_kv_heads=2).to(device)
    with torch.autocast(device, dtype):
        found = model(ids, document_ids=document_ids).logits.float()
    found, found_gradients = logits_and_gradients(model, found)
    for actual, expected in zip([found, *found_gradients], [logits, *gradients], strict=True):
        assert (actual - expected).norm() < 0.03 * expected.norm()


def costs_of_a_step(contexts):
    from tests.pretend_device import LARGEST, WAITS

    costs = []
    for time in contexts:
        model = build(context_length=time, n_kv_heads=2)
        ids = torch.arange(time)[None] % 30
        document_ids = (torch.arange(time)[None] - time // 2).clamp(min=0) // 37  # one long, many short
        expected = model(ids, document_ids=document_ids, targets=ids).loss.item()
        model.to("pretend")
        ids, document_ids = ids.to("pretend"), document_ids.to("pretend")
        LARGEST.clear()
        WAITS.clear()
        loss = model(ids, document_ids=document_ids, targets=ids).loss
        loss.backward()
        costs.append((max(LARGEST.values()), dict(WAITS)))
        assert loss.item() == pytest.approx(expected, abs=1e-5)
    return costs


def test_on_a_device_memory_is_linear_in_the_context_and_a_step_waits_once(on_device):
    (short, waits), (long, _) = on_device(costs_of_a_step, [512, 2048]).value
    assert long <= 4.1 * short
    assert long < 2048**2 / 4  # in bytes, of which a mask has one for each pair of tokens
    assert waits == {"kernels/documents.py:buckets": 1}
