import math

import pytest
import torch

from moe_lightning import Architecture, CausalLM, MoEConfig, MoELayer, Routing, UserError
from moe_lightning.balancers import (
    AdaptiveL1,
    AdaptiveLift,
    QuantileBias,
    RouterEntropy,
    SignBias,
    SwitchLoss,
    TargetBias,
    UsageMSE,
    ZLoss,
)
from moe_lightning.balancers.ensemble import Balancing
from moe_lightning.balancers.specs import build_balancers, with_implied
from moe_lightning.errors import SetupWarning
from moe_lightning.model.architecture import RouterConfig
from moe_lightning.model.routing import max_violation


def routing_of(probs, top_k, batch=1):
    probs = torch.as_tensor(probs)
    weights, experts = probs.topk(top_k)
    mask = torch.ones(len(probs), dtype=torch.bool)
    return Routing(
        probs.log(), probs, probs, experts, weights, mask, experts < 0, (batch, len(probs) // batch)
    )


class Biased:
    def __init__(self, experts):
        self.selection_bias, self.moe = torch.zeros(experts), MoEConfig(experts, 1)


def term(balancer, *routings):
    routers = [Biased(routing.num_experts) for routing in routings]
    return Balancing({"term": balancer}, routers).terms(routings)["term"].item()


@pytest.mark.parametrize("scope", ["sequence", "micro_batch", "global"])
def test_switch_loss_worked_by_hand(scope):
    loss = SwitchLoss(scope=scope)
    for top_k in (1, 2, 4):
        assert term(loss, routing_of([[0.25] * 4] * 6, top_k)) == pytest.approx(1.0)
    assert term(loss, routing_of([[0.4, 0.3, 0.2, 0.1]] * 6, 2)) == pytest.approx(1.4)
    assert term(loss, routing_of([[0.9, 0.1]] * 6, 1), routing_of([[0.1, 0.9]] * 6, 1)) == pytest.approx(1.8)


def test_only_the_sequence_scope_objects_to_sequences_that_specialise():
    routing = routing_of([[0.9, 0.1]] * 3 + [[0.1, 0.9]] * 3, 1, batch=2)
    assert term(SwitchLoss(scope="sequence"), routing) == pytest.approx(1.8)
    assert term(SwitchLoss(), routing) == pytest.approx(1.0)


def test_the_global_scope_counts_the_micro_batches_of_one_step():
    balancing = Balancing({"load": SwitchLoss(scope="global")}, [Biased(2)])
    left, right = routing_of([[0.9, 0.1]] * 3, 1), routing_of([[0.1, 0.9]] * 3, 1)
    assert [balancing.terms([r])["load"].item() for r in (left, right)] == pytest.approx([1.8, 1.0])
    balancing.finish_step()
    assert balancing.terms([right])["load"].item() == pytest.approx(1.8)


def test_other_losses_worked_by_hand():
    routing = routing_of([[0.5, 0.25, 0.125, 0.125]] * 3, 2)
    assert term(ZLoss(), routing._replace(logits=routing.logits + 3)) == pytest.approx(9)
    assert term(UsageMSE(), routing) == pytest.approx(1 / 16)
    assert term(RouterEntropy(), routing) == pytest.approx(1.75 * math.log(2))


def test_usage_mse_passes_its_gradient_through_the_probabilities():
    probs = torch.tensor([[0.5, 0.25, 0.125, 0.125]], requires_grad=True)
    UsageMSE().loss(routing_of(probs, 2), None).backward()
    assert probs.grad[0].tolist() == pytest.approx([0.125, 0.125, -0.125, -0.125])


def test_the_sign_bias_moves_once_by_the_whole_steps_counts():
    router = Biased(3)
    balancing = Balancing({"bias": SignBias(0.01)}, [router])
    first, second = [0.8, 0.1, 0.1], [0.1, 0.8, 0.1]
    assert balancing.terms([routing_of([first] * 4, 1)]) == {}
    balancing.terms([routing_of([second] * 2, 1)])
    assert not router.selection_bias.any()
    balancing.finish_step()
    assert router.selection_bias.tolist() == pytest.approx([-0.01, 0, 0.01])


def test_the_quantile_bias_worked_by_hand():
    # The runner-up's score less each expert's own: [-.8, -.6, -.4, -.2] and zeros. Each is due 2 tokens.
    router = Biased(2)
    balancing = Balancing({"bias": QuantileBias()}, [router])
    balancing.terms([routing_of([[0.9, 0.1], [0.8, 0.2], [0.7, 0.3], [0.6, 0.4]], 1)])
    balancing.terms([routing_of([[0.6, 0.4]] * 4, 1)])  # -.2 and 0; the two batches are averaged
    balancing.finish_step()
    assert router.selection_bias.tolist() == pytest.approx([-0.15, 0.15])


def test_the_quantile_bias_evens_out_a_skewed_batch():
    scores = torch.rand(4096, 8, generator=torch.Generator().manual_seed(0)) + torch.arange(8) / 8
    router = Biased(8)
    balancing = Balancing({"bias": QuantileBias()}, [router])
    assert routing_of(scores, 2).counts().max() > 2000
    for _ in range(20):
        balancing.terms([routing_of(scores, 2)])
        balancing.finish_step()
    assert max_violation(routing_of(scores + router.selection_bias, 2).counts()) < 0.01


def test_the_quantile_bias_needs_an_expert_left_out():
    with pytest.raises(UserError, match="top_k"):
        QuantileBias().check(MoEConfig(num_experts=2, top_k=2))


def everything():
    losses = {scope: SwitchLoss(scope=scope) for scope in ("sequence", "micro_batch", "global")}
    return losses | {
        "z": ZLoss(),
        "mse": UsageMSE(),
        "h": RouterEntropy(),
        "q": QuantileBias(),
        "s": SignBias(),
    }


def one_step(ids, mask=None, checkpointing=False):
    arch = Architecture(30, 16, 2, 2, d_ff=32, init="torch", moe=MoEConfig(4, 2, capacity_factor=1.0))
    model = CausalLM(arch, seed=0)
    model.checkpoint_activations = checkpointing
    routers = [layer.router for layer in model.moe_layers()]
    balancing = Balancing(everything(), routers)
    out = model(ids, mask, targets=ids if mask is None else ids.masked_fill(~mask, -100))
    terms = balancing.terms(out.routings)
    (out.loss + sum(terms.values())).backward()
    balancing.finish_step()
    gradients = [parameter.grad for parameter in model.parameters()]
    return out.loss, terms, [r.counts() for r in out.routings], [r.selection_bias for r in routers], gradients


def test_padding_and_activation_checkpointing_change_no_loss_count_or_bias():
    ids = torch.randint(30, (4, 12), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(12).expand(4, 12) < 9
    mask = mask & torch.tensor([True, True, True, False])[:, None]
    plain = one_step(ids[:3, :9].contiguous())
    torch.testing.assert_close(one_step(ids, mask), plain)
    torch.testing.assert_close(one_step(ids[:3, :9].contiguous(), checkpointing=True), plain)


@pytest.mark.parametrize(
    "balancer",
    [
        None,
        SwitchLoss(0.1),
        SwitchLoss(0.1, "sequence"),
        SwitchLoss(0.1, "global"),
        UsageMSE(1.0),
        RouterEntropy(-0.1),
        SignBias(0.01),
        QuantileBias(),
    ],
    ids=lambda balancer: type(balancer).__name__,
)
def test_each_balancer_revives_a_collapsed_router_and_none_leaves_it(balancer):
    torch.manual_seed(0)
    layer = MoELayer(Architecture(d_model=16, d_ff=16, init="torch", moe=MoEConfig(8, 2)))
    layer.router.weight.data[:2, 0] = 3.0  # channel 0 is constant, so experts 0 and 1 win every token
    balancing = Balancing({} if balancer is None else {"it": balancer}, [layer.router])
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.02)
    violations = []
    for _ in range(200):
        x = torch.cat([torch.ones(4, 64, 1), torch.randn(4, 64, 15)], dim=-1)
        y, routing = layer(x)
        aux = sum(balancer.weight * value for value in balancing.terms([routing]).values())
        optimizer.zero_grad()
        ((y - x.tanh()).square().mean() + aux).backward()
        optimizer.step()
        balancing.finish_step()
        violations.append(max_violation(routing.counts()).item())
    final = sum(violations[-10:]) / 10
    assert violations[0] > 2.8
    assert final > 2.5 if balancer is None else final < 1.0


def layer_with(balancers, class_path="Router", **moe):
    """A layer whose router's logits are its input, and its Balancing."""
    moe = MoEConfig(4, d_expert=8, router=RouterConfig(class_path), **moe)
    layer = MoELayer(Architecture(d_model=4 + moe.zero_experts, moe=moe))
    layer.router.weight.data = torch.eye(4 + moe.zero_experts)
    return layer, Balancing(balancers, [layer.router])


RELU_LOGITS = torch.tensor([[2.0, 1, -1, -1], [1, -2, -1, -3]])


@pytest.mark.parametrize("target, l1, lift", [(1, 1.2, 1 / 1.2), (1.5, 1, 1 / 1.2), (2, 1 / 1.2, 1.2)])
def test_adaptive_l1_worked_by_hand(target, l1, lift):
    balancers = {"l1": AdaptiveL1(0.1), "lift": AdaptiveLift(0.1)}
    layer, balancing = layer_with(balancers, "ReLURouter", top_k=3, target_experts=target)
    terms = balancing.terms([layer(RELU_LOGITS)[1]])
    assert terms["l1"].item() == pytest.approx(4 / target * (1 * 1.5 + 0.5 * 0.5))
    assert terms["lift"].item() == pytest.approx((1 + 2) / 4)  # of the two experts that no token took
    balancing.finish_step()
    assert [each.weight for each in balancers.values()] == pytest.approx([0.1 * l1, 0.1 * lift])


@pytest.mark.parametrize("common_rate, shift", [(0.1, 0), (0.5, 0.4 * (1.5 - 1) / 2 / 4)])
def test_target_bias_worked_by_hand(common_rate, shift):
    layer, balancing = layer_with(
        {"target": TargetBias(0.1, common_rate)}, zero_experts=2, target_experts=1.5
    )
    balancing.terms([layer(torch.tensor([[3.0, 2, 0, 0, 0, 0], [0, 0, 0, 0, 2, 3]]))[1]])
    balancing.finish_step()
    papers = [0.1 * (1.5 / 2 / 4 - count / (2 * 2)) for count in (1, 1, 0, 0)]
    assert layer.router.selection_bias.tolist() == pytest.approx([bias + shift for bias in papers])


@pytest.mark.parametrize("scope", ["sequence", "micro_batch", "global"])
def test_an_empty_slot_counts_in_no_loss(scope):
    layer, balancing = layer_with({"load": SwitchLoss(scope=scope)}, "ReLURouter", top_k=3)
    assert balancing.terms([layer(RELU_LOGITS)[1]])["load"].item() == pytest.approx(
        4 * (2 / 3 * 5 / 6 + 1 / 3 / 6)
    )


def test_unlike_megatrons_the_loss_counts_the_biased_choice_and_the_quantiles_are_of_scores():
    layer, balancing = layer_with({"load": SwitchLoss(), "bias": QuantileBias()}, top_k=1)
    layer.router.selection_bias[3] = 1.0
    scores = torch.tensor([0.4, 0.3, 0.2, 0.1])
    assert balancing.terms([layer(scores.log()[None])[1]])["load"].item() == pytest.approx(4 * 0.1)
    balancing.finish_step()
    torch.testing.assert_close(layer.router.selection_bias, scores.mean() - scores)


def test_quantile_bias_balances_a_varying_number_of_experts():
    layer, balancing = layer_with({"bias": QuantileBias()}, "TopPRouter", top_k=3)
    logits = torch.randn(2000, 4, generator=torch.Generator().manual_seed(0)) / 2 + torch.tensor(
        [0.5, 0, 0, -0.5]
    )
    violations = []
    for _ in range(10):
        routing = layer(logits)[1]
        violations.append(max_violation(routing.counts()))
        balancing.terms([routing])
        balancing.finish_step()
    assert violations[0] > 0.5 and violations[-1] < 0.05


@pytest.mark.parametrize("pull", [-1, 1])
def test_target_bias_holds_the_mean_against_a_loss_that_pulls_either_way(pull):
    torch.manual_seed(0)
    moe = MoEConfig(4, 3, zero_experts=4, target_experts=1.5)
    arch = Architecture(d_model=8, moe=moe, init="torch")
    router = MoELayer(arch).router
    balancing = Balancing(build_balancers(with_implied({}, arch), arch), [router])
    optimizer, means = torch.optim.Adam(router.parameters(), lr=0.01), []
    liking = torch.randn(7, 4) / 2
    for _ in range(300):
        x = torch.randn(256, 7)
        routing = router(torch.cat([x, torch.ones(256, 1)], 1), None, torch.ones(256, dtype=torch.bool))
        task = (routing.logits - x @ liking - pull).square().mean()
        (0.01 * task + balancing.loss([routing])).backward()
        optimizer.step()
        optimizer.zero_grad()
        balancing.finish_step()
        means.append(routing.counts().sum().item() / 256)
    assert torch.tensor(means[-100:]).view(4, 25).mean(1).tolist() == pytest.approx([1.5] * 4, rel=0.1)


def test_state_that_a_checkpoint_cannot_hold_is_named_and_not_continued_without():
    balancer = ZLoss()
    _, balancing = layer_with({"z": balancer})
    assert balancing.state_dict() == {}
    balancer.seen = {1, 2}
    with pytest.warns(SetupWarning, match="ZLoss.seen changes in training"):
        state = balancing.state_dict()
    with pytest.raises(UserError, match=r"could not hold ZLoss\.seen, so a continued run would differ"):
        layer_with({"z": ZLoss()})[1].load_state_dict(state)
