import os

import pytest
import torch

from moe_lightning import UserError, cli, load
from moe_lightning.convert.exporting import to_transformers
from moe_lightning.convert.upcycling import upcycle, upcycle_run
from moe_lightning.errors import SetupWarning

GPT = {"activation": "gelu", "ffn_bias": True, "norm": "layernorm", "positions": "learned", "head_bias": True}


@pytest.mark.parametrize(
    ("settings", "flags", "layers", "experts"),
    [
        ({}, [], [0, 1, 2], 8),
        (GPT, ["--num_experts=3", "--top_k=3"], [0, 1, 2], 3),
        ({"tie_embeddings": True}, ["--score=sigmoid", "--dense_layers=1"], [1, 2], 8),
        ({"qk_norm": "head"}, ["--every=2"], [1], 8),
    ],
)
def test_upcycled_run_computes_the_same_function(
    settings, flags, layers, experts, ours, as_run, ids, tmp_path
):
    dense = ours(moe=None, **settings)
    cli.run(["upcycle", as_run(dense), str(tmp_path / "new"), *flags])
    model = load(tmp_path / "new")[0]
    out = model(ids)
    torch.testing.assert_close(out.logits, dense(ids).logits, atol=1e-5, rtol=0)
    assert model.arch.moe_layers == layers
    assert all(len(routing.experts.unique()) == experts for routing in out.routings)


def test_top_1_keeps_the_function_and_warns_that_its_router_cannot_learn(ours, ids):
    dense = ours(moe=None)
    with pytest.warns(SetupWarning, match="top_k=1"):
        model = upcycle(dense, top_k=1)
    torch.testing.assert_close(model(ids).logits, dense(ids).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("qk_norm", "name"), [(None, "mixtral"), ("head", "qwen3_moe"), ("full", "olmoe")])
def test_upcycled_model_exports(qk_norm, name, ours):
    assert to_transformers(upcycle(ours(moe=None, qk_norm=qk_norm))).config.model_type == name


@pytest.mark.parametrize(("qk_norm", "warns"), [(None, True), ("head", False)])
def test_layout_that_will_not_export_is_warned_of(qk_norm, warns, ours, as_run, tmp_path, recwarn):
    upcycle_run(as_run(ours(moe=None, qk_norm=qk_norm)), tmp_path / "new", every=2)
    assert any("will not export" in str(warning.message) for warning in recwarn) == warns


def test_noise_is_relative_to_each_matrix_and_differs_between_experts(ours):
    dense = ours(moe=None)
    ffn = dense.blocks[0].ffn
    ffn.w_out.data *= 10
    experts = upcycle(dense, noise=0.1).moe_layers()[0].experts
    for copies, original in ((experts.w_in, ffn.w_in), (experts.w_out, ffn.w_out)):
        assert ((copies - original).std() / original.std()).item() == pytest.approx(0.1, rel=0.05)
        assert ((copies[0] - copies[1]).std() / original.std()).item() == pytest.approx(0.141, rel=0.1)


def test_reinit_draws_whole_hidden_units_anew_and_others_in_each_expert(ours):
    dense = ours(moe=None)
    ffn, experts = dense.blocks[0].ffn, upcycle(dense, reinit=0.25).moe_layers()[0].experts
    gate, up = (experts.w_in != ffn.w_in).any(-1).chunk(2, dim=1)  # [experts, hidden]
    down = (experts.w_out != ffn.w_out).any(1)
    assert torch.equal(gate, up) and torch.equal(gate, down)
    assert gate.sum(1).tolist() == [12] * 8
    assert len(gate.unique(dim=0)) == 8
    assert experts.w_out.mT[down].std().item() == pytest.approx(ffn.w_out.std().item(), rel=0.1)


def test_seed_alone_decides_the_result(ours):
    dense = ours(moe=None)
    first, again, other = (upcycle(dense, noise=0.1, reinit=0.5, seed=seed) for seed in (1, 1, 2))
    torch.testing.assert_close(first.state_dict(), again.state_dict(), atol=0, rtol=0)
    assert not torch.equal(first.moe_layers()[0].router.weight, other.moe_layers()[0].router.weight)


@pytest.mark.parametrize(
    ("moe", "flag", "message"),
    [
        ({}, "--top_k=2", "already has experts"),
        (None, "--top_k=9", "must not exceed num_experts"),
        (None, "--noise=-1", "noise must be 0 or more"),
        (None, "--reinit=1.5", "reinit must be from 0 to 1"),
        (None, "--dense_layers=3", "none of the 3 layers"),
    ],
)
def test_impossible_request_is_refused_and_writes_nothing(moe, flag, message, ours, as_run, tmp_path):
    with pytest.raises(UserError, match=message):
        cli.run(["upcycle", as_run(ours(moe=moe)), str(tmp_path / "new"), flag])
    assert os.listdir(tmp_path) == ["run"]


def test_run_is_not_upcycled_onto_itself(ours, as_run):
    run = as_run(ours(moe=None))
    with pytest.raises(UserError, match="already exists"):
        cli.run(["upcycle", run, run])
    assert load(run)[0].arch.moe is None
