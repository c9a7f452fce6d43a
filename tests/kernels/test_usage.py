"""Only a change to the code bypasses a kernel, and a model can tell afterwards what really ran."""

import importlib.util
import inspect
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from moe_lightning.config.optim import OptimConfig
from moe_lightning.errors import SetupWarning
from moe_lightning.kernels import paths
from moe_lightning.kernels.native import library
from moe_lightning.kernels.usage import bypassed_fast_paths, expert_backend_used
from moe_lightning.model import feedforward
from moe_lightning.model.feedforward import Experts
from moe_lightning.training.optim.building import build_optimizer
from tests.kernels.test_paths import IDS, build

LINE = "        y = torch.zeros_like(x)\n"


def trained(model):
    model(IDS, targets=IDS).loss.backward()
    return model


@pytest.fixture
def edit_experts(tmp_path, monkeypatch):
    def edit(old, new):
        source = inspect.getsource(feedforward)
        assert old in source
        (tmp_path / "edited.py").write_text(source.replace(old, new))
        spec = importlib.util.spec_from_file_location("edited", tmp_path / "edited.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "edited", module)
        spec.loader.exec_module(module)
        monkeypatch.setattr("moe_lightning.model.moe.Experts", module.Experts)

    return edit


@pytest.mark.parametrize(
    "backend, used", [("auto", "sorted"), ("grouped_mm", "grouped_mm"), ("reference", "reference")]
)
def test_unchanged_code_bypasses_nothing(backend, used):
    model = trained(build(backend))
    optimizer = build_optimizer(model, OptimConfig(name="muon"))
    optimizer.step()
    assert bypassed_fast_paths(model, optimizer) == {}
    assert expert_backend_used(model) == used


def test_a_dense_model_has_no_expert_backend():
    assert expert_backend_used(trained(build("auto", moe=None))) is None


def test_the_backend_is_that_of_the_latest_training_pass_and_not_the_one_asked_for():
    with pytest.warns(SetupWarning, match="float64"):
        model = trained(build("grouped_mm").double())
    model.backend = "reference"
    model.eval()(IDS)
    assert expert_backend_used(model) == "sorted"
    assert expert_backend_used(trained(model.train())) == "reference"


@pytest.mark.filterwarnings("error::moe_lightning.errors.SetupWarning")
@pytest.mark.parametrize(
    "old, new",
    [
        (LINE, "        # A comment.\n" + LINE),
        (LINE, "# At the margin, and not ASCII: ∑\n\n" + LINE),
        (LINE, "        y = (torch.zeros_like(\n  x,\n        ))  # after it\n"),
        ("y[t] = sum over k", "Another docstring.\nAt the margin"),
        ('"swiglu"', "'swiglu'"),
        ("x: Tensor", "x: torch.Tensor"),
        ("    ", "\t"),
    ],
)
def test_comments_docstrings_and_layout_choose_no_kernel(edit_experts, old, new):
    edit_experts(old, new)
    model = trained(build("auto"))
    assert bypassed_fast_paths(model) == {}
    assert expert_backend_used(model) == "sorted"


@pytest.mark.parametrize(
    "old, new", [(LINE, LINE.replace("zeros", "ones")), ("F.silu(gate)", "F.relu(gate)")]
)
def test_an_edit_acts_and_is_recorded(edit_experts, old, new):
    stock = build("auto")
    edit_experts(old, new)
    model = build("auto")
    with pytest.warns(SetupWarning, match=r"Experts\.forward has been edited"):
        assert not torch.allclose(model(IDS).logits, stock(IDS).logits)
    assert bypassed_fast_paths(model) == {"Experts.forward": "edited"}
    assert expert_backend_used(model) == "reference"
    assert bypassed_fast_paths(stock) == {}


class OwnExperts(Experts):
    def forward(self, x, *rest):
        return x


class ScaledExperts(Experts):
    def forward(self, *arguments):
        return 2 * super().forward(*arguments)


@pytest.mark.parametrize(
    "cls, bypassed, used",
    [
        (OwnExperts, {"Experts.forward": f"overridden by {__name__}.OwnExperts"}, "reference"),
        (ScaledExperts, {}, "sorted"),
    ],
)
def test_an_override_bypasses_the_kernel_unless_it_calls_it(cls, bypassed, used, monkeypatch):
    monkeypatch.setattr("moe_lightning.model.moe.Experts", cls)
    model = trained(build("auto"))
    assert bypassed_fast_paths(model) == bypassed
    assert expert_backend_used(model) == used
    assert bypassed_fast_paths(trained(build("reference"))) == {}


def test_a_patch_is_remembered_after_it_is_undone(monkeypatch):
    model = build("auto")
    optimizer = build_optimizer(model, OptimConfig(name="muon"))
    with monkeypatch.context() as patch:
        patch.setattr(feedforward, "feed_forward", lambda x, network: x)
        patch.setattr(type(optimizer), "update_matrix", lambda *_: None)
        trained(model)
        optimizer.step()
    assert bypassed_fast_paths(model, optimizer) == {
        "Experts.forward": "feed_forward is patched",
        "FeedForward.forward": "feed_forward is patched",
        "MuonWithAdamW.update_matrices": "update_matrix is patched",
    }
    assert expert_backend_used(model) == "reference"


def test_a_hook_is_recorded_only_where_it_costs_a_kernel(monkeypatch):
    monkeypatch.setattr(paths, "chunk_tokens", lambda weight: 16)
    model = build("auto")
    for module in (model.head, model.blocks[0].attention.q_norm, model.blocks[1].ffn.experts):
        module.register_forward_hook(lambda *_: None)
    expected = {"CausalLM.cross_entropy": "head has a hook"}
    if library.LIBRARY is not None:
        expected["Attention.attend"] = "q_norm has a hook"
    assert bypassed_fast_paths(trained(model)) == expected
    assert expert_backend_used(model) == "sorted"


def test_a_compiled_model_uses_its_kernels_and_compiles_once():
    torch.compiler.reset()
    model = build("auto")
    model.checkpoint_activations = True
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for _ in range(3):
        compiled(IDS)
        assert bypassed_fast_paths(model) == {}
        assert expert_backend_used(model) == "sorted"
        model(IDS)
    assert counter.frame_count == 1
    code = counter.graphs[0].print_readable(print_output=False)
    assert "scaled_dot_product_attention" in code
    assert "grouped_product" in code
