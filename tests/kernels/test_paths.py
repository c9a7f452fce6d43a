"""The model that one reads is the model that runs: the fast paths against it, under edits and transforms."""

import copy
import importlib.util
import inspect
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from moe_lightning import Architecture, CausalLM, MoEConfig, UserError, generate
from moe_lightning.config.optim import OptimConfig
from moe_lightning.errors import SetupWarning
from moe_lightning.kernels import fast_path, paths
from moe_lightning.kernels.native import declarations, library
from moe_lightning.model import attention, feedforward
from moe_lightning.model.attention import Attention
from moe_lightning.model.norms import RMSNorm
from moe_lightning.training.optim.building import build_optimizer
from tests.kernels.test_experts import assert_near

IDS = torch.randint(23, (2, 20), generator=torch.Generator().manual_seed(0))
both_backends = pytest.mark.parametrize("backend", ["reference", "auto"])


def build(backend, **changes):
    shape = {"vocab_size": 23, "d_model": 16, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "d_ff": 32}
    moe = MoEConfig(4, 2, shared_experts=1, d_expert=8, dense_layers=1)
    arch = Architecture(**{**shape, "init": "torch", "qk_norm": "head", "moe": moe, **changes})
    return CausalLM(arch, backend, seed=0)


def loss_and_gradients(model, **arguments):
    loss = model(IDS, targets=IDS, **arguments).loss
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


@pytest.fixture(autouse=True)
def chunked_loss(monkeypatch):
    monkeypatch.setattr(paths, "chunk_tokens", lambda weight: 16)


def test_every_kernel_was_written_for_the_source_as_it_is():
    """If this fails, make the kernel compute what the method now says, and update `WRITTEN_FOR`."""
    model = build("auto")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SetupWarning)
        model(IDS, targets=IDS).loss.backward()
        build_optimizer(model, OptimConfig(name="muon")).step()
    assert not {str(warning.message) for warning in caught if warning.category is SetupWarning}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"qk_norm": "full", "qkv_bias": True, "rotary_fraction": 0.5, "attention_scale": "d_model"},
        {"qk_norm": None, "positions": "learned", "tie_embeddings": True, "head_bias": True},
        {"activation": "gelu", "ffn_bias": True, "norm": "layernorm"},
    ],
)
def test_the_fast_paths_equal_the_reference(each_kernel_set, changes):
    fast, plain = build("auto", **changes), build("reference", **changes)
    for mask in (None, IDS > 3):
        assert_near(*(loss_and_gradients(model, attention_mask=mask) for model in (fast, plain)), 1e-4)
    assert generate(fast, [[1, 2]], 8, temperature=0) == generate(plain, [[1, 2]], 8, temperature=0)


def test_the_reference_calls_no_kernel():
    model, called = build("reference"), set()
    optimizer = build_optimizer(model, OptimConfig(name="muon"))
    sys.setprofile(
        lambda frame, event, _: called.add((frame.f_globals.get("__name__"), frame.f_code.co_name))
    )
    try:
        model(IDS, targets=IDS).loss.backward()
        optimizer.step()
        generate(model, [[1]], 2)
    finally:
        sys.setprofile(None)
    used = {
        module.split(".", 2)[2] for module, _ in called if str(module).startswith("moe_lightning.kernels.")
    }
    assert used == {"fast_path", "autograd", "precision", "feedforward", "sorting"}
    assert not {"grouped_feed_forward", "sort_by_expert"} & {name for _, name in called}


def test_the_backend_of_a_built_model_can_be_set():
    model = build("auto")
    model.backend = "reference"
    assert {module.backend for module in model.modules() if hasattr(module, "backend")} == {"reference"}
    with pytest.raises(UserError, match="'plain'"):
        model.backend = "plain"


def assert_has_a_window_of_3(model):
    """Through two layers, a token reaches the four after it."""
    changed = torch.cat([IDS[:, :1] + 1, IDS[:, 1:]], dim=1) % 23
    difference = (model(IDS).logits - model(changed).logits).abs().amax((0, 2))
    assert difference[:5].min() > 1e-5 > difference[5:].max()


@both_backends
@pytest.mark.filterwarnings("ignore::moe_lightning.errors.SetupWarning")
def test_a_window_edited_into_the_source_acts(backend, tmp_path, monkeypatch):
    source = inspect.getsource(attention).replace("fill(~visible,", "fill(~visible.triu(-2),")
    (tmp_path / "edited.py").write_text(source)
    spec = importlib.util.spec_from_file_location("edited", tmp_path / "edited.py")
    spec.loader.exec_module(edited := importlib.util.module_from_spec(spec))
    monkeypatch.setattr("moe_lightning.model.block.Attention", edited.Attention)
    assert_has_a_window_of_3(build(backend))
    with pytest.warns(SetupWarning, match=r"Attention\.attend has been edited"):
        build("auto")(IDS)


@both_backends
@pytest.mark.parametrize("how", ["subclass", "patch"])
def test_a_window_by_a_subclass_or_a_patch_acts(backend, how, monkeypatch):
    stock = Attention.attend

    def attend(self, qkv, context):
        return stock(
            self, qkv, context._replace(visibility=torch.ones(20, 20, dtype=torch.bool).tril().triu(-2))
        )

    if how == "patch":
        monkeypatch.setattr(Attention, "attend", attend)
    else:
        windowed = type("Windowed", (Attention,), {"attend": attend})
        monkeypatch.setattr("moe_lightning.model.block.Attention", windowed)
    assert_has_a_window_of_3(build(backend))


@pytest.mark.parametrize(
    "owner, name",
    [(attention, "rotate"), (feedforward, "feed_forward"), (RMSNorm, "forward"), (CausalLM, "project")],
)
def test_a_patch_to_what_a_kernel_covers_acts(each_kernel_set, owner, name, monkeypatch):
    before, stock = loss_and_gradients(build("auto")), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: 2 * stock(*arguments))
    after = loss_and_gradients(build("auto"))
    assert_near(after, loss_and_gradients(build("reference")), 1e-4)
    assert not torch.allclose(after[0], before[0])


def test_a_hook_on_any_module_acts(each_kernel_set):
    models = build("auto"), build("reference")
    before = models[0](IDS, targets=IDS).loss
    for name, module in models[0].named_modules():
        if not list(module.parameters(recurse=False)) or name.endswith("router"):
            continue
        hooks = [m.get_submodule(name).register_forward_hook(lambda _, __, y: y * 3) for m in models]
        fast, plain = (model(IDS, targets=IDS).loss for model in models)
        torch.testing.assert_close(fast, plain)
        assert fast != before, name
        for hook in hooks:
            hook.remove()


def test_positions_that_learn_get_their_gradient(each_kernel_set):
    positions = torch.arange(20.0, requires_grad=True)
    losses = [build(name)(IDS, positions=positions, targets=IDS).loss for name in ("auto", "reference")]
    assert_near(*(torch.autograd.grad(loss, positions) for loss in losses), 1e-4)


def as_function(model):
    """The loss as a function of the weights, the weights, and a direction to move them in."""
    torch.manual_seed(0)
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    direction = {name: torch.randn(weight.shape).to(weight) for name, weight in weights.items()}
    return lambda w, ids=IDS: functional_call(model, w, ids, {"targets": ids}).loss, weights, direction


@pytest.fixture(scope="module")
def hessian_product():
    """By central differences of the gradient, in float64."""
    gradients = []
    for step in (1e-7, -1e-7):
        model = build("auto").double()
        _, weights, direction = as_function(model)
        for name, weight in weights.items():
            weight += step * direction[name]
        gradients.append(loss_and_gradients(model)[1:])
    return [((ahead - behind) / 2e-7).float() for ahead, behind in zip(*gradients, strict=True)]


def second_derivatives(model):
    parameters, direction = list(model.parameters()), as_function(model)[2]
    gradients = torch.autograd.grad(model(IDS, targets=IDS).loss, parameters, create_graph=True)
    return torch.autograd.grad(gradients, parameters, list(direction.values()))


def test_second_derivatives_are_right_on_the_reference(hessian_product):
    assert_near(second_derivatives(build("reference")), hessian_product, 1e-3)


@pytest.mark.parametrize("part", ["final_norm", "blocks.0.attention", "blocks.0.ffn", "blocks.1.ffn.experts"])
def test_second_derivatives_are_refused_or_right_on_each_fast_path(each_kernel_set, part, hessian_product):
    model = build("reference")
    model.get_submodule(part).backend = "auto"
    if library.LIBRARY is None and part in ("final_norm", "blocks.0.ffn"):  # torch's own operators
        assert_near(second_derivatives(model), hessian_product, 1e-3)
        return
    with pytest.raises(RuntimeError, match=r"second derivatives.*reference|attention.* is not implemented"):
        second_derivatives(model)


@both_backends
def test_torch_func_and_forward_mode_are_right(backend, hessian_product):
    model = build(backend)
    loss, weights, direction = as_function(model)
    gradients = loss_and_gradients(model)[1:]
    assert_near(grad(loss)(weights).values(), gradients, 1e-4)
    assert_near(jvp(grad(loss), (weights,), (direction,))[1].values(), hessian_product, 1e-3)

    per_sequence = vmap(grad(loss), in_dims=(None, 0))(weights, IDS[:, None])
    assert_near([stacked.mean(0) for stacked in per_sequence.values()], gradients, 1e-4)

    slope = sum((g * d).sum() for g, d in zip(gradients, direction.values(), strict=True))
    with torch.no_grad(), forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(weight, direction[name]) for name, weight in weights.items()}
        assert_near([forward_ad.unpack_dual(loss(duals)).tangent], [slope], 1e-4)


@both_backends
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda function, ids: make_fx(function)(ids)])
def test_a_trace_is_right_on_other_tokens(backend, trace):
    model, other = build(backend).requires_grad_(False), (IDS + 5) % 23
    traced = trace(lambda ids: model(ids).logits, IDS)
    assert_near([traced(other)], [model(other).logits], 1e-5)


@both_backends
def test_meta_and_fake_tensors_give_the_shapes(backend):
    assert build(backend).to("meta")(IDS.to("meta")).logits.shape == (2, 20, 23)
    model = build(backend)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert model(mode.from_tensor(IDS)).logits.shape == (2, 20, 23)


def test_a_block_compiles_as_one_graph():
    torch.compiler.reset()
    model = build("auto")
    expected = loss_and_gradients(model)
    model.blocks[1].compile(backend="aot_eager", fullgraph=True)
    assert_near(loss_and_gradients(model), expected, 1e-4)


def outcome(model):
    try:
        logits = model(IDS).logits
        logits.sum().backward()
        return [logits, torch.tensor(generate(model, [[1]], 2, temperature=0))]
    except (RuntimeError, IndexError, ValueError):
        return None


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.bfloat16(),
        lambda y: y.double(),
        lambda y: y[..., ::2],
        lambda y: y[:1],
        lambda y: y[:, :7],
        lambda y: y.mT.contiguous().mT,
        lambda y: y.to("meta"),
        lambda y: torch._neg_view(y),
    ],
)
def test_a_hook_that_changes_a_tensors_kind_gives_the_plain_result_or_an_exception(change):
    for name in ("1.attention.qkv", "1.attention.k_norm", "1.attention_norm", "1.ffn_norm", "0.ffn_norm"):
        models = build("auto"), build("reference")
        for model in models:
            model.blocks.get_submodule(name).register_forward_hook(lambda _, __, y: change(y))
        fast, plain = map(outcome, models)
        if fast is not None and plain is not None:
            assert_near(fast, plain, 0.02)


@pytest.mark.skipif(library.LIBRARY is None, reason="needs the compiled kernels")
@pytest.mark.parametrize("name", ["attention.q_norm.weight", "ffn.experts.w_in", "ffn_norm.weight"])
@pytest.mark.parametrize("change", [lambda w: w.bfloat16(), lambda w: w[:1].clone()])
def test_a_weight_that_changes_before_the_backward_pass_never_reaches_a_kernel(name, change):
    model = build("auto")
    loss, weight = model(IDS, targets=IDS).loss, model.blocks[1].get_parameter(name)
    weight.data = change(weight.data)
    with pytest.raises(RuntimeError, match="changed its shape or dtype"):
        loss.backward()


def test_a_tensor_without_memory_never_reaches_a_kernel():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="cannot read"):
        declarations.addresses([freed])


def test_a_copy_and_a_method_with_no_source_still_run():
    model = build("reference")
    assert copy.deepcopy(model).blocks[0].attention.backend == "reference"
    typed = fast_path.fast_path(paths.fast_norm)(eval("lambda self, x: F.relu(x)", {"F": F}))
    with pytest.warns(SetupWarning, match="edited"):
        assert typed(RMSNorm(2, 1e-5), torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


@both_backends
@pytest.mark.parametrize("shape", [(0, 20), (2, 0)])
@pytest.mark.parametrize("capacity_factor", [None, 1.0])
def test_an_empty_batch_gives_empty_logits(each_kernel_set, backend, shape, capacity_factor):
    model = build(backend, moe=MoEConfig(4, 2, shared_experts=1, capacity_factor=capacity_factor))
    logits = model(torch.zeros(shape, dtype=torch.long)).logits
    logits.sum().backward()
    assert logits.shape == (*shape, 23) and not model.blocks[0].ffn.experts.w_in.grad.any()


@pytest.mark.parametrize("backend", ["reference", "sorted", "grouped_mm"])
@pytest.mark.parametrize("expert", [-2, 4, 256])
@torch.no_grad()
def test_an_expert_that_does_not_exist_is_an_error(each_kernel_set, backend, expert):
    model = build(backend)
    router = model.moe_layers()[0].router
    router.select = lambda scores, ids: torch.full((len(scores), 2), expert)
    router.weigh = lambda scores, experts: torch.ones(experts.shape)
    for ids in (IDS, IDS[:1, :1]):
        with pytest.raises(IndexError, match="from -1 to 3"):
            model(ids)
