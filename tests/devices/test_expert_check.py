"""A device that computes the experts wrongly, and raises nothing."""

import json

import pytest
import torch
from lightning.pytorch import Trainer

from moe_lightning import Architecture, CorpusDataModule, LanguageModelModule, cli
from moe_lightning.errors import UserError
from moe_lightning.kernels import backends
from moe_lightning.model.expert_check import check_expert_path, path_fault
from moe_lightning.model.transformer import CausalLM

CPU = torch.device("cpu")
ARCH = Architecture(vocab_size=64, d_model=16, n_layers=1, context_length=8)
FELL_BACK = "the sorted back end gives wrong results on this pretend device, so the experts run on reference"


def on_macos_14(function, *arguments):
    from tests.pretend_device import be_macos_14

    be_macos_14()
    return function(*arguments)


@pytest.mark.slow
def test_on_macos_14_fit_and_validate_give_the_cpus_loss(on_device, fit_small, small_flags, tmp_path):
    run, expected = tmp_path / "mac", json.loads((fit_small("cpu") / "summary.json").read_text())
    argv = ["fit", *small_flags, "--trainer.accelerator=pretend", f"--run_dir={run}"]
    trained = on_device(on_macos_14, cli.run, argv)
    summary = json.loads((run / "summary.json").read_text())
    assert FELL_BACK in trained.err and summary["backend"] == "reference"
    validated = on_device(on_macos_14, cli.run, ["validate", str(run), "--device=pretend", "--json"])
    assert FELL_BACK in validated.err
    for found in (summary, json.loads(validated.out)):
        assert found["val_loss"] == pytest.approx(expected["val_loss"], abs=2e-6)


def own_trainer(corpus, accelerator, stage):
    module = LanguageModelModule(ARCH, seed=0)
    trainer = Trainer(accelerator=accelerator, max_steps=2, limit_val_batches=1, barebones=True)
    getattr(trainer, stage)(module, CorpusDataModule(source=str(corpus), batch_size=2))
    return module.model.moe_layers()[0].experts.backend


@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_ones_own_trainer_is_checked_too(on_device, small_corpus, stage):
    outcome = on_device(on_macos_14, own_trainer, small_corpus, "pretend", stage)
    assert outcome.value == "reference" and FELL_BACK in outcome.err


def check(backend, broken):
    from tests.pretend_device import DEVICE, FAULTS

    model, state = CausalLM(ARCH, backend, seed=0), torch.get_rng_state()
    if broken:
        FAULTS[torch.ops.aten.silu.default] = FAULTS[torch.ops.aten.mm.default] = lambda x, *_: 1 / 0
        with pytest.raises(UserError, match=r"fails \(division by zero\).*no other is right.*Use the CPU"):
            check_expert_path(model, DEVICE, torch.float32)
    else:
        assert check_expert_path(model, DEVICE, torch.float32) is None
    assert torch.equal(state, torch.get_rng_state())


def test_a_sound_device_passes_in_silence_and_one_with_no_right_path_is_refused(on_device):
    assert on_device(check, "auto", False).err == ""
    on_device(check, "reference", True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation, bias", [("swiglu", False), ("relu", True), ("gelu", True)])
@pytest.mark.parametrize("width", [16, 200, 1024])
def test_rounding_is_no_fault(dtype, activation, bias, width):
    arch = Architecture(d_model=width, activation=activation, ffn_bias=bias)
    assert path_fault(arch, "sorted", CPU, dtype) is None


def idle_expert_gets_a_gradient(x, experts, weights, networks, *rest):
    return backends.sorted_experts(x, experts, weights, networks, *rest) + nothing(networks.w_out[1])


def weights_get_no_gradient(x, experts, weights, networks, *rest):
    return backends.sorted_experts(x, experts, weights.detach(), networks, *rest) + 0 * weights.sum()


def decoding_gives_nan(x, *rest):
    return backends.sorted_experts(x, *rest) * (torch.nan if len(x) == 1 else 1)


def nothing(tensor):
    return (tensor - tensor.detach()).sum()


@pytest.mark.parametrize("kernel", [idle_expert_gets_a_gradient, weights_get_no_gradient, decoding_gives_nan])
def test_a_fault_outside_the_training_output_is_found(kernel, monkeypatch):
    monkeypatch.setitem(backends.KERNELS, "sorted", kernel)
    monkeypatch.setattr("moe_lightning.kernels.native.library.LIBRARY", None)
    assert path_fault(ARCH, "sorted", CPU, torch.float32) == "gives wrong results"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", backends.BACKENDS)
def test_every_path_passes_on_a_real_gpu(backend, dtype):
    assert path_fault(Architecture(), backend, torch.device("cuda"), dtype) is None
