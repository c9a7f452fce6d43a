"""Which path is chosen, and what the user is told."""

import warnings

import pytest
import torch

from moe_lightning.config.optim import OptimConfig
from moe_lightning.errors import SetupWarning, UserError
from moe_lightning.kernels import backends
from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.transformer import CausalLM
from moe_lightning.training.optim.building import build_optimizer

H100, A100, T4 = (9, 0), (8, 0), (7, 5)


def choose(requested, card, dtype, hidden=64):
    networks = FeedForwardWeights(
        torch.empty(8, 2 * hidden, 32, device="meta"),
        torch.empty(8, 32, hidden, device="meta"),
        None,
        None,
        "swiglu",
    )
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SetupWarning)
        patch.setattr(torch.cuda, "get_device_capability", lambda device: card)
        name = backends.choose_backend(requested, torch.device("cuda" if card else "cpu"), dtype, networks)
    return name, " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    "requested, card, dtype, hidden, expected, said",
    [
        ("auto", None, torch.float32, 64, "sorted", ""),
        ("auto", None, torch.float64, 85, "sorted", ""),
        ("auto", H100, torch.bfloat16, 64, "grouped_mm", ""),
        ("auto", H100, torch.float32, 64, "sorted", "bfloat16"),
        ("auto", H100, torch.bfloat16, 85, "sorted", "multiples of 8"),
        ("auto", A100, torch.bfloat16, 64, "sorted", "Hopper"),
        ("auto", A100, torch.float32, 64, "sorted", "model.backend=triton"),
        ("auto", T4, torch.float16, 64, "sorted", ""),
        ("triton", T4, torch.float16, 64, "triton", "no tensor cores"),
        ("grouped_mm", A100, torch.bfloat16, 64, "grouped_mm", "Hopper"),
        ("grouped_mm", None, torch.float32, 85, "sorted", "multiples of 4"),
        ("grouped_mm", None, torch.float64, 64, "sorted", "float64"),
        ("triton", A100, torch.float16, 85, "triton", ""),
        ("triton", None, torch.float32, 64, "sorted", "needs a GPU"),
        ("reference", H100, torch.float64, 85, "reference", ""),
    ],
)
def test_the_path_and_the_warning(requested, card, dtype, hidden, expected, said, monkeypatch):
    monkeypatch.setattr(backends, "HAS_TRITON", True)
    name, warning = choose(requested, card, dtype, hidden)
    assert name == expected
    assert said in warning if said else not warning


def test_without_triton_the_warning_names_the_extra(monkeypatch):
    monkeypatch.setattr(backends, "HAS_TRITON", False)
    name, warning = choose("triton", H100, torch.bfloat16)
    assert name == "grouped_mm" and "moe-lightning[triton]" in warning


def test_triton_is_advised_only_where_it_would_run(monkeypatch):
    monkeypatch.setattr(backends, "HAS_TRITON", True)
    assert "triton" not in choose("auto", A100, torch.float64)[1]
    monkeypatch.setattr(backends, "HAS_TRITON", False)
    assert "triton" not in choose("auto", A100, torch.float32)[1]


def test_an_unknown_name_is_refused():
    with pytest.raises(UserError, match=r"model\.backend.*'fast'"):
        choose("fast", None, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("backend", ["grouped_mm", "triton"])
def test_a_step_never_waits_for_the_gpu(backend, compiled):
    if backend == "grouped_mm" and backends.grouped_mm_drawback(torch.device("cuda"), torch.bfloat16):
        pytest.skip("on this card grouped_mm loops on the host")
    model = CausalLM(Architecture(vocab_size=256, n_layers=1), backend, seed=0).cuda()
    if compiled:
        model.blocks[0].compile(fullgraph=True)
    optimizer = build_optimizer(model, OptimConfig(name="muon"))
    tokens = torch.randint(256, (4, 128), device="cuda")
    losses = []
    try:
        for mode in ("default", "error", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", torch.bfloat16):
                losses.append(model(tokens, targets=tokens).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < losses[0]
