import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_lightning import Architecture, CausalLM, MoEConfig, MoELayer, UserError
from moe_lightning.model.accounting import measure, twin_mismatch
from moe_lightning.model.architecture import RouterConfig


def small(**changes):
    shape = {"vocab_size": 30, "d_model": 16, "n_layers": 2, "n_heads": 4, "context_length": 12, "d_ff": 32}
    return Architecture(**{**shape, "init": "torch", **changes})


routers = st.builds(
    RouterConfig,
    class_path=st.sampled_from(["Router", "HashRouter"]),
    score=st.sampled_from(["softmax", "sigmoid"]),
    renormalize=st.sampled_from([None, True, False]),
    scale=st.sampled_from([1.0, 2.5]),
    temperature=st.sampled_from([1.0, 0.5]),
    noise=st.sampled_from([0.0, 1.0]),
    groups=st.sampled_from([1, 2]),
)
mixtures = st.builds(
    MoEConfig,
    num_experts=st.sampled_from([6, 8]),
    top_k=st.integers(1, 3),
    shared_experts=st.integers(0, 1),
    dense_layers=st.integers(0, 1),
    capacity_factor=st.sampled_from([None, 0.3, 1.0]),
    router=routers,
)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(mixtures, st.booleans(), st.integers(1, 11), st.sampled_from([None, "head", "full"]))
def test_no_later_token_changes_an_earlier_logit(moe, training, cut, qk_norm):
    model = CausalLM(small(moe=moe, qk_norm=qk_norm, n_kv_heads=2), seed=cut).train(training)
    generator = torch.Generator().manual_seed(cut)
    for layer in model.moe_layers():
        layer.router.selection_bias.normal_(0, 0.1, generator=generator)
    ids = torch.randint(30, (3, 12), generator=generator)
    changed = torch.cat([ids[:, :cut], (ids[:, cut:] + 7) % 30], dim=1)
    logits = []
    for batch in (ids, changed):
        torch.manual_seed(0)
        logits.append(model(batch).logits)
    torch.testing.assert_close(logits[0][:, :cut], logits[1][:, :cut], rtol=1e-5, atol=1e-5)
    assert not torch.allclose(logits[0][:, cut:], logits[1][:, cut:])


def test_a_swiglu_block_has_the_parameters_counted_by_hand():
    arch = small(d_model=64, n_layers=1, moe=MoEConfig(num_experts=8, top_k=2, d_expert=128))
    assert sum(p.numel() for p in MoELayer(arch).parameters()) == 197_120
    size = measure(arch)
    assert size.total_parameters - size.active_parameters == 197_120 - 49_664


def test_flops_equal_what_torch_counts():
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    arch = small(moe=MoEConfig(shared_experts=1, d_expert=8), ffn_bias=True, positions="learned")
    model = CausalLM(arch, "reference")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.randint(30, (2, 12)))
    assert measure(arch).flops_per_token == 3 * counter.get_total_flops() / 24


@pytest.mark.parametrize(
    "init, spread", [("torch", (3 * 64) ** -0.5), ("xavier", (2 / 192) ** 0.5), ("normal", 0.02)]
)
def test_a_stacked_expert_starts_like_a_lone_matrix(init, spread):
    experts = MoELayer(small(d_model=64, init=init, activation="relu", moe=MoEConfig(d_expert=128))).experts
    assert experts.w_in.std(dim=(1, 2)).tolist() == pytest.approx([spread] * 8, rel=0.05)


@pytest.mark.parametrize("renormalize, learns", [(None, True), (True, False)])
def test_a_top_1_router_learns_unless_its_weight_is_renormalised(renormalize, learns):
    model = CausalLM(small(moe=MoEConfig(top_k=1, router=RouterConfig(renormalize=renormalize))), seed=0)
    ids = torch.randint(30, (4, 12))
    model(ids, targets=ids).loss.backward()
    norm = model.moe_layers()[0].router.weight.grad.norm()
    assert norm > 1e-6 if learns else norm == 0


@pytest.mark.parametrize(
    "moe", [MoEConfig(), MoEConfig(d_expert=40), MoEConfig(shared_experts=1), MoEConfig(d_expert=64, every=2)]
)
def test_the_twin_has_the_same_active_parameters(moe):
    arch = Architecture(vocab_size=100, moe=moe)
    twin = measure(arch.dense_twin())
    assert twin.total_parameters == pytest.approx(measure(arch).active_parameters, rel=0.02)
    assert twin_mismatch(arch) is None


def test_a_twin_that_misses_says_by_how_much():
    assert "%" in twin_mismatch(small(moe=MoEConfig(num_experts=64)))


def test_twins_start_from_the_same_attention_and_embeddings():
    moe, dense = CausalLM(small(), seed=3).state_dict(), CausalLM(small(moe=None), seed=3).state_dict()
    shared = [name for name in dense if name in moe]
    assert "blocks.1.attention.qkv.weight" in shared
    assert all(torch.equal(moe[name], dense[name]) for name in shared)


def test_moe_layers_follow_the_leading_dense_ones_at_their_interval():
    model = CausalLM(small(n_layers=6, moe=MoEConfig(dense_layers=1, every=2)))
    assert [i for i, block in enumerate(model.blocks) if isinstance(block.ffn, MoELayer)] == [2, 4]


def test_the_stats_mask_changes_counts_but_no_logit():
    model, ids = CausalLM(small()), torch.randint(30, (2, 12))
    counted = torch.arange(12).expand(2, 12) < 5
    masked = model(ids, stats_mask=counted)
    assert masked.routings[0].counts().sum() == 2 * 5 * 2
    assert torch.equal(masked.logits, model(ids).logits)


@pytest.mark.parametrize(
    ("name", "value"), [("n_layers", 1_000_000), ("d_model", 10**12), ("d_ff", 10**20), ("vocab_size", 2**40)]
)
def test_a_size_past_its_limit_is_refused_before_anything_is_built(name, value):
    with pytest.raises(UserError, match=f"model.arch.{name} must be at most"):
        Architecture(**{name: value})


def test_a_sequence_past_the_context_is_an_error():
    with pytest.raises(UserError, match="context_length"):
        CausalLM(small())(torch.zeros(1, 13, dtype=torch.long))


@pytest.mark.parametrize(
    "site", ["attention", "attention_output", "ffn_hidden", "ffn_output", "expert_output"]
)
def test_dropout_acts_at_each_site_in_training_only(site):
    arch, ids = small(dropout=0.5, dropout_sites=[site]), torch.randint(30, (2, 12))
    plain = CausalLM(dataclasses.replace(arch, dropout=0.0), seed=0)(ids).logits
    model = CausalLM(arch, seed=0)
    assert not torch.allclose(model(ids).logits, plain)
    torch.testing.assert_close(model.eval()(ids).logits, plain)


def test_bfloat16_weights_leave_routing_and_positions_exact():
    model = CausalLM(small(context_length=600), seed=0)
    router = model.moe_layers()[0].router
    router.selection_bias.fill_(0.501)
    model.bfloat16()
    assert torch.equal(router.selection_bias, torch.full((8,), 0.501))
    ids = torch.randint(30, (1, 8))
    near, far = model(ids), model(ids, positions=torch.arange(513, 521))
    assert near.routings[0].logits.dtype == near.routings[0].weights.dtype == torch.float32
    # Rotary attention sees distances alone. In bfloat16, positions 513 to 520 would collapse into three.
    torch.testing.assert_close(near.routings[0].logits, far.routings[0].logits, atol=0.02, rtol=0)
