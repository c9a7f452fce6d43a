"""Each intervention against a model built to compute the same thing."""

import copy

import pytest
import torch
import torch.nn.functional as F

from moe_lightning.analysis import figures, interventions, knockouts, windows
from moe_lightning.analysis.own_model import OwnModel
from moe_lightning.analysis.probes import ProbeRoutes
from moe_lightning.analysis.recording import mean_loss, record
from moe_lightning.analysis.windows import Windows, padded
from moe_lightning.model.architecture import Architecture, MoEConfig, RouterConfig
from moe_lightning.model.transformer import CausalLM

ROWS = [torch.randint(11, (n,), generator=torch.Generator().manual_seed(n)) for n in (9, 4, 8, 2, 7)]
WINDOWS = Windows(padded([row[:-1].tolist() for row in ROWS]), padded([row[1:].tolist() for row in ROWS]))


def build(**moe):
    moe = MoEConfig(**{"num_experts": 4, "d_expert": 8, **moe})
    arch = Architecture(
        vocab_size=11, d_model=8, n_layers=2, n_heads=2, context_length=8, init_std=0.5, moe=moe
    )
    return CausalLM(arch, seed=0).eval()


@torch.no_grad()
def plain_loss(model):
    nats = sum(F.cross_entropy(model(row[None, :-1]).logits[0], row[1:], reduction="sum") for row in ROWS)
    return pytest.approx(float(nats) / sum(len(row) - 1 for row in ROWS), abs=1e-5)


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(windows, "TOKENS_PER_BATCH", 16)


@torch.no_grad()
def test_a_recording_is_each_window_alone_without_padding():
    model = build()
    recorded = record(OwnModel(model), WINDOWS)
    alone = [model(row[None, :-1]).routings[1] for row in ROWS]
    assert recorded.experts[1].tolist() == torch.cat([routing.experts for routing in alone]).tolist()
    probs = torch.cat([routing.probs for routing in alone])
    assert float(recorded.router_entropy[1]) == pytest.approx(float(-(probs * probs.log()).sum(1).mean()))
    assert recorded.loss == plain_loss(model)


def test_replaying_the_learned_routes_changes_nothing_and_other_routes_are_obeyed():
    model = build()
    learned = record(OwnModel(model), WINDOWS)
    assert mean_loss(OwnModel(model), WINDOWS, interventions.replaying(learned)) == plain_loss(build())
    renamed = copy.deepcopy(model)
    for layer in renamed.moe_layers():
        for stack in layer.experts.parameters():
            stack.data = stack.data.roll(1, dims=0)
    moved = interventions.replaying(learned._replace(experts=(learned.experts + 1) % 4))
    assert mean_loss(OwnModel(renamed), WINDOWS, moved) == plain_loss(model)
    assert mean_loss(OwnModel(renamed), WINDOWS) != plain_loss(model)


def test_shuffling_moves_whole_routes():
    learned = record(OwnModel(build()), WINDOWS)
    experts, weights, *_ = interventions.shuffled(learned, seed=0)
    before, after = torch.cat([learned.experts, learned.weights], -1), torch.cat([experts, weights], -1)
    for old, new in zip(before.tolist(), after.tolist(), strict=True):
        assert old != new and sorted(old) == sorted(new)


def test_routing_is_worth_nothing_among_copies_of_one_expert():
    model = build()
    for layer in model.moe_layers():
        for stack in layer.experts.parameters():
            stack.data[1:] = stack.data[0]
    losses = interventions.intervene(OwnModel(model), WINDOWS, record(OwnModel(model), WINDOWS), seed=0)
    assert list(losses) == ["learned", "random", "shuffled", "top_1", "top_3", "top_4"]
    assert all(loss == plain_loss(model) for loss in losses.values())


def test_a_knock_out_is_a_zeroed_expert():
    model = build()
    model.moe_layers()[0].router.selection_bias[3] = -10
    found = figures.describe_knockouts(OwnModel(model), WINDOWS)
    assert found.increase[0][3] is None
    for layer, expert in ((0, 1), (1, 2)):
        zeroed = copy.deepcopy(model)
        zeroed.moe_layers()[layer].experts.w_out.data[expert] = 0
        assert found.val_loss + found.increase[layer][expert] == plain_loss(zeroed)
        assert abs(found.increase[layer][expert]) > 1e-3


def test_a_budget_goes_to_the_most_heavily_weighted_expert_of_each_layer():
    model = OwnModel(build())
    learned, whole = record(model, WINDOWS), knockouts.knock_out(model, WINDOWS)
    found = knockouts.knock_out(model, WINDOWS, budget=3 * WINDOWS.tokens - 1)
    assert found.measured == 2 < found.chosen == whole.measured
    for layer, (experts, weights) in enumerate(zip(learned.experts, learned.weights, strict=True)):
        heaviest = max(range(4), key=lambda expert: weights[experts == expert].sum())
        assert found.increase[layer, heaviest] == whole.increase[layer, heaviest]


def test_the_standard_error_allows_for_neighbours_that_rise_together():
    draws = torch.randn(200, 1024, generator=torch.Generator().manual_seed(0))
    for rises in (draws, draws[:, :64].repeat_interleave(16, dim=1)):
        errors = torch.tensor([knockouts.standard_error(row) for row in rises])
        assert float(errors.mean()) == pytest.approx(float(rises.mean(1).std()), rel=0.15)


@pytest.mark.parametrize(("errors", "clear", "too_noisy"), [([1, 1, 1], 2, False), ([1, 2, 1], 1, True)])
def test_knock_outs_are_too_noisy_if_most_are_within_two_standard_errors(errors, clear, too_noisy):
    found = knockouts.Knockouts(
        1.0, torch.tensor([5, -3, 1, torch.nan]), torch.tensor([*errors, torch.nan]), 4
    )
    assert (found.measured, found.clear, found.too_noisy) == (3, clear, too_noisy)


@pytest.mark.parametrize(("trained", "tried"), [(2, 1), (2, 3), (1, 2)])
def test_another_top_k_keeps_the_weighting_of_training(trained, tried):
    model = build(top_k=trained)
    with OwnModel(model).with_top_k(tried):
        loss = mean_loss(OwnModel(model), WINDOWS)
    assert loss == plain_loss(build(top_k=tried, router=RouterConfig(renormalize=trained > 1)))
    assert mean_loss(OwnModel(model), WINDOWS) == plain_loss(build(top_k=trained))


def test_top_k_stays_within_the_groups_that_a_token_can_reach():
    grouped = build(num_experts=12, top_k=2, router=RouterConfig(groups=4, top_groups=1))
    assert interventions.other_top_ks(OwnModel(grouped)) == [1, 3]
    assert interventions.other_top_ks(OwnModel(build(num_experts=12, top_k=8))) == [1, 4, 7, 9]


def test_saturation_is_against_the_models_own_routes():
    model = build()
    final = record(OwnModel(model), WINDOWS).experts
    others = torch.tensor([[sorted({0, 1, 2, 3} - set(pair)) for pair in layer] for layer in final.tolist()])
    half = torch.stack([final[..., 0], others[..., 0]], dim=-1)
    probes = [
        ProbeRoutes(0, WINDOWS.input_ids.flip(0), final),  # of other tokens
        ProbeRoutes(10, WINDOWS.input_ids, others),
        ProbeRoutes(20, WINDOWS.input_ids, torch.stack([half[0], final[1]])),
        ProbeRoutes(40, WINDOWS.input_ids, others),  # later than the checkpoint
    ]
    expected = {"steps": [10, 20, 30], "layers": [[0, 0.5, 1], [0, 1, 1]], "chance": 0.5}
    assert vars(figures.saturation(OwnModel(model), 30, probes)) == expected


@pytest.mark.parametrize("moe", [{"zero_experts": 2}, {"router": RouterConfig("ReLURouter")}])
def test_replaying_carries_empty_slots_and_zero_computation_experts(moe):
    model, other = build(**moe), build(**moe)
    learned = record(OwnModel(model), WINDOWS)
    assert (learned.experts < 0).any()
    for layer in other.moe_layers():
        layer.router.weight.data.neg_()
    assert mean_loss(OwnModel(other), WINDOWS, interventions.replaying(learned)) == plain_loss(model)
