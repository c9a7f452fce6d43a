import json

import pytest
import torch
import torch.nn.functional as F
import yaml

from moe_lightning import UserError, cli, load
from moe_lightning.convert.pruning import best_experts, prune, pruned_architecture, score_experts
from moe_lightning.model.architecture import Architecture
from tests.readers import summary

GROUPED = {"moe": {"router": {"score": "sigmoid", "groups": 2, "top_groups": 2}}, "biased": True}


@torch.no_grad()
def test_scores_equal_a_loop_over_the_tokens(ours, ids):
    model, given = ours(n_layers=1), []
    (layer,) = model.moe_layers()
    layer.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0].flatten(0, 1)))
    (routing,) = model(ids).routings
    sums, counts = torch.zeros(8), torch.zeros(8)
    for x, experts, weights in zip(given[0], routing.experts, routing.weights, strict=True):
        for expert, weight in zip(experts, weights, strict=True):
            gate, up = (layer.experts.w_in[expert] @ x).chunk(2)
            sums[expert] += weight * (layer.experts.w_out[expert] @ (F.silu(gate) * up)).norm()
            counts[expert] += 1
    scores = score_experts(model, [{"input_ids": rows} for rows in ids.split(2)])
    for name, expected in (("weighted_norm", sums), ("tokens", counts), ("reap", sums / counts.clamp(min=1))):
        torch.testing.assert_close(scores[name][0].float(), expected, rtol=1e-4, atol=0)


def test_the_best_stay_in_their_order_and_groups_stay_even():
    scores = torch.tensor([[7.0, 5, 6, 8, 1, 3, 0, 2]])
    assert best_experts(scores, 4, groups=1).tolist() == [[0, 1, 2, 3]]
    assert best_experts(scores, 4, groups=2).tolist() == [[0, 3, 5, 7]]


@pytest.mark.parametrize(
    "settings", [{}, GROUPED, {"ffn_bias": True, "moe": {"shared_experts": 1, "every": 2}}]
)
@torch.no_grad()
def test_a_pruned_model_computes_what_the_whole_does_with_the_others_ruled_out(ours, ids, settings):
    model = ours(**settings)
    kept = best_experts(score_experts(model, [{"input_ids": ids}])["random"], 4, model.arch.moe.router.groups)
    pruned = prune(model, kept)
    for layer, experts in zip(model.moe_layers(), kept, strict=True):
        layer.router.selection_bias = torch.full((8,), -9.0).index_copy(
            0, experts, layer.router.selection_bias[experts]
        )
    torch.testing.assert_close(pruned(ids).logits, model(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "moe, keep, named",
    [
        (None, 4, "dense"),
        ({"router": {"class_path": "HashRouter"}}, 4, "HashRouter"),
        ({"router": {"class_path": "mine.Router"}}, 4, "mine.Router"),
        ({"router": {"groups": 4, "top_groups": 2}}, 6, "uneven"),
        ({"top_k": 3}, 2, "top_k"),
        ({}, 8, "from 1 to 7"),
    ],
)
def test_what_cannot_be_pruned_is_refused_by_name(moe, keep, named):
    with pytest.raises(UserError, match=named):
        pruned_architecture(Architecture.from_dict({"moe": moe}), keep)


def test_zero_computation_experts_all_stay(ours):
    model = ours(n_layers=1, moe={"zero_experts": 4, "top_k": 3})
    (before,), (after,) = model.moe_layers(), prune(model, torch.tensor([[1, 2, 5, 7]])).moe_layers()
    assert torch.equal(after.router.weight, before.router.weight[[1, 2, 5, 7, 8, 9, 10, 11]])
    assert torch.equal(after.experts.w_out, before.experts.w_out[[1, 2, 5, 7]])


@pytest.mark.parametrize(
    "moe, top_k",
    [
        ({"zero_experts": 4, "top_k": 3}, 3),
        ({"top_k": 8, "target_experts": 2, "router": {"class_path": "ReLURouter"}}, 4),
    ],
)
def test_the_target_stays_and_a_cap_comes_down(moe, top_k):
    pruned = pruned_architecture(Architecture.from_dict({"moe": moe}), 4).moe
    assert (pruned.top_k, pruned.expected_experts) == (top_k, 2)


def test_the_result_is_a_run_with_the_printed_loss_that_trains_on_and_exports(fit_small, tmp_path, capsys):
    balancers = {"z": {"class_path": "ZLoss", "init_args": {"weight": 0.005}}}
    whole = fit_small("whole", "--model.optim.lr=0.03", f"--model.balancers={json.dumps(balancers)}")
    pruned = tmp_path / "pruned"
    capsys.readouterr()
    cli.run(["prune", str(whole), str(pruned), "--keep=3", "--tokens=500", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["val_loss_before"] == pytest.approx(summary(whole)["val_loss"], abs=1e-5)
    assert result["val_loss"] != result["val_loss_before"]
    assert yaml.safe_load((pruned / "config.yaml").read_text())["model"]["balancers"]["z"] == balancers["z"]
    cli.run(["validate", str(pruned), "--json"])
    assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(result["val_loss"], abs=1e-5)
    before, after = (load(run)[0].moe_layers()[1].experts.w_in for run in (whole, pruned))
    assert torch.equal(after, before[result["kept"][1]])
    still = ["--model.optim.lr=1e-12", "--trainer.accelerator=cpu", f"--run_dir={tmp_path / 'tuned'}"]
    cli.run(["fit", f"--config={pruned}", *still])
    assert summary(tmp_path / "tuned")["val_loss"] == pytest.approx(result["val_loss"], abs=1e-5)
    cli.run(["export", str(tmp_path / "tuned"), str(tmp_path / "exported")])
    assert json.loads((tmp_path / "exported/config.json").read_text())["num_local_experts"] == 3


def test_a_device_keeps_the_experts_that_the_cpu_keeps(fit_small, on_device, tmp_path, capsys):
    whole, flags = fit_small("whole"), ["--keep=3", "--tokens=200", "--json"]
    capsys.readouterr()
    cli.run(["prune", str(whole), str(tmp_path / "cpu"), *flags])
    expected = json.loads(capsys.readouterr().out)
    found = json.loads(on_device("prune", whole, tmp_path / "device", *flags, "--device=pretend").out)
    assert found["kept"] == expected["kept"]
    assert found["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-5)
