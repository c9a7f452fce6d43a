"""The shipped reference configs, shrunk, against what the programs that defined them computed."""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from moe_lightning import CausalLM
from moe_lightning.balancers.ensemble import Balancing
from moe_lightning.kernels.backends import BACKENDS
from moe_lightning.model.accounting import measure
from moe_lightning.training.fitting.setup import RunSetup

GOLDEN = Path(os.environ.get("MOE_GOLDEN_DIR") or Path(__file__).parent.parent / "golden")
SHAPE = {"vocab_size": 23, "d_model": 16, "n_layers": 2, "n_heads": 4, "context_length": 12}
PARTICULARS = {
    "tiny_top2": {"moe.d_expert": 24},
    "wide_top2": {"moe.d_expert": 64, "moe.num_experts": 4, "moe.router.temperature": 1.5},
    "tied_dense": {"d_ff": 40},
    "stories_top1": {"d_ff": 64},
}
pytestmark = pytest.mark.filterwarnings("ignore::moe_lightning.errors.SetupWarning")
# On a CPU Triton needs its interpreter, in which tests/kernels/test_triton.py runs these tests.
RUNNABLE = [name for name in BACKENDS if name != "triton" or os.environ.get("TRITON_INTERPRET") == "1"]
each_backend = pytest.mark.parametrize("backend", RUNNABLE)


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs.to(ours.dtype), rtol=1e-5, atol=1e-5)


def our_names(golden, sparse):
    weights = {
        key.removeprefix("weights."): value for key, value in golden.items() if key.startswith("weights.")
    }
    state = {key: value for key, value in weights.items() if not key.startswith("layers.")}
    for layer in range(2):
        for kind in ("weight", "bias"):
            ffn = f"ffn.{'experts.' * sparse}{kind[0]}"
            for ours, parts in {
                f"attention_norm.{kind}": ["attention_norm"],
                f"ffn_norm.{kind}": ["ffn_norm"],
                f"attention.qkv.{kind}": ["q", "k", "v"],
                f"attention.output.{kind}": ["o"],
                f"ffn.router.{kind}": ["router"],
                f"{ffn}_in": ["gate", "up"],
                f"{ffn}_out": ["down"],
            }.items():
                found = [
                    weights[key] for part in parts if (key := f"layers.{layer}.{part}.{kind}") in weights
                ]
                if found:
                    state[f"blocks.{layer}.{ours}"] = torch.cat(
                        found, dim=-2 if kind == "weight" and "norm" not in ours else -1
                    )
        if sparse:
            state[f"blocks.{layer}.ffn.router.selection_bias"] = torch.zeros(4)
    return state


def run_golden(name, backend):
    golden = load_file(GOLDEN / f"{name}.safetensors")
    flags = [f"--model.arch.{key}={value}" for key, value in (SHAPE | PARTICULARS[name]).items()]
    setup = RunSetup.from_argv(["--config", name, *flags])
    module = setup.build_module(setup.config.arch)
    model = CausalLM(module.arch, backend).eval()
    model.load_state_dict(our_names(golden, module.arch.moe is not None))
    out = model(golden["input_ids"], golden.get("attention_mask"))
    terms = Balancing(module.balancers, [layer.router for layer in model.moe_layers()]).terms(out.routings)
    return golden, model, out, terms


@each_backend
@pytest.mark.parametrize("name", PARTICULARS)
def test_golden_logits_and_loss(name, backend):
    golden, model, out, _ = run_golden(name, backend)
    mask = golden.get("attention_mask")
    keep = torch.ones_like(golden["input_ids"]).bool() if mask is None else mask.bool()
    close(out.logits[keep], golden["logits"][keep])
    close(F.cross_entropy(out.logits[keep], golden["targets"][keep]), golden["lm_loss"])
    close(
        model(golden["input_ids"], mask, targets=golden["targets"].masked_fill(~keep, -100)).loss,
        golden["lm_loss"],
    )


@each_backend
def test_golden_switch_loss_counts_and_gradients(backend):
    golden, model, out, terms = run_golden("tiny_top2", backend)
    close(terms["load"], golden["switch_loss"])
    assert [routing.counts().tolist() for routing in out.routings] == golden["expert_counts"].tolist()
    (model(golden["input_ids"], targets=golden["targets"]).loss + 0.01 * terms["load"]).backward()
    close(torch.stack([layer.router.weight.grad for layer in model.moe_layers()]), golden["router_grad"])
    close(model.token_embedding.weight.grad, golden["token_embedding_grad"])


@each_backend
def test_golden_usage_and_entropy(backend):
    golden, _, out, terms = run_golden("wide_top2", backend)
    close(terms["usage"], golden["usage_mse"])
    close(terms["entropy"], golden["router_entropy"])
    close(torch.stack([routing.shares() for routing in out.routings]), golden["expert_usage"])


def test_golden_tied_weights_count_once():
    golden, model, *_ = run_golden("tied_dense", "auto")
    assert measure(model.arch).total_parameters == golden["total_parameters"]
