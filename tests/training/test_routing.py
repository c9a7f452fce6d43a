"""Training with a varying number of experts, balancers that keep state, and rates for parts of the model."""

import pytest
import torch

from moe_lightning import Balancer, LanguageModelModule, Router, UserError, load, save
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.training.fitting.setup import RunSetup
from tests.processes import Job
from tests.readers import curve, summary, weights

MOE = "--model.arch.moe"
ROUTINGS = {
    "top-p": [f"{MOE}.router.class_path=TopPRouter", f"{MOE}.router.init_args.p=0.55", f"{MOE}.top_k=3"],
    "relu": [f"{MOE}.router.class_path=ReLURouter", "--model.balancers.l1.weight=0.01"],
    "zero experts": [f"{MOE}.zero_experts=2"],
}
STEADY = ["--model.optim.schedule=constant", "--model.optim.warmup_steps=0", "--monitor.sample_tokens=0"]


class Adapting(Balancer):
    """Changes its own weight, and knows nothing of checkpoints."""

    def __init__(self, weight: float = 0.1):
        self.weight = weight

    def statistic(self, routing, bias):
        return routing.counts()

    def loss(self, routing, total):
        return routing.entropy()

    def next_bias(self, bias, total):
        self.weight *= 1.5
        self.seen = getattr(self, "seen", 0) + total


class Annealed(Router):
    def scores(self, logits):
        return super().scores(logits * (1 + self.training_step))


OWN = [f"--model.balancers.own={__name__}.Adapting", f"{MOE}.router.class_path={__name__}.Annealed"]


@pytest.mark.parametrize("flags", [*ROUTINGS.values(), OWN], ids=[*ROUTINGS, "own"])
def test_a_continued_run_is_the_uninterrupted_one(fit_small, flags):
    whole = fit_small("whole", *STEADY, *flags)
    fit_small("parts", *STEADY, *flags, "--trainer.max_steps=2")
    parts = fit_small("parts", *STEADY, *flags)
    torch.testing.assert_close(weights(parts), weights(whole), rtol=0, atol=0)
    assert repr(Checkpoint(parts).contents["balancers"]) == repr(Checkpoint(whole).contents["balancers"])
    assert summary(parts)["val_loss"] == summary(whole)["val_loss"]


def test_a_changed_setting_wins_over_the_state_and_the_step_is_kept(fit_small, tmp_path):
    fit_small("run", *OWN, "--trainer.max_steps=2")
    folder = fit_small("run", *OWN, "--trainer.max_steps=3", "--model.balancers.own.weight=0.2")
    raw, weighted = (curve(folder, tag)[-1][1] for tag in ("aux/own", "aux/own_weighted"))
    assert weighted == pytest.approx(0.2 * raw)
    save(*load(folder, allow=[__name__]), tmp_path / "copy")
    assert load(tmp_path / "copy", allow=[__name__])[0].moe_layers()[1].router.training_step == 3


def test_state_moves_once_a_step_and_the_figures_are_measured(fit_small, capsys):
    more = "--trainer.accumulate_grad_batches=3", "--model.activation_checkpointing=true"
    folder = fit_small("run", *ROUTINGS["relu"], f"{MOE}.target_experts=0.25", f"{MOE}.d_expert=8", *more)
    assert "l1: AdaptiveL1" in capsys.readouterr().out
    assert Checkpoint(folder).contents["balancers"]["l1"]["changed"]["weight"][1] == pytest.approx(
        0.01 * 1.2**4
    )
    found = summary(folder)
    mean, expert = found["experts_per_token"], 2 * 3 * 16 * 8
    assert 0.5 < mean < 2 and mean == pytest.approx(sum(found["experts_per_token_by_layer"]) / 2)
    assert found["total_parameters"] - found["active_parameters"] == round((4 - mean) * expert)
    assert 0.5 < curve(folder, "experts_per_token/layer_1")[-1][1] < 2


@pytest.mark.parametrize("name, target", [("relu", 1), ("zero_experts", 2)])
def test_the_mean_ends_within_a_tenth_of_a_target_that_it_starts_far_from(fit_small, name, target):
    flags = f"--config={name}", f"{MOE}.top_k=3", f"{MOE}.target_experts={target}"
    folder = fit_small(
        "run", *flags, "--trainer.max_steps=150", "--data.batch_size=16", "--data.val_tokens=2000"
    )
    assert curve(folder, "experts_per_token/layer_0")[0][1] != pytest.approx(target, rel=0.3)
    assert summary(folder)["experts_per_token"] == pytest.approx(target, rel=0.1)


def test_an_added_balancer_can_be_changed_renamed_or_left_out():
    def balancers(*flags):
        settings = RunSetup.from_argv(["--config=characters", ROUTINGS["relu"][0], *flags])
        built = LanguageModelModule(settings.config.arch, settings.config.model.balancers).balancers
        return {name: type(each).__name__ for name, each in built.items()}, built

    names, built = balancers("--model.balancers.l1.factor=1.5")
    assert (
        names == {"bias": "SignBias", "l1": "AdaptiveL1", "lift": "AdaptiveLift"}
        and built["l1"].factor == 1.5
    )
    assert list(balancers("--model.balancers.mine=AdaptiveL1", "--model.balancers.lift=null")[0]) == [
        "bias",
        "mine",
    ]
    with pytest.raises(UserError, match="QuantileBias needs real experts"):
        balancers("--model.balancers.bias=QuantileBias")
    with pytest.raises(UserError, match="score would do nothing"):
        balancers(f"{MOE}.router.score=softmax")


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_routers_embeddings_and_the_head_take_their_own_rates(small_flags, name):
    rates = {"router": 0.1, "embedding": 0.2, "head": 0.3}
    flags = [f"--model.optim.{part}_lr={rate}" for part, rate in rates.items()]
    settings = RunSetup.from_argv(
        [*small_flags, *flags, f"--model.optim.name={name}", "--model.arch.head_bias=true"]
    )
    module = settings.build_module(settings.arch_for(20))
    peaks = {
        p: group["peak_lr"] for group in module.configure_optimizers().param_groups for p in group["params"]
    }
    for path, weight in module.named_parameters():
        usual = 0.02 if name == "muon" and weight.ndim > 1 else 0.003
        assert peaks[weight] == next((rate for part, rate in rates.items() if part in path), usual), path


def test_a_tied_head_has_no_rate_of_its_own(fit_small):
    with pytest.raises(UserError, match="Set embedding_lr"):
        fit_small("run", "--model.arch.tie_embeddings=true", "--model.optim.head_lr=0.1")


@pytest.mark.parametrize("name", ROUTINGS)
def test_an_accelerator_gives_the_cpus_loss(on_device, fit_small, small_flags, tmp_path, name):
    flags = [*ROUTINGS[name], "--monitor.sample_tokens=1"]
    on_device(
        "fit", *small_flags, *flags, "--trainer.accelerator=pretend", f"--run_dir={tmp_path / 'device'}"
    )
    found, expected = summary(tmp_path / "device"), summary(fit_small("cpu", *flags))
    for key in ("val_loss", "experts_per_token"):
        assert found[key] == pytest.approx(expected[key], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "expert_parallel"])
@pytest.mark.parametrize("name", ROUTINGS)
def test_two_processes_follow_one(fit_small, small_flags, tmp_path, name, strategy):
    flags = [*ROUTINGS[name], "--model.balancers.load.scope=global", "--model.arch.init=torch"]
    alone = fit_small("alone", *flags, "--data.batch_size=8")
    ours = Job(tmp_path / "two", [*small_flags, *flags, f"--trainer.strategy={strategy}"], 2).finish()
    torch.testing.assert_close(weights(ours), weights(alone), rtol=0, atol=1e-5)
    assert Checkpoint(ours).contents["balancers"] == Checkpoint(alone).contents["balancers"]
    assert summary(ours)["experts_per_token"] == summary(alone)["experts_per_token"]
