"""FLOP/s and utilisation, and what leaves a card idle in a step."""

import itertools
import json

import pytest
import torch
from lightning.pytorch import Callback

from moe_lightning import Architecture, CausalLM, MoEConfig, cli
from moe_lightning.devices import rates
from moe_lightning.training.monitor import speed
from tests.readers import curve, summary

CPU = torch.device("cpu")


def test_the_matrix_rate_is_the_flops_of_a_product_over_its_time_and_draws_no_random_number(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(rates.time, "perf_counter", lambda: float(next(ticks)))  # each product takes a second
    state = torch.get_rng_state()
    assert rates.matmul_rate(CPU, torch.float32, seconds=0.5, repeats=1) == 2 * 64**3
    rates.launch_seconds(CPU)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("flags", [["--model.arch.moe=null"], ["--model.arch.moe.shared_experts=1"]])
def test_tensorboard_and_the_summary_have_flops_and_utilization(fit_small, monkeypatch, capsys, flags):
    monkeypatch.setattr(speed, "_brief_rate", lambda *_: 1e9)
    run = fit_small("run", *flags)
    result = summary(run)
    assert result["flops_per_second"] == pytest.approx(
        result["flops_per_token"] * result["tokens_per_second"]
    )
    assert result["utilization"] == pytest.approx(result["flops_per_second"] / 1e9)
    assert (result["matmul_flops_per_second"], result["launch_bound"]) == (1e9, False)
    assert f"{result['utilization']:.1%} of the device's matrix rate" in capsys.readouterr().out
    tokens, flops, shares = (
        curve(run, f"perf/{name}")[-1][1] for name in ("tokens_per_second", "flops_per_second", "utilization")
    )
    assert flops == pytest.approx(tokens * result["flops_per_token"], rel=1e-5)
    assert shares == pytest.approx(flops / 1e9, rel=1e-5)


def test_the_size_that_is_named_fills_the_card():
    """`characters` on an H100: 5 ms of launching for 7 microseconds of arithmetic at the matrix rate."""
    small = speed.judge_size(5e-3, 7e-6, batch_size=32, width=64)
    assert small == {"launch_bound": True, "filling_batch_size": 16384, "filling_width": 1216}
    assert not speed.judge_size(5e-3, 7e-6 * 16384 / 32, 16384, 64)["launch_bound"]
    assert not speed.judge_size(5e-3, 7e-6 * (1216 / 64) ** 2, 32, 1216)["launch_bound"]


class Count(Callback):
    """Of each step, the waits for the stand-in device outside the experts' kernels."""

    steps: list[dict[str, int]] = []  # noqa: RUF012

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        from tests.pretend_device import WAITS

        if batch_idx == 0:
            WAITS.clear()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        from tests.pretend_device import WAITS

        if trainer.global_step > len(self.steps):
            self.steps.append({place: n for place, n in WAITS.items() if not place.startswith("kernels/")})
            WAITS.clear()


def count_waits(flags, run):
    cli.run(["fit", *flags, f"--trainer.callbacks={__name__}.Count", f"--run_dir={run}"])
    return Count.steps, json.loads((run / "summary.json").read_text())


def test_on_a_card_only_a_logged_step_waits_and_small_steps_are_called_launch_bound(
    on_device, small_flags, tmp_path
):
    flags = [*small_flags, "--trainer.accelerator=pretend", "--trainer.accumulate_grad_batches=3"]
    flags += ["--trainer.gradient_clip_val=1", "--model.balancers.bias=SignBias", "--model.optim.name=muon"]
    outcome = on_device(count_waits, flags, tmp_path / "run")
    (_, second, third, logged), result = outcome.value
    assert second == third == {}
    assert sum(logged.values()) <= 4, logged  # the losses, the usage, and two norms of gradients
    assert result["launch_bound"] and result["filling_batch_size"] > 4
    assert speed.how_to_fill(result) in outcome.out


def estimated_and_counted_launches():
    """With LayerNorm, since the stand-in takes RMSNorm apart where CUDA has one kernel."""
    from tests.pretend_device import LAUNCHES

    pairs = []
    ids = torch.arange(128).view(4, 32).to("pretend")
    for moe, layers, backend in [
        (None, 1, "dense"),
        (None, 3, "dense"),
        (MoEConfig(8), 2, "sorted"),
        (MoEConfig(32), 1, "sorted"),
    ]:
        arch = Architecture(vocab_size=128, d_model=16, n_layers=layers, norm="layernorm", moe=moe)
        model = CausalLM(arch, seed=0).to("pretend")
        LAUNCHES.clear()
        with torch.autocast("pretend", torch.bfloat16):
            loss = model(ids, targets=ids).loss
        loss.backward()
        pairs.append((speed.count_launches(model, backend), LAUNCHES.total()))
    return pairs


def test_the_launches_of_a_micro_batch_are_within_a_third_of_those_on_the_stand_in(on_device):
    for estimated, counted in on_device(estimated_and_counted_launches).value:
        assert estimated == pytest.approx(counted, rel=1 / 3)
