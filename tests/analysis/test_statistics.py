"""Each statistic on routes built so that the answer is known."""

import math

import pytest
import torch

from moe_lightning.analysis import statistics
from moe_lightning.analysis.interventions import random_experts
from moe_lightning.analysis.similarity import expert_similarity
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.feedforward import Experts

ROUTES = torch.tensor([[0, 1], [1, 0], [0, 2], [0, 1]])  # of 4 experts; the last is idle


def at_random(seed, tokens=20_000):
    return random_experts(torch.Size([1, tokens, 2]), [8], torch.Generator().manual_seed(seed))[0]


def test_usage_and_its_entropy():
    assert statistics.usage(ROUTES, 4).tolist() == [4 / 8, 3 / 8, 1 / 8, 0]
    shares = torch.tensor([[0.25] * 4, [0.5, 0.5, 0, 0], [1, 0, 0, 0]])
    assert statistics.entropy(shares).tolist() == pytest.approx([math.log(4), math.log(2), 0])


def test_co_activation_is_over_the_tokens_of_the_row():
    nan = math.nan
    expected = [[nan, 3 / 4, 1 / 4, 0], [1, nan, 0, 0], [1, 0, nan, 0], [nan] * 4]
    torch.testing.assert_close(
        statistics.co_activation(ROUTES, 4), torch.tensor(expected).double(), equal_nan=True
    )


def test_agreement_ignores_the_order_of_a_tokens_experts():
    assert statistics.agreement(ROUTES, ROUTES.flip(1)) == 1
    assert statistics.agreement(ROUTES, torch.tensor([[0, 1], [2, 3], [2, 3], [3, 0]])) == 4 / 8


def test_random_routes_give_what_the_page_calls_chance():
    routes = at_random(0)
    assert (routes[:, 0] != routes[:, 1]).all()
    assert statistics.agreement(routes, at_random(1)) == pytest.approx(2 / 8, abs=0.01)
    pairs = statistics.co_activation(routes, 8)
    assert (pairs - 1 / 7).nan_to_num().abs().max() < 0.02
    assert (statistics.domain_shares(routes, torch.arange(20_000) % 2, 2, 8) - 2 / 8).abs().max() < 0.02


def test_domains():
    domains = torch.tensor([0, 0, 1, 1])
    assert statistics.domain_shares(ROUTES, domains, 2, 4).tolist() == [[1, 1, 0, 0], [1, 0.5, 0.5, 0]]
    apart = torch.tensor([[0, 1], [0, 1], [2, 3], [2, 3]])
    assert statistics.domain_specialization(apart, domains, 2, 4) == 0.5
    assert statistics.domain_specialization(apart, torch.tensor([0, 1, 0, 1]), 2, 4) == 0


def test_vocabulary_specialization_leaves_out_rare_tokens():
    token_ids = torch.tensor([70_000] * 10 + [5] * 30 + [6])
    experts = torch.tensor([0] * 10 + [1, 2, 3] * 10 + [3])[:, None]
    assert statistics.vocabulary_specialization(experts, token_ids, 4) == (10 + 10) / 40
    assert math.isnan(statistics.vocabulary_specialization(experts[:9], token_ids[:9], 4))


def test_typical_tokens_prefer_evidence_to_a_lucky_share():
    token_ids = torch.tensor([1] * 100 + [2] * 3 + [3] * 400 + [4])
    experts = torch.tensor([0] * 90 + [1] * 10 + [0] * 3 + [1] * 400 + [2])[:, None]
    assert statistics.typical_tokens(experts, token_ids, 4, limit=5) == [
        [(1, 0.9, 100), (2, 1.0, 3)],
        [(3, 1.0, 400)],
        [],
        [],
    ]


@torch.no_grad()
def test_similarity_sees_through_the_order_of_hidden_units():
    torch.manual_seed(0)
    experts = Experts(Architecture(d_model=8, n_heads=2, activation="gelu"), hidden=6, experts=4)
    order = torch.tensor([3, 0, 5, 1, 2, 4])
    experts.w_in[1], experts.w_out[1] = experts.w_in[0, order], 3 * experts.w_out[0][:, order]
    experts.w_in[2], experts.w_out[2] = experts.w_in[0], -experts.w_out[0]
    experts.w_out[:3, 4:], experts.w_out[3, :4] = 0, 0  # the last writes to other channels
    cosines = expert_similarity(experts, torch.randn(32, 8))
    assert cosines[0, 1:].tolist() == pytest.approx([1, -1, 0], abs=1e-5)


def test_empty_slots_count_nowhere():
    experts = torch.tensor([[0, 1], [0, -1], [-1, -1], [-1, 2]] * 10)
    token_ids = torch.tensor([5, 6, 7, 6] * 10)
    assert statistics.usage(experts, 4).tolist() == [0.5, 0.25, 0.25, 0]
    assert statistics.agreement(experts, torch.tensor([[0, -1]] * 40)) == 0.5
    assert statistics.co_activation(experts, 4)[0, 1:].tolist() == [0.5, 0, 0]
    assert statistics.co_activation_chance(experts, 4) == pytest.approx(2 / 4 / 3)
    assert statistics.vocabulary_specialization(experts, token_ids, 4) == 0.75
    assert statistics.domain_specialization(experts, torch.tensor([0, 0, 0, 1] * 10), 2, 4) == 1.5 / 4
    assert statistics.token_demands(experts, token_ids) == [(5, 2, 10), (6, 1, 20), (7, 0, 10)]
