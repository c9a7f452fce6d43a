import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from moe_lightning import cli
from moe_lightning.errors import UserError
from moe_lightning.forecast.from_ladder import LadderSettings, gather_ladder, open_ladder
from moe_lightning.forecast.ladder import token_prices
from moe_lightning.forecast.ladder.costs import out_of_reach
from moe_lightning.forecast.ladder.scaling import arch_at, scaled, usable_widths
from moe_lightning.forecast.laws.law import FinishedRun
from moe_lightning.forecast.question import Budget, Question
from moe_lightning.forecast.reporting.sections import verdict_section
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.prices import Price
from moe_lightning.launch.turns import Timing
from moe_lightning.model.architecture import Architecture
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.study.design.request import read_request
from tests.forecast.laws import DENSE, MOE

TINY = ["--config=characters", "--widths=[8,16,24]", "--tokens=[1100,2200,4400]", "--trainer.max_steps=16"]


@pytest.fixture(scope="module")
def ladder(small_corpus):
    flags = ["--config=characters", f"--data.source={small_corpus}", "--model.optim.warmup_steps=50"]
    request = read_request(read_arguments([*flags, "--model.optim.router_lr=0.01"]))
    return open_ladder(request, LadderSettings(experts=[16]))[0]


def test_the_ladder_of_a_shipped_config(ladder):
    assert [arm.name for arm in ladder.study.arms] == ["moe", "dense", "moe_16"]
    assert vars(ladder.rungs) == {"widths": [16, 24, 32, 48], "tokens": [512_000, 1_024_000, 2_048_000]}
    assert len({run.path for run in ladder.known()}) == 3 * 12


def test_the_rule_worked_by_hand(ladder):
    arm = ladder.study.arms[0]
    small = scaled(arm, 16, arm.tokens / 4)
    optim = vars(small.config.model.optim)
    assert (small.arch.d_ff, small.arch.d_expert, small.arch.n_heads, small.arch.n_layers) == (64, 32, 2, 2)
    assert (small.config.data.batch_size, small.steps) == (19, 211)  # 32 / 4^0.383 = 18.8
    assert (optim["lr"], optim["router_lr"], optim["muon_lr"]) == (0.06, 0.02, 0.04)
    assert (optim["warmup_steps"], optim["warmup_fraction"]) == (None, 0.1)
    assert scaled(arm, 64, arm.tokens).size == arm.size


def test_a_wide_model_gets_more_heads_and_every_width_can_be_built():
    arch = Architecture(d_model=96, n_heads=4, n_kv_heads=2, head_dim=32, rotary_fraction=0.25)
    wide = arch_at(arch, 768)
    assert (wide.n_heads, wide.n_kv_heads, wide.head_dim) == (8, 4, 128)
    assert usable_widths([arch])[:3] == [24, 48, 72]  # a quarter of a head must be whole pairs


def seconds_per_token(family, width):
    return width**1.5 * 1e-8 * (1 if family == "dense" else 1.5)


@pytest.fixture
def priced():
    """The families and widths that have been timed."""
    return []


@pytest.fixture
def prices(ladder, priced, monkeypatch, tmp_path):
    """Known laws in place of runs, and a device on which an MoE's FLOPs take half as long again."""

    def runs_of(arm):
        law = DENSE if arm.name == "dense" else MOE
        sizes = [ladder.size_at(arm, width) for width in ladder.rungs.widths]
        return [
            FinishedRun(
                size.active_parameters, d, law.loss(size.active_parameters, d), size.flops_per_token * d
            )
            for size in sizes
            for d in ladder.rungs.tokens
        ]

    def price_steps(launcher, runs, file, timing):
        shapes = {name: (run.arm, run.config.arch.d_model) for name, run in runs.items()}
        priced.extend(shapes.values())
        tokens = {name: run.config.data.batch_size * 128 for name, run in runs.items()}
        return {name: Price(seconds_per_token(*shapes[name]) * tokens[name], 1, (1, 1), 1) for name in runs}

    family = ladder.family
    monkeypatch.setattr(
        ladder, "family", lambda arm: replace(family(arm), runs=runs_of(arm), corpus_tokens=1e6)
    )
    monkeypatch.setattr(token_prices, "price_steps", price_steps)
    prices = token_prices.TokenPrices(
        ladder, tmp_path, None, Timing(), devices=2, assumed_flops_per_second=None
    )
    prices.time_ladder()
    return prices


def test_a_time_budget_is_spent_at_the_price_of_the_planned_width(prices, priced):
    results = gather_ladder(prices.forecast(Question(Budget(200, "seconds"))), prices, command="forecast")
    assert results.plans.keys() == results.families.keys()
    for name, plan in results.plans.items():
        assert (name, plan.width) in priced and plan.width > 48
        assert 2 * plan.tokens * seconds_per_token(name, plan.width) == pytest.approx(200)
    assert 1 < results.families["moe"].against_baseline.leverage < 1.5  # 2 in FLOPs
    assert any("moe's plan makes" in caveat and "ladder at most 2" in caveat for caveat in results.caveats)

    assert out_of_reach(prices, Budget(1000, "seconds")) is None
    needed = out_of_reach(prices, Budget(1e5, "seconds"))
    largest = 2 * needed.tokens[-1] * seconds_per_token("dense", needed.widths[-1])
    assert 1e5 / 100 < largest < needed.seconds < 1e5


@pytest.mark.parametrize(("filling_work", "is_idle"), [(1e10, True), (1e7, False)])
def test_a_plan_that_leaves_the_card_idle_gets_no_verdict_on_time(prices, monkeypatch, filling_work, is_idle):
    """The rungs are too small for both cards, and the plans are large enough for the second."""
    in_time = prices.forecast(Question(Budget(200, "seconds")))
    in_flops = prices.forecast(Question(Budget(in_time.plans["dense"].flops, "flops")))
    summary = {
        "val_loss": 2.0,
        "launch_bound": True,
        "filling_batch_size": filling_work / 1e4,
        "flops_per_token": 1e4,
        "bypassed_fast_paths": {},
    }
    monkeypatch.setattr(PlannedRun, "summary", summary)
    assert gather_ladder(in_flops, prices, command="forecast").comparisons["moe"].verdict

    results = gather_ladder(in_time, prices, command="forecast")
    assert (results.comparisons["moe"].verdict is None) == is_idle
    assert ("No verdict on time" in verdict_section(results).points[0]) == is_idle
    if is_idle:
        plan = results.plans["moe"]
        assert results.winner is None
        assert 1 <= plan.filling_size.batch_size * plan.flops / plan.tokens / filling_work < 2
        assert plan.filling_size.width > plan.width


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--budget=1e15"], r"This ladder would serve, for .* FLOPs: '--widths=\[\d+,.*\]' '--tokens=\[\d+,"),
        (["--budget=1e15"], r"longest runs would make [\d,.]+ passes over the data"),
        (["--widths=[8,16]"], "--widths needs 3"),
        (["--widths=[8,16,25]"], "at 25, .* The nearest that works is 24"),
        (["--tokens=[1,2,3]"], "Raise --tokens"),
        (["--verify"], "Give a --budget"),
        (["--optimizer=torch.optim.SGD"], "another optimiser"),
    ],
)
def test_what_cannot_work_is_refused_before_any_run(small_flags, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        cli.run(["forecast", *TINY, *small_flags, *flags, f"--run_dir={tmp_path / 'out'}"])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_from_a_ladder_to_a_verified_plan(small_flags, tmp_path, capsys):
    def forecast(*flags):
        question = ["--budget=1s", "--flops_per_second=1e9", f"--run_dir={tmp_path / 'out'}", "--json"]
        cli.run(["forecast", *TINY, *small_flags, "--trainer.max_steps=16", *question, *flags])
        return json.loads(capsys.readouterr().out)

    dry = forecast("--dry_run")["ladder"]
    assert dry["runs_left"] == 18 and not (tmp_path / "out").exists()
    first = forecast()
    with (tmp_path / "out/runs.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert sum(int(row["tokens"]) * int(row["flops_per_token"]) for row in rows) == dry["flops"]

    written = Path(first["report"]).with_name("forecast.json")
    before = written.read_bytes()
    verified = forecast("--verify")
    assert json.loads(written.read_bytes())["families"] == json.loads(before)["families"]
    assert forecast()["families"] == verified["families"]  # read back from the file, now that it is final
    for name in ("dense", "moe"):
        plan = verified["families"][name]["plan"]
        assert plan["val_loss"] == first["families"][name]["plan"]["val_loss"]
        assert plan["error"] == pytest.approx(plan["val_loss"] / plan["measured_val_loss"] - 1)
    assert "Verification" in Path(verified["report"]).read_text()

    cli.run(["fit", "--config", plan["config"], f"--run_dir={tmp_path / 'plan'}"])
    summary = json.loads((tmp_path / "plan/summary.json").read_text())
    assert (summary["tokens"], summary["active_parameters"]) == (plan["tokens"], plan["active_parameters"])
    assert summary["tokens"] * summary["flops_per_token"] == pytest.approx(1e9, rel=0.02)
    assert summary["val_loss"] == pytest.approx(plan["measured_val_loss"], rel=1e-3)

    capsys.readouterr()
    cli.run(["forecast", f"--table={tmp_path}/out/runs.csv", f"--run_dir={tmp_path}", "--json"])
    assert json.loads(capsys.readouterr().out)["families"]["moe"]["law"] == pytest.approx(
        first["families"]["moe"]["law"]
    )


@pytest.mark.slow
def test_tuned_rates_reach_the_plans_and_steps_are_priced(small_flags, tmp_path, capsys):
    flags = [
        "--learning_rates=[1e-5,0.03]",
        "--parallel=2",
        "--budget=0.5s",
        f"--run_dir={tmp_path}",
        "--json",
    ]
    cli.run(["forecast", *TINY, *small_flags, "--trainer.max_steps=16", *flags])
    found = json.loads(capsys.readouterr().out)
    plan = found["families"]["moe"]["plan"]
    assert yaml.safe_load(Path(plan["config"]).read_text())["model"]["optim"]["muon_lr"] == 0.03
    prices = json.loads(Path(found["report"]).with_name("clock.json").read_text())["prices"]
    assert any(name.startswith(f"moe at width {plan['width']} ") for name in prices)
    assert any("is the highest that was tried" in caveat for caveat in found["caveats"])
