"""The stand-in accelerator is as strict as a real one, and every verb that takes a device runs on it."""

import json
import multiprocessing

import pytest
import torch

from moe_lightning import cli

ON_DEVICE = "--trainer.accelerator=pretend"


def summary(run):
    return json.loads((run / "summary.json").read_text())


def misuse():
    x = torch.ones(2, device="pretend")
    x.grad = torch.ones_like(x)
    optimizer = torch.optim.AdamW([x], lr=0, fused=True)
    optimizer.step()
    optimizer.state[x]["step"] = torch.ones(())
    for mistake, said in [
        (optimizer.step, "two devices"),
        (lambda: x + torch.ones(2), "two devices"),
        (lambda: torch.ones(2)[x.long()], "two devices"),
        (x.double, "float64"),
        (x.numpy, "numpy"),
        (lambda: torch.rand(2, device="pretend", generator=torch.Generator()), "CPU generator"),
        (lambda: torch.rand(2, generator=torch.Generator("pretend")), "device's generator"),
        (lambda: torch.stack([x[0], torch.ones(())]), "two devices"),
        (lambda: x.long() @ x.long(), "no integers"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=said):
            mistake()
    return (x + torch.tensor(1.0)).sum().item(), x.tolist(), x.cpu().tolist(), len(x[x > 0])


def test_it_refuses_what_a_gpu_refuses_and_counts_waits(on_device):
    outcome = on_device(misuse)
    assert outcome.value == (4, [1, 1], [1, 1], 2)
    assert outcome.waits == {"elsewhere": 4}


@pytest.mark.parametrize(
    "flags, tolerance",
    [
        (["--model.optim.name=muon", "--model.balancers.bias=SignBias"], 1e-4),
        (["--trainer.precision=bf16-mixed", "--model.arch.moe.capacity_factor=1.0"], 1e-2),
    ],
)
def test_fit_gives_the_cpus_loss(on_device, fit_small, small_flags, tmp_path, flags, tolerance):
    on_device("fit", *small_flags, *flags, ON_DEVICE, f"--run_dir={tmp_path / 'device'}")
    found, expected = summary(tmp_path / "device"), summary(fit_small("cpu", *flags))
    assert found["device"] == "pretend"
    assert found["val_loss"] == pytest.approx(expected["val_loss"], abs=tolerance)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_run_continues_there(on_device, fit_small, small_flags, tmp_path, optimizer):
    flags = [f"--model.optim.name={optimizer}", "--model.optim.schedule=constant"]
    there = [*small_flags, *flags, ON_DEVICE, f"--run_dir={tmp_path / 'device'}"]
    on_device("fit", *there, "--trainer.max_steps=2")
    on_device("fit", *there)
    expected = summary(fit_small("cpu", *flags))
    assert summary(tmp_path / "device")["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)


def use(run, device):
    cli.run(["generate", str(run), "--prompt=1 t", "--max_new_tokens=20", "--temperature=0", device])
    cli.run(["generate", str(run), "--prompt=1", "--prompt=2 t", "--max_new_tokens=3", "--top_p=0.9", device])
    cli.run(["validate", str(run), device])
    cli.run(["analyze", str(run), "--knockout_tokens=16", "--text=1 times", device])
    return json.loads((run / "analysis.json").read_text())


def test_the_verbs_that_load_a_run_say_what_they_say_on_the_cpu(on_device, fit_small, capsys):
    run = fit_small("run")
    capsys.readouterr()
    use(run, "--device=cpu")
    outcome = on_device(use, run, "--device=pretend")
    assert outcome.waits and outcome.out == capsys.readouterr().out


def test_bench_times_every_part(on_device):
    flags = ["--model.arch.d_model=16", "--model.arch.n_layers=1", "--model.arch.context_length=8"]
    outcome = on_device("bench", *flags, "--data.batch_size=2", "--repeats=1", "--json", ON_DEVICE)
    report = json.loads(outcome.out)
    assert "pretend" in report["device"]
    assert {result["part"] for result in report["results"]} == {"layer", "step", "decode"}


def compare(flags):
    forking = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method: forking  # so that each run has the device too
    cli.run(["compare", *flags])


@pytest.mark.slow
def test_compare_trains_and_times_each_run_there(on_device, small_flags, tmp_path):
    study = ["--seeds=[0]", f"--run_dir={tmp_path / 'study'}"]
    on_device(compare, [*small_flags, *study, ON_DEVICE])
    assert [summary(run)["device"] for run in tmp_path.glob("study/arms/*/seed-0")] == ["pretend"] * 3
    assert len(json.loads((tmp_path / "study/clock.json").read_text())["prices"]) == 3
