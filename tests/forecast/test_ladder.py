import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from moe_lightning import cli
from moe_lightning.errors import UserError
from moe_lightning.forecast.ladder.by_hand import Grid
from moe_lightning.forecast.ladder.runs import Ladder, Rung
from moe_lightning.forecast.ladder.scaling import arch_at, scaled, usable_widths
from moe_lightning.model.architecture import Architecture, MoEConfig

TINY = ["--config=characters", "--widths=[8,16,24]", "--tokens=[1100,2200,4400]", "--trainer.max_steps=16"]


def test_either_list_of_a_ladder_by_hand_has_a_default(study, tmp_path):
    ladder = Ladder(study, tmp_path)
    assert Grid.checked(ladder, None, [1e5, 2e5, 4e5]).widths == [16, 24, 32, 48]
    grid = Grid.checked(ladder, [16, 24, 32], None)
    assert grid.tokens == [512_000, 1_024_000, 2_048_000]
    ladder.add(grid.rungs(ladder))
    assert len({run.path for run in ladder.known()}) == 2 * 9


def test_the_rule_worked_by_hand(study):
    arm = study.arms[0]
    arm = replace(arm, config=arm.config.with_optim(warmup_steps=50, router_lr=0.01))
    small = scaled(arm, 16, arm.tokens / 4)
    optim = vars(small.config.model.optim)
    assert (small.arch.d_ff, small.arch.d_expert, small.arch.n_heads, small.arch.n_layers) == (64, 32, 2, 2)
    assert (small.config.data.batch_size, small.steps) == (8, 500)
    assert (optim["lr"], optim["router_lr"], optim["muon_lr"]) == (0.06, 0.02, 0.04)
    assert (optim["warmup_steps"], optim["warmup_fraction"]) == (None, 0.1)
    large = scaled(arm, 256, arm.tokens * 4)
    assert (large.config.data.batch_size, large.steps, large.arch.n_layers) == (54, 1185, 4)  # 32 * 4^0.383
    assert scaled(arm, 64, arm.tokens).size == arm.size


def test_a_shallower_model_keeps_the_layers_that_its_config_names():
    deep = Architecture(d_model=512, n_layers=12, moe=MoEConfig())
    assert arch_at(deep, 32).n_layers == 3
    assert arch_at(replace(deep, moe=MoEConfig(dense_layers=4)), 32).n_layers == 5
    assert arch_at(replace(deep, moe=MoEConfig(by_layer={7: {"num_experts": 4}})), 32).n_layers == 8


def test_runs_of_an_earlier_rule_are_not_taken_for_this_ones(study, tmp_path):
    earlier = Path(__file__).parents[1] / "runs/formats/v3"
    folder = tmp_path / "ladder/moe/width-16/tokens-512000"
    folder.mkdir(parents=True)
    (folder / "seed-0").symlink_to(earlier)
    (run,) = Ladder(study, tmp_path).runs_at(Rung("moe", 16, 512_000))
    assert run.path.parent.name == "tokens-512000-batch-8-layers-2" and not run.has_ended


def test_a_wide_model_gets_more_heads_and_every_width_can_be_built():
    arch = Architecture(d_model=96, n_heads=4, n_kv_heads=2, head_dim=32, rotary_fraction=0.25)
    wide = arch_at(arch, 768)
    assert (wide.n_heads, wide.n_kv_heads, wide.head_dim) == (8, 4, 128)
    assert usable_widths([arch])[:3] == [24, 30, 48]  # the rotated channels must be whole pairs


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--budget=1e15"], "times this ladder's largest run, .* Leave out --widths and --tokens"),
        (["--budget=1e9", "--reach=10"], "--reach is for a ladder that climbs"),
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
        first["families"]["moe"]["law"], rel=1e-3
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
