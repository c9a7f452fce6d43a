"""Parts of one's own and layers that differ, from the settings to the verbs."""

import json
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples.latent_experts import LatentExperts
from moe_lightning import Architecture, Balancing, CausalLM, MoEConfig, UserError, load
from moe_lightning.balancers.specs import build_balancers, with_implied
from moe_lightning.cli import run
from moe_lightning.model.part_settings import PartConfig
from moe_lightning.training.fitting.setup import RunSetup
from tests.changing import Changing
from tests.readers import summary

HEAD = "--model.arch.parts.head"
CAP = "examples.soft_cap.SoftCap"
LATENT = "--model.arch.parts.moe=examples.latent_experts.LatentExperts"
BY_LAYER = "--model.arch.moe.by_layer"


def arch_of(*flags):
    return RunSetup.from_argv(list(flags)).config.arch


def test_flags_name_a_part_and_its_arguments_and_change_single_layers(tmp_path):
    arch = arch_of(f"{HEAD}={CAP}", f"{HEAD}.init_args.cap=3", "--model.arch.lookup={}")
    assert arch.parts.head == PartConfig(CAP, {"cap": 3}) and arch.lookup.rows == 8192
    assert arch_of(f"{HEAD}.class_path=a.B", f"{HEAD}.cap=3", f"{HEAD}=c.D").parts.head == PartConfig("c.D")
    config = tmp_path / "layers.yaml"
    config.write_text("model.arch.moe.by_layer: {0: {router.class_path: HashRouter}, 1: {num_experts: 4}}")
    arch = arch_of("--config", str(config), f"{BY_LAYER}.1.router.noise=1e-1", f"{BY_LAYER}.0=null")
    assert arch.moe.by_layer == {1: {"num_experts": 4, "router": {"noise": 0.1}}}
    assert not arch_of("--config", str(config), f"{BY_LAYER}={{}}").moe.by_layer
    assert list(arch_of(LATENT, f"{HEAD}={CAP}", "--model.arch.moe=null").parts.chosen()) == ["head"]


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--model.arch.parts.norm=a.B", "there is no part 'norm'"),
        (f"{HEAD}.cap=3", "needs the class_path"),
        (f"{BY_LAYER}.1.num_experts=many", r"by_layer\.1\.num_experts"),
        ("--model.arch.moe.num_experts=[4,16]", r"moe\.by_layer"),
        ("--model.arch.lookup.rows=0", r"lookup\.rows must be above 0"),
    ],
)
def test_a_wrong_flag_is_refused_by_name(flag, message):
    with pytest.raises(UserError, match=message):
        arch_of(flag)


def test_no_verb_imports_a_part_unless_allowed_and_prune_and_upcycle_keep_it(
    fit_small, tmp_path, monkeypatch
):
    dense = fit_small("dense", f"{HEAD}={CAP}", f"{HEAD}.cap=0.1", "--model.arch.moe=null")
    moe, pruned = tmp_path / "moe", tmp_path / "pruned"
    run(["upcycle", str(dense), str(moe), "--num_experts=4", f"--allow={CAP}"])
    run(["prune", str(moe), str(pruned), "--keep=3", "--tokens=64", f"--allow={CAP}"])
    before, after = (load(each, [CAP])[0](torch.tensor([[1, 2, 3]])).logits for each in (dense, pruned))
    torch.testing.assert_close(after, before)

    monkeypatch.delitem(sys.modules, "examples.soft_cap")
    for argv in (
        ["validate", moe],
        ["generate", moe],
        ["analyze", moe],
        ["prune", moe, tmp_path / "new", "--keep=2"],
        ["upcycle", dense, tmp_path / "new"],
        ["fit", f"--init_from={moe}"],
        ["describe", f"--init_from={moe}"],
    ):
        with pytest.raises(UserError, match=r"this run's head is 'examples\.soft_cap\.SoftCap'.*--allow"):
            run([str(word) for word in argv])
        assert "examples.soft_cap" not in sys.modules


class Latent(Changing):
    def change(self, model):
        for layer, block in enumerate(model.blocks):
            block.ffn = LatentExperts(model.arch, layer)


def test_layers_that_a_subclass_puts_in_are_balanced_counted_and_continued(fit_small, capsys):
    by_setting = summary(fit_small("setting", LATENT))
    flags = f"--model={__name__}.Latent", "--model.balancers.bias=SignBias"
    fit_small("subclass", *flags)
    folder = fit_small("subclass", *flags, "--trainer.max_steps=6")
    assert f"{by_setting['total_parameters']:,} total" in capsys.readouterr().out.rpartition("continuing")[2]
    for key in ("total_parameters", "active_parameters", "flops_per_token"):
        assert summary(folder)[key] == by_setting[key]
    model, _ = load(folder, [__name__])
    assert all(router.selection_bias.any() for router in model.routers())


def test_layers_that_differ_are_logged_drawn_and_analysed_and_prune_refuses_them(fit_small, capsys):
    by_layer = "{0: {router.class_path: HashRouter, num_experts: 2, top_k: 1}, 1: {num_experts: 6, top_k: 3}}"
    flags = f"{BY_LAYER}={by_layer}", "--monitor.pictures=true", "--model.balancers.bias=QuantileBias"
    folder = fit_small("run", *flags)
    assert "2/6 experts, top 1 or top 3" in capsys.readouterr().out
    trained = summary(folder)
    assert [len(shares) for shares in trained["expert_usage"]] == [2, 6]
    violations = [len(shares) * max(shares) - 1 for shares in trained["expert_usage"]]
    assert trained["max_violation"] == pytest.approx(max(violations), abs=1e-5)
    assert trained["dead_experts"] == sum(shares.count(0) for shares in trained["expert_usage"])
    assert trained["total_parameters"] - trained["active_parameters"] == 1 * 3 * 16 * 32 + 3 * 3 * 16 * 11
    events = EventAccumulator(str(folder)).Reload()
    buckets = [events.Histograms(f"expert_usage/layer_{n}")[0].histogram_value.bucket for n in (0, 1)]
    assert [len(each) for each in buckets] == [2, 6] and len(events.Tags()["images"]) == 4

    run(["analyze", str(folder), "--json", "--knockout_tokens=32"])
    analysis = json.loads(capsys.readouterr().out)
    assert analysis["val_loss"] == pytest.approx(trained["val_loss"], abs=1e-6)
    for layer, shares in zip(analysis["layers"], trained["expert_usage"], strict=True):
        assert layer["usage"] == pytest.approx(shares, abs=1e-5)
    assert analysis["knockouts"]["increase"][0][2:] == [None] * 4
    page = (folder / "analysis.html").read_text()
    assert "2/6 experts" in page and "1/3 of them" in page and "How many experts" not in page
    assert not analysis["varies"] and analysis["by_token"]["explained"][0]["value"] == 1
    with pytest.raises(UserError, match=r"cannot take a model with model\.arch\.moe\.by_layer"):
        run(["prune", str(folder), str(folder.parent / "pruned"), "--keep=2"])


def test_a_balancer_acts_on_the_layers_that_it_can_work_with():
    arch = Architecture(
        20, 16, 2, 2, 8, 32, moe=MoEConfig(4, by_layer={1: {"router.class_path": "ReLURouter"}})
    )
    model, balancers = CausalLM(arch, seed=0), build_balancers(with_implied({}, arch), arch)
    routings = model(torch.arange(16).view(2, 8)).routings
    both = Balancing(balancers, model.routers()).terms(routings)
    alone = Balancing(balancers, model.routers()[1:]).terms(routings[1:])
    assert set(both) == {"l1", "lift"} and both == alone


def test_a_study_s_plan_names_the_table_and_certifies_no_size_that_a_module_may_change(
    small_flags, tmp_path, capsys
):
    study = tmp_path / "study.yaml"
    arms = (
        "{stock: {}, table: {model.arch.lookup.rows: 64}, pool: {model.class_path: tests.changing.OnePool}}"
    )
    study.write_text(f"arms: {arms}\nbaseline: stock")
    run(["compare", "--config", str(study), *small_flags, f"--run_dir={tmp_path / 'out'}", "--dry_run"])
    printed = capsys.readouterr().out
    assert "lookup of 64" in printed and "table is +" in printed
    assert "pool's size is before your module changes the model" in printed and "pool is " not in printed
