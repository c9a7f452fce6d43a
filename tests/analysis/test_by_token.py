"""The fixed table on the token, against tables worked by hand and routers whose answer is known."""

from types import SimpleNamespace

import pytest
import torch

from moe_lightning.analysis import figures, noise
from moe_lightning.analysis.by_token import TokenTables
from moe_lightning.analysis.hash_answer import hash_answer
from moe_lightning.analysis.own_model import OwnModel
from moe_lightning.analysis.recording import record
from moe_lightning.analysis.results import ByToken, Increase, Specialization
from moe_lightning.analysis.token_table import LayerRoutes, overlap, table_routes
from moe_lightning.analysis.windows import Windows
from moe_lightning.model.architecture import Architecture, MoEConfig, RouterConfig
from moe_lightning.model.transformer import CausalLM

HASH = RouterConfig("HashRouter")


def build(**moe):
    moe = MoEConfig(**{"num_experts": 8, "d_expert": 8, **moe})
    arch = Architecture(400, d_model=8, n_layers=2, n_heads=2, context_length=16, init_std=0.5, moe=moe)
    return OwnModel(CausalLM(arch, seed=0).eval())


def text(vocabulary, count=32):
    ids = torch.randint(vocabulary, (count, 17), generator=torch.Generator().manual_seed(0))
    return Windows(ids[:, :-1], ids[:, 1:], numbers=torch.arange(count))


def measure(model, windows, scored=None):
    scored = scored or windows
    tables, learned = TokenTables(model, windows, record(model, windows)), record(model, scored)
    trial = tables.trial(scored, learned)
    return figures.describe_by_token(tables, trial, learned, seed=0), trial.losses - learned.losses


def test_a_token_gets_its_most_frequent_experts_as_many_as_it_took_and_its_mean_weight():
    ids = torch.tensor([7, 7, 7, 3, 3, 3, 5, 5])
    experts = torch.tensor([[0, 1], [1, 2], [0, 1], [2, -1], [2, 3], [-1, 1], [0, -1], [3, -1]])
    weights = torch.tensor([[6, 4], [2, 8], [3, 7], [3, 0], [3, 1], [0, 2], [1, 0], [5, 0]]) / 10
    passthrough = torch.tensor([0, 0, 0, 0.3, 0, 0.6, 0, 0])
    table = table_routes(ids, LayerRoutes(experts, weights, passthrough), torch.tensor([7, 3, 5, 4]), 4)
    assert table.experts.tolist() == [[1, 0], [2, -1], [3, -1], [-1, -1]]  # a tie goes to the heavier
    expected = torch.tensor([[13 / 22, 9 / 22], [0.3, 0], [0.3, 0], [0, 0]])
    torch.testing.assert_close(table.weights, expected)
    assert table.passthrough.tolist() == pytest.approx([0, 0.3, 0, 0])


def test_taking_more_experts_explains_no_more():
    few, many = torch.tensor([[2, -1, -1], [-1, -1, -1]]), torch.tensor([[0, 1, 2], [3, -1, -1]])
    assert overlap(few, many) == overlap(many, few) == 1 / 4


@pytest.mark.parametrize(
    "moe",
    [
        {"router": RouterConfig("HashRouter", scale=0.7), "top_k": 3},
        {"router": HASH, "by_layer": {0: {"num_experts": 2, "top_k": 1}, 1: {"top_k": 5}}},
    ],
)
def test_a_hash_loses_exactly_nothing_and_is_all_explained_even_with_unseen_tokens(moe):
    found, rises = measure(build(**moe), text(400))
    assert found.unseen_tokens > 100
    assert not rises.any() and found.increase.interval == found.increase_but_first_and_unseen.interval == [
        0,
        0,
    ]
    assert all(layer.value == 1 > layer.chance + 0.2 for layer in found.explained)


def test_a_router_that_reads_the_token_before_is_explained_by_chance_alone():
    by_layer = {1: {"router.class_path": "tests.analysis.routers.HashOfPrevious"}}
    found, rises = measure(build(router=HASH, by_layer=by_layer), text(150, 64))
    hashed, other = found.explained
    # A table that was fitted on these very tokens, of 7 occurrences each, would match half of the choices.
    assert hashed.value == 1 and other.value == pytest.approx(2 / 8, abs=0.04)
    assert other.chance == pytest.approx(2 / 8, abs=0.04) and rises.any()


def test_a_router_that_is_a_hash_but_for_first_tokens_loses_nothing_once_those_are_left_to_it():
    windows = text(20)._replace(document_ids=torch.arange(16).expand(32, 16) // 9)
    found, rises = measure(
        build(router=RouterConfig("tests.analysis.routers.HashButFirst"), top_k=1), windows
    )
    assert rises.abs().mean() > 0.01
    assert found.increase_but_first.interval == pytest.approx([0, 0], abs=1e-5)


def test_chance_allows_for_a_collapse():
    model = build()
    model.model.moe_layers()[0].router.selection_bias[:2] = 10
    collapsed, healthy = measure(model, text(20))[0].explained
    assert collapsed.value == collapsed.chance == 1 > healthy.value > healthy.chance


def test_no_table_has_seen_the_window_that_it_scores():
    model, windows = build(), text(60, count=8)
    scored = Windows._make(None if field is None else field[3:4] for field in windows)
    learned = record(model, windows)
    spoiled = learned.experts.clone()
    spoiled[:, 3 * 16 : 4 * 16] = torch.tensor([0, 1], dtype=torch.int32)

    def trial(recording):
        return TokenTables(model, windows, recording).trial(scored, record(model, scored))

    assert torch.equal(trial(learned).losses, trial(learned._replace(experts=spoiled)).losses)
    others = set(windows.input_ids[[0, 1, 2, 4, 5, 6, 7]].flatten().tolist())
    assert trial(learned).is_unseen.tolist() == [each not in others for each in scored.token_ids.tolist()]


@pytest.mark.parametrize("moe", [{}, {"zero_experts": 2}, {"router": RouterConfig("ReLURouter"), "top_k": 6}])
def test_unseen_tokens_do_not_keep_their_own_routes_but_in_the_last_figure(moe):
    ids = torch.arange(4 * 17).view(4, 17)  # no token comes twice
    found, rises = measure(build(**moe), Windows(ids[:, :-1], ids[:, 1:], numbers=torch.arange(4)))
    assert found.unseen_tokens == found.routed_tokens == 64 and found.explained == [None, None]
    assert rises.abs().mean() > 0.01
    assert found.increase_but_first_and_unseen.interval == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize("count", [3, 6, 50])
def test_the_interval_holds_the_mean_19_times_in_20_when_whole_windows_rise_together(count):
    windows = torch.arange(count).repeat_interleave(20 + torch.arange(count) % 3 * 5)
    draws = torch.randn(600, count, generator=torch.Generator().manual_seed(0))[:, windows]
    held = [low < 0 < high for low, high in (noise.interval(rises, windows) for rises in draws)]
    assert sum(held) / len(held) == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize(
    ("interval", "but_both", "explained", "verdict"),
    [
        ([0, 0], [0, 0], 1, "Yes:"),
        ([0, 0], [0, 0], 0.999, "Nearly:"),
        ([-0.1, 0.3], [-0.1, 0.3], 0.6, "Cannot tell from this text"),
        ([-0.2, -0.1], [-0.2, -0.1], 0.6, "The routers do worse"),
        ([0.01, 0.09], [0.01, 0.09], 0.6, "Nearly:"),
        ([0.01, 0.11], [0.01, 0.09], 0.6, "Not quite:"),
        ([0.11, 0.2], [0.01, 0.09], 0.6, "No:"),
        ([0.2, 0.4], [-0.01, 0.09], 0.6, "But that may all be due"),
        ([None, None], [None, None], 0.6, "Cannot tell: a loss is not finite"),
    ],
)
def test_the_verdict_follows_the_intervals(interval, but_both, explained, verdict):
    increases = Increase(interval[0], interval), Increase(interval[0], but_both)
    found = ByToken(increases[0], *increases, 900, 1000, 7, [Specialization(explained, 0.25)], 993)
    first, *others = hash_answer(SimpleNamespace(by_token=found, interventions={"learned": 2, "shuffled": 3}))
    assert verdict in first and ("But" in first) == ("But" in verdict)
    assert "lacks 7 of the 1,000 tokens" in others[-1]
    assert ("explains 100%" in others[1]) == (explained == 1)
