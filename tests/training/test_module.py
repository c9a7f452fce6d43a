import functools
import math

import pytest
import torch
from lightning.pytorch import Trainer

from moe_lightning import Architecture, CausalLM, CorpusDataModule, LanguageModelModule
from moe_lightning.balancers import SwitchLoss
from moe_lightning.config.optim import OptimConfig
from moe_lightning.errors import SetupWarning
from moe_lightning.training.monitor.metrics import LanguageLoss
from moe_lightning.training.optim.building import build_optimizer
from tests.callbacks import use
from tests.readers import curve, summary, weights


def test_perplexity_is_weighted_by_token():
    metric = LanguageLoss(["text"])
    for tokens, loss in ((1, 2.0), (4, 3.0)):
        batch = {
            "targets": torch.zeros(1, tokens),
            "bytes": torch.tensor([2 * tokens]),
            "source": torch.tensor([0]),
        }
        metric.add(torch.full((1, tokens), loss), batch)
    assert metric.compute()["val_perplexity"] == pytest.approx(16.445, abs=1e-3)
    assert metric.compute()["val_bits_per_byte"] == pytest.approx(1.4 / math.log(2))


def test_under_a_plain_trainer_a_zero_head_has_the_vocabularys_perplexity_whatever_the_auxiliary_weight(
    small_corpus,
):
    data = CorpusDataModule(source=str(small_corpus), val_tokens=100)
    data.bind(context_length=16, seed=0)
    module = LanguageModelModule(Architecture(256, 16, 1, 2, 16), balancers={"load": SwitchLoss(100.0)})
    module.configure_model()
    torch.nn.init.zeros_(module.model.head.weight)
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, enable_checkpointing=False)
    assert trainer.validate(module, data, verbose=False)[0]["val/perplexity"] == pytest.approx(256, rel=1e-5)


@pytest.mark.parametrize("balancer", ["null", "SignBias"])
def test_accumulating_equals_the_larger_batch(fit_small, tmp_path, balancer):
    runs = []
    for accumulation in (1, 2):
        flags = [
            f"--data.batch_size={16 // accumulation}",
            f"--trainer.accumulate_grad_batches={accumulation}",
        ]
        record = tmp_path / f"{accumulation}.pt"
        run = fit_small(
            str(accumulation), *flags, f"--model.balancers.load={balancer}", use("Record", path=str(record))
        )
        runs.append(([step["gradients"] for step in torch.load(record)], weights(run)))
    torch.testing.assert_close(*runs, rtol=0, atol=1e-5)
    assert runs[0][1]["blocks.0.ffn.router.selection_bias"].any() == (balancer == "SignBias")


def test_accumulating_does_not_multiply_the_auxiliary_weight(fit_small):
    # The z-loss is a mean over tokens, and at this weight it is nearly all of the gradient.
    flags = ["--model.balancers.load=ZLoss", "--model.balancers.load.weight=100", "--trainer.max_steps=1"]
    whole = fit_small("whole", *flags, "--data.batch_size=16")
    parts = fit_small("parts", *flags, "--trainer.accumulate_grad_batches=4")
    for tag in ("optim/grad_norm", "train/objective"):
        assert curve(parts, tag)[0][1] == pytest.approx(curve(whole, tag)[0][1], rel=1e-4)
    loss, raw, weighted, objective = (
        curve(parts, tag)[0][1] for tag in ("train/loss", "aux/load", "aux/load_weighted", "train/objective")
    )
    assert (weighted, objective) == pytest.approx((100 * raw, loss + 100 * raw))


def test_clipping_scales_the_gradient_to_the_limit(fit_small, tmp_path):
    fit_small(
        "run",
        "--trainer.max_steps=1",
        "--trainer.gradient_clip_val=0.01",
        use("Record", path=str(tmp_path / "r.pt")),
    )
    (step,) = torch.load(tmp_path / "r.pt")
    assert step["scalars"]["optim/grad_norm"] > 0.1
    assert torch.nn.utils.get_total_norm(step["gradients"].values()).item() == pytest.approx(0.01, rel=1e-4)


def test_the_seed_decides_the_weights_and_neither_validation_nor_checkpointing_touches_them(fit_small):
    flags = [
        "--model.arch.dropout=0.1",
        "--model.balancers.bias=QuantileBias",
        "--model.arch.moe.router.noise=0.1",
    ]
    first = weights(fit_small("first", *flags))
    again = fit_small(
        "again", *flags, "--trainer.val_check_interval=1", "--model.activation_checkpointing=true"
    )
    torch.testing.assert_close(weights(again), first, rtol=0, atol=0)
    assert not torch.equal(
        weights(fit_small("other", *flags, "--seed_everything=1"))["head.weight"], first["head.weight"]
    )


def assert_trains_like_float32(fit_small, precision, tolerance, *flags):
    flags = ["--trainer.max_steps=60", "--model.optim.lr=0.01", "--model.balancers.bias=SignBias", *flags]
    flags.append("--data.holdout=tail")
    exact, reduced = (
        fit_small("exact", *flags),
        fit_small("reduced", *flags, f"--trainer.precision={precision}"),
    )
    assert summary(exact)["val_loss"] < 2.2  # from 3.5
    assert summary(reduced)["val_loss"] != summary(exact)["val_loss"]
    assert summary(reduced)["val_loss"] == pytest.approx(summary(exact)["val_loss"], rel=tolerance)
    steps = weights(reduced)["blocks.0.ffn.router.selection_bias"] / 0.001
    assert steps.dtype == torch.float32 and steps.any()
    torch.testing.assert_close(steps, steps.round(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("precision, tolerance", [("bf16-mixed", 0.02), ("bf16-true", 0.1)])
def test_bfloat16_trains_like_float32(fit_small, precision, tolerance):
    assert_trains_like_float32(fit_small, precision, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "precision, tolerance", [("bf16-mixed", 0.02), ("16-mixed", 0.02), ("bf16-true", 0.1)]
)
def test_reduced_precision_trains_like_float32_on_a_gpu(fit_small, precision, tolerance):
    if precision.startswith("bf16") and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    assert_trains_like_float32(fit_small, precision, tolerance, "--trainer.accelerator=cuda")


def test_float16_with_a_loss_scaler_trains_like_float32(fit_small):
    assert_trains_like_float32(fit_small, "16-mixed", 0.02, "--trainer.gradient_clip_val=1")


def test_a_router_that_cannot_learn_draws_a_warning(fit_small):
    with pytest.warns(SetupWarning, match="no gradient"):
        fit_small("run", "--model.arch.moe.top_k=1", "--model.arch.moe.router.renormalize=true")


@pytest.mark.parametrize(
    "schedule, expected",
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.55, 0.19]),
        ("cosine", [0.5, 1, 1, 0.55, 0.1220]),
        ("wsd", [0.5, 1, 1, 1, 0.4]),
    ],
)
def test_schedules_worked_by_hand(schedule, expected):
    config = OptimConfig(schedule=schedule, warmup_steps=2, decay_fraction=0.25)
    assert [config.lr_factor(step, 12) for step in (0, 1, 2, 7, 11)] == pytest.approx(expected, abs=1e-4)


def test_muon_takes_the_blocks_matrices_and_adamw_the_rest():
    model = CausalLM(Architecture(30, 16, 1, 2, ffn_bias=True))
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = build_optimizer(model, OptimConfig(name="muon")).param_groups
    muon = {
        names[parameter].removeprefix("blocks.0.")
        for group in groups
        if group["muon"]
        for parameter in group["params"]
    }
    assert muon == {
        "attention.qkv.weight",
        "attention.output.weight",
        "ffn.experts.w_in",
        "ffn.experts.w_out",
    }
    assert sum(len(group["params"]) for group in groups) == len(names)


def test_a_compiled_run_has_the_same_checkpoint(fit_small, monkeypatch):
    flags = ["--model.arch.tie_embeddings=true", "--model.arch.n_layers=1", "--model.arch.init=torch"]
    graphs = []

    def backend(graph, inputs):  # Inductor would take minutes
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    compiled = fit_small("compiled", *flags, "--model.compile=true")
    assert graphs
    torch.testing.assert_close(weights(compiled), weights(fit_small("plain", *flags)), rtol=0, atol=1e-5)
