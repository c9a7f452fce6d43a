"""The compiled CPU kernels, for each instruction set that this machine has, against the reference.

Most expected values are computed in float64.
"""

import copy
import random
import shutil

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moe_lightning.kernels import cross_entropy
from moe_lightning.kernels.native import experts as experts_kernel
from moe_lightning.kernels.native import files, head, library, linear
from moe_lightning.model.architecture import Architecture, MoEConfig
from moe_lightning.model.attention import Attention, KVCache
from moe_lightning.model.feedforward import FeedForward
from moe_lightning.model.norms import RMSNorm
from moe_lightning.model.rotary import rotation_at
from moe_lightning.model.transformer import CausalLM
from moe_lightning.training.optim.muon import MuonWithAdamW
from tests.contexts import context_for
from tests.kernels import test_cross_entropy as losses
from tests.kernels.test_experts import assert_near, gradients, problem, results, run_experts

SETS = {"avx2": ["avx2"], "avx512": ["avx2", "avx512"]}.get(library.INSTRUCTIONS, [])
pytestmark = pytest.mark.skipif(not library.SUPPORTED, reason="needs x86-64 Linux with AVX2")


class Spy:
    def __init__(self, loaded):
        self.loaded, self.calls = loaded, set()

    def __getattr__(self, name):
        self.calls.add(name)
        return getattr(self.loaded, name)


@pytest.fixture(params=SETS)
def called(request, monkeypatch):
    """The names of the kernels that have run."""
    loaded = library.load(request.param)
    assert loaded is not None, "the kernels are not built: run `make install`"
    monkeypatch.setattr(library, "LIBRARY", spy := Spy(loaded))
    threads = torch.get_num_threads()
    yield spy.calls
    torch.set_num_threads(threads)


def start(seed):
    torch.manual_seed(seed)
    torch.set_num_threads([2, 1, 3][seed % 3])
    return random.Random(seed).choice


def assert_equals_float64(module, run, x, tolerance=1e-5):
    grad, outcomes = torch.randn_like(x), []
    exact = copy.deepcopy(module).double()
    exact.backend = "reference"
    for part in (module, exact):
        given = x.to(next(part.parameters())).requires_grad_()
        y = run(part, given)
        gradients = torch.autograd.grad(y, [given, *part.parameters()], grad.to(y))
        outcomes.append([t.float() for t in (y, *gradients)])
    assert_near(*outcomes, tolerance)


@pytest.mark.parametrize("seed", range(24))
def test_experts(called, seed):
    draw = start(seed)
    experts = draw([1, 3, 8, 40])
    inputs = problem(
        tokens=draw([1, 7, 300, 1300]),
        d=draw([3, 32, 64, 150]),
        hidden=draw([1, 24, 128, 277]),
        experts=experts,
        k=draw(range(1, min(experts, 3) + 1)),
        skew=draw([0, 1, 100]),
    )
    expected = results("reference", *inputs)
    assert_near(results("sorted", *inputs), expected, 1e-5)
    with torch.no_grad():
        assert_near([run_experts("sorted", *inputs)], expected[:1], 1e-5)
        first = [t[:1] for t in inputs[:3]]
        assert_near([run_experts("sorted", *first, inputs[3])], [expected[0][:1]], 1e-4)
    assert {"experts_forward", "experts_backward", "lone_token"} <= called


def test_threads_that_race_for_the_parts_give_the_same_bits(called):
    start(0)
    inputs = problem(tokens=2000, d=32, hidden=32, skew=1)
    expected = results("sorted", *inputs)
    for _ in range(5):
        torch.testing.assert_close(results("sorted", *inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("expert", [-1, 5, 256])
@pytest.mark.parametrize("tokens", [1, 9])
def test_an_expert_that_does_not_exist_is_refused(called, expert, tokens):
    x, experts, weights, networks = problem(tokens, experts=5)
    with torch.no_grad(), pytest.raises(IndexError, match="from 0 to 4"):
        run_experts("sorted", x, torch.full_like(experts, expert), weights, networks)


@pytest.mark.parametrize("seed", range(6))
def test_dense_network(called, seed):
    draw = start(seed)
    network = FeedForward(Architecture(d_model=40, init="torch"), draw([20, 200]))
    x = torch.randn(draw([1, 50, 700]), 2, 40).transpose(0, 1) * draw([1, 100])
    assert_equals_float64(network, lambda part, x: part(x), x)
    with torch.no_grad():
        assert_near([network(x[:1, :1])], [network(x)[:1, :1]], 1e-5)
    assert {"experts_backward", "lone_token"} <= called


@pytest.mark.parametrize("seed", range(6))
def test_norm(called, seed):
    draw = start(seed)
    module = RMSNorm(width := draw([3, 16, 131]), 1e-5)
    torch.nn.init.normal_(module.weight)
    x = torch.randn(draw([1, 400]), 3, width) * draw([1e-3, 1, 1e3])
    assert_equals_float64(module, lambda part, x: part(x), x)
    assert "norm_backward" in called


def attention_for(draw):
    arch = Architecture(
        d_model=16,
        n_kv_heads=draw([1, 2, 4]),
        head_dim=draw([4, 24, 32, 80]),
        qk_norm=draw([None, "head"]),
        rotary_fraction=draw([0.5, 1.0]),
        qkv_bias=False,
        attention_scale=draw(["head_dim", "d_model"]),
    )
    attention, rotary = Attention(arch, 0), draw([True, True, False])
    for parameter in attention.parameters():
        torch.nn.init.normal_(parameter, std=0.4)

    def run(part, x, cache=None):
        positions = torch.arange(x.shape[1]) + (cache.length if cache else 0)
        rotation = rotation_at(positions, arch.d_rotary, 100.0, x.dtype) if rotary else None
        return part(x, context_for(x, rotation, cache))

    return attention, run


@pytest.mark.parametrize("seed", range(18))
def test_attention(called, seed):
    draw = start(seed)
    x = torch.randn(draw([1, 3]), draw([2, 31, 32, 33, 64, 170]), 16)
    assert_equals_float64(*attention_for(draw), x, 5e-5)
    assert "attention_backward" in called


@pytest.mark.parametrize("seed", range(9))
@torch.no_grad()
def test_attention_with_a_cache(called, seed):
    draw = start(seed)
    (attention, run), x, cache = attention_for(draw), torch.randn(draw([1, 3]), 20, 16), KVCache(20)
    steps = []
    for token in x.split(1, dim=1):
        steps.append(run(attention, token, cache))
        cache.length += 1
    with pytest.raises(IndexError, match="no room"):
        run(attention, token, cache)
    attention.backend = "reference"
    assert_near([torch.cat(steps, 1)], [run(attention.double(), x.double()).float()], 1e-5)
    assert "attention_step" in called


@pytest.mark.parametrize("seed", range(3))
def test_muon(called, seed):
    start(seed)
    shapes = [(1, 5), (7, 7), (3, 40, 17), (2, 64, 130), (192, 128)]
    single = [torch.randn(shape) / 10 for shape in shapes]
    double = [weights.double() for weights in single]
    groups = [[{"params": p, "lr": 0.1, "weight_decay": 0.2, "muon": True}] for p in (single, double)]
    optimizers = [MuonWithAdamW(group, (0.9, 0.95), 1e-8, 0.9) for group in groups]
    optimizers[1].backend = "reference"
    for scale in (0, 1, 1e-3):
        for ours, exact in zip(single, double, strict=True):
            ours.grad = torch.randn_like(ours) * scale
            exact.grad = ours.grad.double()
        for optimizer in optimizers:
            optimizer.step()
    assert_near(single, [weights.float() for weights in double], 2e-5)
    assert "muon_update" in called


def small_model():
    return CausalLM(Architecture(vocab_size=11, d_model=16, n_layers=1, d_ff=32, moe=MoEConfig(4, 2)), seed=0)


@pytest.mark.parametrize("name", ["attention.qkv.weight", "ffn.experts.w_in", "ffn.router.weight"])
def test_a_weight_that_is_not_finite_shows_in_the_loss(called, name):
    model, tokens = small_model(), torch.arange(40).view(2, 20) % 11
    model.blocks[0].get_parameter(name).data[..., 0, 0] = torch.nan
    assert model(tokens, targets=tokens).loss.isnan() and "experts_forward" in called


def test_a_counter_of_flops_sees_torch_s_operators(called):
    with FlopCounterMode(display=False) as counter:
        small_model()(torch.zeros(2, 20, dtype=torch.long))
    assert counter.get_total_flops() > 0 and not called


def test_the_model_is_the_same_without_the_kernels(called, monkeypatch):
    model, tokens, outcomes = small_model(), torch.arange(40).view(2, 20) % 11, []
    for _ in range(2):
        called.clear()
        loss = model(tokens, targets=tokens).loss
        outcomes.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
        assert bool(called) == (library.LIBRARY is not None)
        monkeypatch.setattr(library, "LIBRARY", None)
    assert_near(*outcomes, 1e-4)


def test_a_library_built_from_other_source_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FOLDER", shutil.copytree(files.FOLDER, tmp_path / "native"))
    assert library.load("avx2") is not None
    (files.FOLDER / "norm.h").write_text("// changed")
    monkeypatch.setattr(library, "LIBRARY", library.load("avx2"))
    assert library.LIBRARY is None and "install the package again" in library.describe_kernels()


@pytest.fixture
def rounds(called, monkeypatch):
    """The kernels as on an AMD processor, wherever they can multiply in bfloat16."""
    if "avx512" not in library.LIBRARY.loaded._name or not torch.cpu.get_capabilities()["avx512_bf16"]:
        pytest.skip("needs AVX512-BF16")
    monkeypatch.setattr(library, "bfloat16_unit", lambda: "avx512")
    monkeypatch.setattr(library, "is_amd", lambda: True)
    return called


def assert_multiplies(seed, dtype):
    draw = start(seed)
    rows, depth, columns = (
        draw([1, 7, 130, 801]),
        draw([1, 2, 33, 256, 257, 601]),
        draw([1, 31, 65, 600, 1100]),
    )
    layouts = [lambda m: m, lambda m: m.T.contiguous().T, lambda m: m.repeat_interleave(2, 1)[:, ::2]]
    a, b = draw(layouts)(torch.randn(rows, depth)), draw(layouts)(torch.randn(depth, columns))
    expected, start_from = a.to(dtype).double() @ b.to(dtype).double(), torch.randn(rows, columns)
    assert_near([linear.matmul(a, b, dtype)], [expected.float()], 1e-6)
    assert_near([linear.matmul(a, b, dtype, start_from.clone())], [(start_from + expected).float()], 1e-6)


@pytest.mark.parametrize("seed", range(18))
def test_product(called, seed):
    assert_multiplies(seed, torch.float32)


@pytest.mark.parametrize("seed", range(36))
def test_the_rounded_product_is_the_exact_one_of_rounded_numbers(rounds, seed):
    assert_multiplies(seed, torch.bfloat16)


def test_a_product_of_matrices_that_do_not_fit_is_refused(called):
    a = torch.ones(4, 4)
    for b, add_to in [
        (a[:3], None),
        (a.int(), None),
        (a, torch.ones(3, 4)),
        (a, a.clone().T),
        (a.to("meta"), None),
    ]:
        with pytest.raises(RuntimeError, match=r"changed its shape|cannot read this tensor"):
            linear.matmul(a, b, torch.float32, add_to)


@pytest.mark.parametrize("seed", range(9))
def test_experts_under_autocast(rounds, seed):
    draw = start(seed)
    inputs = x, experts, weights, networks = problem(
        draw([7, 300, 1300]), d=draw([3, 64, 301]), hidden=draw([24, 277]), skew=draw([0, 100])
    )
    empty, found = torch.rand(experts.shape) < draw([0, 0.5]), []
    for backend in ("sorted", "reference"):
        with torch.autocast("cpu", enabled=backend == "sorted"):
            y = run_experts(backend, x, experts, weights.masked_fill(empty, 0), networks, empty)
        found.append((y, *gradients(y, *inputs)))
    assert_near(*found, 1e-2)
    assert "experts_backward" in rounds and not torch.allclose(found[0][0], found[1][0], rtol=1e-4, atol=0)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_a_wide_model_equals_the_reference(request, called, mixed, bias, monkeypatch):
    """With every limit lowered, so that a small model is taken for a wide one."""
    if mixed:
        request.getfixturevalue("rounds")
    for module in (linear, experts_kernel):
        monkeypatch.setattr(module, "outruns_torch", lambda: True)
    for module, name in [(linear, "MIN_SIDE"), (linear, "MIN_BLOCK_ROWS"), (experts_kernel, "MAX_MATRIX")]:
        monkeypatch.setattr(module, name, 4)
    monkeypatch.setattr(cross_entropy, "CPU_CHUNK_LOGITS", 1)
    start(0)
    biases = dict.fromkeys(["qkv_bias", "attention_output_bias", "head_bias"], bias)
    # Every token visits every expert, so that no rounding can change a route.
    moe = MoEConfig(2, 2, shared_experts=1)
    arch = Architecture(vocab_size=37, d_model=32, n_layers=1, d_ff=32, init="torch", moe=moe, **biases)
    tokens, found = torch.randint(37, (3, 50)), []
    for backend in ("auto", "reference"):
        model, dtypes = CausalLM(arch, backend, seed=0), []
        for part in (model.blocks[0].attention, model.blocks[0].ffn.shared):
            part.register_forward_hook(lambda _, __, y, dtypes=dtypes: dtypes.append(y.dtype))
        with torch.autocast("cpu", enabled=mixed):
            loss = model(tokens, targets=tokens).loss
            each = model(tokens, targets=tokens.masked_fill(tokens < 5, -100), reduction="none").loss
        found.append(
            [loss, each, *torch.autograd.grad(loss + each.square().mean(), list(model.parameters()))]
        )
        assert set(dtypes) == {torch.bfloat16 if mixed else torch.float32}
    assert_near(*found, 3e-2 if mixed else 1e-4)
    assert {"matmul", "experts_backward", "attention_backward", "norm_backward"} <= called

    model.backend, seen = "auto", []
    for layer in (model.blocks[0].attention.qkv, model.blocks[0].attention.output):
        layer.register_forward_hook(lambda layer, *_: seen.append(layer))
    model(tokens)
    assert len(seen) == 2


@pytest.fixture
def any_head(monkeypatch):
    monkeypatch.setattr(head, "MIN_LOGITS", 1)
    monkeypatch.setattr(head, "outruns_torch", lambda: True)


def head_problem(tokens=200, vocab=101, width=32, bias=True, size=1.0):
    hidden = (torch.randn(1, tokens, 2 * width) * size)[..., ::2].requires_grad_()
    weight = (torch.randn(vocab, width) / width**0.5).requires_grad_()
    offsets = torch.randn(vocab, requires_grad=True) if bias else None
    targets = torch.randint(vocab, (1, tokens)).masked_fill(torch.rand(1, tokens) < 0.3, -100)
    return hidden, weight, offsets, targets


def assert_head_equals_float64(inputs, reduction, tolerance=1e-5):
    exact = [None if t is None else t.double() for t in inputs[:3]] + [inputs[3]]
    expected = [t.float() for t in losses.results(losses.plain(*exact, reduction), exact)]
    found = losses.results(cross_entropy.chunked_cross_entropy(*inputs, reduction), inputs)
    assert_near(found, expected, tolerance)
    again = losses.results(cross_entropy.chunked_cross_entropy(*inputs, reduction), inputs)
    assert all(map(torch.equal, found, again))
    with torch.inference_mode():
        assert torch.equal(cross_entropy.chunked_cross_entropy(*inputs, reduction), found[0])


@pytest.mark.parametrize("seed", range(24))
def test_head(called, any_head, seed):
    draw = start(seed)
    size = draw([1.0, 1.0, 100.0])
    inputs = head_problem(
        tokens=draw([192, 193, 255, 700]),
        vocab=draw([2, 96, 101, 1031]),
        width=draw([1, 7, 32, 40, 48, 80, 150]),
        bias=draw([False, True]),
        size=size,
    )
    assert_head_equals_float64(inputs, draw(["mean", "none"]), 1e-5 if size == 1 else 1e-4)
    assert "head_losses" in called


def test_the_head_takes_forbidden_words_and_logits_far_below_zero(called, any_head):
    start(0)
    hidden, weight, bias, targets = head_problem()
    bias = (bias - 200).index_fill(0, torch.tensor([0, 100]), -torch.inf)
    targets = targets.masked_fill((targets == 0) | (targets == 100), -100)
    assert_head_equals_float64((hidden, weight, bias, targets), "none", 1e-4)


def test_the_head_counts_a_long_tail_of_unlikely_words(called):
    start(1)
    bias = torch.full((30_000,), -17.0).index_fill(0, torch.tensor(0), 0.0)
    inputs = torch.zeros(1, 64, 1), torch.zeros(30_000, 1), bias, torch.zeros(1, 64, dtype=torch.long)
    loss = cross_entropy.chunked_cross_entropy(*inputs, "mean")
    assert loss.item() == pytest.approx(bias.double().logsumexp(0).item(), abs=1e-5)
    assert "head_losses" in called


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_reaches_the_loss(called, any_head, value):
    start(0)
    hidden, weight, bias, targets = head_problem()
    bias = bias.index_fill(0, torch.tensor(50), value)
    each = cross_entropy.chunked_cross_entropy(hidden, weight, bias, targets, "none")
    assert torch.equal(each.isnan(), targets != -100)


@pytest.mark.parametrize("target", [-1, 101, 2**40])
def test_the_head_refuses_a_target_outside_the_vocabulary(called, any_head, target):
    start(0)
    inputs = head_problem()
    inputs[3][0, -1] = target
    with pytest.raises(IndexError, match="from 0 to 100"):
        cross_entropy.chunked_cross_entropy(*inputs, "mean")


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_with_a_small_vocabulary_uses_the_head_kernel(called, tied):
    start(0)
    arch = Architecture(vocab_size=1000, d_model=48, n_layers=1, d_ff=48, tie_embeddings=tied)
    tokens = torch.randint(1000, (3, 50))
    found = []
    for backend in ("auto", "reference"):
        model = CausalLM(arch, backend, seed=0)
        loss = model(tokens, targets=tokens.roll(1)).loss
        found.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    assert_near(*found, 1e-4)
    assert "head_losses" in called


def test_beside_amx_small_experts_stay_in_float32_and_a_dense_network_does_not(called, monkeypatch):
    monkeypatch.setattr(library, "bfloat16_unit", lambda: "amx")
    start(0)
    inputs = x, experts, weights, networks = problem(300, d=64, hidden=24)
    found = []
    for mixed in (True, False):
        with torch.autocast("cpu", enabled=mixed):
            y = run_experts("sorted", x, experts, weights, networks)
            dense = networks._replace(w_in=networks.w_in[0], w_out=networks.w_out[0])
            assert experts_kernel.supports_dense(x, dense) != mixed
        found.append((y, *gradients(y, *inputs)))
    assert all(map(torch.equal, *found)) and "experts_backward" in called


def test_without_bfloat16_instructions_torch_multiplies(called, monkeypatch):
    monkeypatch.setattr(library, "bfloat16_unit", lambda: None)
    with torch.autocast("cpu"):
        small_model()(torch.zeros(2, 20, dtype=torch.long))
    assert "norm_forward" in called and not {"experts_forward", "matmul"} & called
