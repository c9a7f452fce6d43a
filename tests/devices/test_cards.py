"""Cards and drivers that are not here, mocked at the calls by which torch asks about them."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import MPSAccelerator

from moe_lightning import Architecture, CorpusDataModule, LanguageModelModule, cli
from moe_lightning.bench.plan import Request, plan_contests
from moe_lightning.devices import cards
from moe_lightning.errors import SetupWarning, UserError
from moe_lightning.kernels import backends
from moe_lightning.model.transformer import CausalLM
from moe_lightning.training.fitting import trainer as trainer_settings
from moe_lightning.training.fitting.setup import RunSetup
from moe_lightning.training.optim.muon import iteration_dtype
from tests.readers import summary

CUDA = torch.device("cuda")
H100, T4, V100 = (9, 0), (7, 5), (7, 0)
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def old_driver(monkeypatch):
    """The driver counts one card, but CUDA cannot start."""

    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update")

    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # as importing Lightning leaves it
    for name, value in {"_is_compiled": lambda: True, "_device_count_nvml": lambda: 1, "_cudart": 1}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    monkeypatch.setattr(torch.cuda, "_cached_device_count", None)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_init", start, raising=False)
    assert torch.cuda.is_available()


def insert_card(patch, capability, built=CUDA_13):
    answers = {"device_count": 1, "is_available": True, "init": None, "get_arch_list": built}
    for name, answer in (answers | {"get_device_capability": capability, "get_device_name": "card"}).items():
        patch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.filterwarnings("error::moe_lightning.errors.SetupWarning")
def test_with_an_old_driver_the_cpu_trains_and_generates_in_silence(old_driver, fit_small):
    cli.run(["generate", str(fit_small("run")), "--max_new_tokens=1", "--device=cpu"])


def test_with_an_old_driver_the_cpu_trains_under_ones_own_trainer(old_driver, small_corpus):
    trainer = Trainer(accelerator="cpu", max_steps=1, limit_val_batches=0, barebones=True)
    module = LanguageModelModule(Architecture(d_model=16, n_layers=1, context_length=8))
    trainer.fit(module, CorpusDataModule(source=str(small_corpus), batch_size=2))
    assert trainer.global_step == 1


def test_an_old_driver_is_named_with_the_wheel_to_install(old_driver, fit_small):
    said = r"cannot start the GPU: The NVIDIA driver .* too old \(found version 12040\)\. U.*cu126"
    with pytest.warns(SetupWarning, match=f"the CPU is used, since .*{said}"):
        run = fit_small("run", "--trainer.accelerator=auto")
    assert json.loads((run / "summary.json").read_text())["device"] == "cpu"
    with pytest.warns(SetupWarning, match=said):
        cli.run(["validate", str(run)])
    with pytest.raises(UserError, match=said):
        fit_small("other", "--trainer.accelerator=gpu")
    for argv in (["generate", str(run), "--device=cuda:0"], ["bench", "--trainer.accelerator=cuda"]):
        with pytest.raises(UserError, match=said):
            cli.run(argv)


@pytest.mark.parametrize(
    "card, built, cure",
    [
        (V100, CUDA_13, "cu126"),
        ((6, 1), CUDA_13, "cu126"),
        ((12, 0), ["sm_70", "sm_80", "sm_90"], "newer CUDA"),
        (T4, CUDA_13, None),
        ((8, 9), CUDA_13, None),
        ((13, 0), CUDA_13, None),
        ((9, 4), ["gfx90a", "gfx942"], None),
    ],
)
def test_a_card_that_torch_has_no_kernels_for(monkeypatch, card, built, cure):
    insert_card(monkeypatch, card, built)
    if cure is None:
        assert cards.resolve_device("auto") == "cuda"
        return
    with pytest.warns(SetupWarning, match=f"no kernels for the card.*{cure}"):
        assert cards.resolve_device("auto") == "cpu"


def test_a_t4_never_gets_bfloat16(monkeypatch):
    insert_card(monkeypatch, H100)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: CUDA)

    def bench_precision(*flags):
        request = Request(
            parts=["step"], shapes=None, compile_transformers=False, names_model=False, names_batch_size=False
        )
        return plan_contests(RunSetup.from_argv(list(flags)).config, request)[0].case.precision

    assert (iteration_dtype(CUDA, torch.float32), bench_precision()) == (torch.bfloat16, "bf16-true")
    insert_card(monkeypatch, T4)
    assert (iteration_dtype(CUDA, torch.float32), bench_precision()) == (torch.float32, "16-mixed")
    with pytest.raises(UserError, match=r"no bfloat16.*Use 16-mixed"):
        bench_precision("--trainer.precision=bf16-true")
    for strategy, instead in (("auto", "16-mixed"), ("fsdp2", "32-true")):
        with pytest.raises(UserError, match=f"no bfloat16.*Use {instead}"):
            RunSetup.from_argv(
                ["--trainer.precision=bf16-mixed", f"--trainer.strategy={strategy}"]
            ).build_trainer()


@pytest.mark.parametrize(
    "card, flags, expected",
    [
        (H100, [], "bf16-mixed"),
        ((8, 6), ["--trainer.strategy=fsdp2"], "bf16-mixed"),
        (T4, [], "16-mixed"),
        (T4, ["--trainer.strategy=fsdp2"], "32-true"),
        ((6, 1), [], "32-true"),
        (H100, ["--trainer.precision=32"], "32-true"),
        (H100, ["--trainer.accelerator=cpu"], "32-true"),
        (H100, ["--trainer.plugins=DoublePrecision"], "64-true"),
    ],
)
def test_a_card_gets_the_fastest_safe_precision_unless_one_is_named(monkeypatch, card, flags, expected):
    insert_card(monkeypatch, card, ["sm_60", *CUDA_13])
    assert RunSetup.from_argv(flags).build_trainer().precision == expected


def test_cards_of_two_generations_get_a_precision_that_all_those_in_use_have(monkeypatch):
    insert_card(monkeypatch, H100)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda card: [H100, T4][getattr(card, "index", card)]
    )
    assert RunSetup.from_argv(["--trainer.devices=2"]).build_trainer().precision == "16-mixed"
    assert RunSetup.from_argv(["--trainer.devices=[0]"]).build_trainer().precision == "bf16-mixed"


def choose_precision_as_on(patch, card):
    """The CPU computes, and the choice of a precision sees this card."""
    plain = trainer_settings.precision_on

    def on_the_card(_, settings):
        with patch.context() as inner:
            insert_card(inner, card)
            return plain("cuda", settings)

    patch.setattr(trainer_settings, "precision_on", on_the_card)


def test_the_plan_says_the_chosen_precision_and_a_continued_run_keeps_it(fit_small, tmp_path, capsys):
    with pytest.MonkeyPatch.context() as patch:
        choose_precision_as_on(patch, H100)
        run = fit_small("run", "--trainer.max_steps=1")
    assert "bf16-mixed, the fastest safe one" in capsys.readouterr().out
    assert json.loads((run / "record.json").read_text())["config"]["trainer"]["precision"] == "bf16-mixed"
    assert summary(fit_small("run", "--trainer.max_steps=2"))["precision"] == "bf16-mixed"
    assert (
        summary(fit_small("run", "--trainer.max_steps=3", "--trainer.precision=null"))["precision"]
        == "bf16-mixed"
    )
    assert "trainer.precision was" not in capsys.readouterr().out
    assert summary(fit_small("run", "--trainer.precision=32"))["precision"] == "32-true"
    assert "trainer.precision was 'bf16-mixed' and is now '32-true'" in capsys.readouterr().out


def test_a_run_of_an_earlier_release_stays_in_float32_on_a_card(monkeypatch, tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "runs/formats/v2", tmp_path / "run")
    assert "precision: null" in (run / "config.yaml").read_text()
    insert_card(monkeypatch, H100)
    for flags in ([f"--config={run}"], []):
        setup = RunSetup.from_argv([*flags, f"--run_dir={run}", "--trainer.accelerator=cuda"])
        assert setup.build_trainer().precision == "32-true"


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """An nvidia-smi that has one card, in exclusive mode."""
    program = tmp_path / "nvidia-smi"
    program.write_text(
        '#!/bin/sh\ncase "$1" in *name) echo RTX 4090;; *mode) echo Exclusive_Process;; esac\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def torch_without_cuda(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in cards.CARD_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.filterwarnings("error::moe_lightning.errors.SetupWarning")
def test_a_torch_without_cuda_beside_a_card_is_one_line_with_the_cure(
    driver, torch_without_cuda, monkeypatch
):
    said = r"built without CUDA, so it cannot use the RTX 4090\. Run: pip install torch==\S+cu130"
    with pytest.warns(SetupWarning, match=said):
        assert cards.resolve_device("auto") == "cpu"
    with pytest.raises(UserError, match=said):
        cards.resolve_device("cuda")
    with pytest.raises(UserError, match=said):
        RunSetup.from_argv(["--trainer.strategy=ddp"]).build_trainer()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the user has hidden it
    assert cards.resolve_device("auto") == "cpu"


@pytest.mark.parametrize("variable", cards.CARD_VARIABLES)
def test_a_job_that_was_given_a_card_does_not_fall_back_to_the_cpu(torch_without_cuda, monkeypatch, variable):
    monkeypatch.setenv(variable, "0")
    with pytest.raises(UserError, match=f"given a GPU \\({variable}=0\\).*--trainer.accelerator=cpu"):
        RunSetup.from_argv([]).build_trainer()
    assert (
        RunSetup.from_argv(["--trainer.accelerator=cpu"]).build_trainer().strategy.root_device.type == "cpu"
    )


@pytest.mark.parametrize("config", ["one_gpu", "eight_gpus", "olmoe_1b_7b"])
def test_a_config_for_gpus_is_refused_without_one_before_any_data_is_read(torch_without_cuda, config):
    with pytest.raises(UserError, match=r"CUDA.*--trainer.accelerator=cpu"):
        cli.run(["fit", f"--config={config}"])


def test_a_card_in_exclusive_mode_is_named_as_the_cause(driver, fit_small, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert cards.is_exclusive()
    monkeypatch.setattr(CausalLM, "forward", refuse)
    with pytest.raises(UserError, match=r"^the GPU is busy: it is in exclusive mode"):
        fit_small("run")
    monkeypatch.setattr(torch, "empty", refuse)
    with pytest.raises(UserError, match=r"^the GPU is busy"):
        cards.usable_device("cpu")


def test_a_cpu_run_leaves_the_machines_card_alone(fit_small, monkeypatch):
    def touch(*_):
        pytest.fail("this would make a context on the card")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for name in ("synchronize", "max_memory_allocated", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, touch)
    monkeypatch.setattr(torch.accelerator, "synchronize", touch)
    assert summary(fit_small("run"))["peak_memory_bytes"] > 2**20


def test_apples_gpu_is_used_only_when_asked_for_and_then_with_a_warning(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr("lightning.fabric.accelerators.MPSAccelerator.is_available", lambda: True)
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    assert Trainer(barebones=True).strategy.root_device.type == "mps"
    assert RunSetup.from_argv([]).build_trainer().strategy.root_device.type == "cpu"
    device = RunSetup.from_argv(["--trainer.accelerator=mps"]).build_trainer().strategy.root_device
    with pytest.warns(SetupWarning, match="a graph for each size"):
        backends.choose_backend("auto", device, torch.float32, None)
    with pytest.raises(UserError, match="no float64"):
        RunSetup.from_argv(["--trainer.accelerator=mps", "--trainer.precision=64-true"]).build_trainer()


def on_an_h100(flags, run):
    """The stand-in computes, and the choice of path sees an H100. Returns the paths and dtypes that ran."""
    torch.cuda.get_device_capability, ran = lambda device: H100, set()
    for name in ("decide", "advice"):
        plain = getattr(backends, name)
        setattr(backends, name, lambda path, device, *rest, plain=plain: plain(path, CUDA, *rest))
    for name, kernel in backends.KERNELS.items():
        backends.KERNELS[name] = lambda x, *rest, n=name, k=kernel: ran.add((n, x.dtype)) or k(x, *rest)
    cli.run(["fit", *flags, "--trainer.accelerator=pretend", f"--run_dir={run}"])
    cli.run(["generate", str(run), "--max_new_tokens=2", "--device=pretend"])
    return ran


def test_an_h100_is_warned_only_about_training_outside_bfloat16(on_device, small_flags, tmp_path):
    mixed = on_device(on_an_h100, [*small_flags, "--trainer.precision=bf16-mixed"], tmp_path / "mixed")
    assert {("grouped_mm", torch.bfloat16), ("sorted", torch.float32)} <= mixed.value
    assert "back end" not in mixed.err
    assert "only in bfloat16" in on_device(on_an_h100, small_flags, tmp_path / "float32").err


def grouped_attention():
    arch = Architecture(vocab_size=32, d_model=16, n_layers=1, n_heads=4, n_kv_heads=2, moe=None)
    ids, calls, plain = torch.arange(16).view(2, 8), [], torch.nn.functional.scaled_dot_product_attention
    expected = CausalLM(arch, "reference", seed=0)(ids, ids != 0).logits

    def attend(q, k, v, *args, **kwargs):
        calls.append((q.shape[1], k.shape[1], v.shape[1], kwargs["enable_gqa"]))
        return plain(q, k, v, *args, **kwargs)

    torch.nn.functional.scaled_dot_product_attention, ids = attend, ids.to("pretend")
    torch.testing.assert_close(CausalLM(arch, seed=0).to("pretend")(ids, ids != 0).logits.cpu(), expected)
    return calls


def test_a_gpu_gets_as_many_keys_as_queries_which_its_linear_memory_kernels_need(on_device):
    assert on_device(grouped_attention).value == [(4, 4, 4, False)]
