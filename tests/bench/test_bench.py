"""What `bench` reports and refuses. No test depends on how fast anything is."""

import json
import sys
from functools import partial

import pytest
import torch

from moe_lightning import MoEConfig, PartsConfig, cli
from moe_lightning.bench import contenders, contest, machine, plan, timing
from moe_lightning.bench.cases import Case
from moe_lightning.bench.workloads import _layer_flops_per_token
from moe_lightning.commands import bench
from moe_lightning.errors import UserError
from moe_lightning.kernels import backends, paths
from moe_lightning.model.accounting import measure
from moe_lightning.model.architecture import Architecture

CPU = torch.device("cpu")
TINY = Architecture(vocab_size=50, d_model=16, n_layers=1, context_length=8, d_ff=16)
FLAGS = ["--repeats=2", "--data.batch_size=2", "--trainer.accelerator=cpu", "--default_allocator"]
SMALL = [
    "--model.arch.d_model=16",
    "--model.arch.n_layers=1",
    "--model.arch.context_length=8",
    "--model.arch.d_ff=16",
]
FLOAT32 = ["--trainer.precision=32-true"]
THEIRS = {f"transformers {name}" for name in ("eager", "grouped_mm", "batched_mm")}


def results(capsys, *flags):
    cli.run(["bench", "--json", *FLAGS, *flags])
    return json.loads(capsys.readouterr().out)["results"]


def test_a_config_is_timed_beside_twin_reference_and_transformers(capsys):
    pytest.importorskip("transformers")
    found = results(capsys, *SMALL, "--model.optim.name=muon", "--model.arch.moe.router.score=sigmoid")
    assert [(r["part"], r["skewed"]) for r in found] == [
        ("layer", False),
        ("layer", True),
        ("step", False),
        ("decode", False),
    ]
    for result in found:
        assert set(result["arms"]) == {"ours", "dense", "reference", *THEIRS}
        assert (result["shape"], result["backend"]) == ("16,8,8,2", "sorted")
        for arm in result["arms"].values():
            assert 0 < arm["quartiles"][0] <= arm["seconds"] <= arm["quartiles"][1]
            assert arm["tokens_per_second"] == pytest.approx(result["tokens"] / arm["seconds"])
    assert found[1]["max_violation"] > found[0]["max_violation"]


def test_each_side_enters_its_best_of_both_precisions_and_the_compiler(capsys, monkeypatch):
    pytest.importorskip("transformers")
    costs = {
        ("32-true", "ours"): 4,
        ("bf16-mixed", "ours"): 2,
        ("32-true", "dense"): 1,
        ("bf16-mixed", "transformers grouped_mm compiled"): 6,
    }
    monkeypatch.setattr(contest, "time_calls", lambda calls, *_: {arm: [costs.get(arm, 9)] for arm in calls})
    monkeypatch.setattr(plan, "bfloat16_unit", lambda: "avx512")
    monkeypatch.setattr(machine, "matmul_rate", lambda _, dtype: 4e9 / dtype.itemsize)
    compiled = []

    def pretend_to_compile(function):
        compiled.append(function)
        return function

    monkeypatch.setattr(torch, "compile", pretend_to_compile)
    flags = ["--shapes", "16,8,4,2,1,50,2,8", "--parts=step", "--compile_transformers=true"]
    cli.run(["bench", "--json", *FLAGS, *flags])
    printed = capsys.readouterr()
    (result,) = json.loads(printed.out)["results"]
    assert [result[key] for key in ("layers", "vocab_size", "context_length", "tokens")] == [1, 50, 8, 16]
    (mixed,) = result["other_precisions"]
    assert set(mixed["arms"]) == {"ours", "dense", *THEIRS, *(f"{name} compiled" for name in THEIRS)}
    assert {side: (arm["precision"], arm["speed_of_ours"]) for side, arm in result["best"].items()} == {
        "ours": ("bf16-mixed", 1),
        "dense": ("32-true", 0.5),
        "transformers": ("bf16-mixed", 3),
    }
    # It is twice as fast, and so is a matrix product in that precision.
    assert mixed["arms"]["ours"]["share_of_matmul_rate"] == result["arms"]["ours"]["share_of_matmul_rate"]
    assert contenders.cross_entropy in compiled
    assert "best against best" in printed.err


def test_arms_that_share_their_weights_keep_their_own_paths():
    pytest.importorskip("transformers")
    found = contenders.transformers_contenders(Case(TINY, 2, CPU, compile_transformers=True), 16)
    assert len(found.contenders) == 6
    for name, theirs in found.contenders.items():
        assert theirs.layer.experts.config._experts_implementation == name.split()[1]
        assert theirs.compiled == name.endswith("compiled")
    ours = contenders.our_contenders(Case(TINY, 2, CPU), reference=True)
    assert [ours[name].layer.experts.backend for name in ("ours", "reference")] == ["auto", "reference"]
    assert ours["ours"].layer.experts.w_in is ours["reference"].layer.experts.w_in


def test_a_model_that_transformers_lacks_is_timed_without_it(capsys):
    pytest.importorskip("transformers")
    cli.run(["bench", *FLAGS, *SMALL, "--model.arch.positions=learned", "--parts", "step", *FLOAT32])
    rows = capsys.readouterr().out.splitlines()[-4:]
    assert [row.split()[0] for row in rows] == ["ours", "dense", "reference", "transformers"]
    assert "not timed" in rows[-1] and "positions" in rows[-1]


def test_without_transformers_a_shape_is_still_timed(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    (result,) = results(capsys, "--shapes", "16,8,4,2,1", "--parts", "step", "--trainer.precision=bf16-mixed")
    assert result["tokens"] == 128 and set(result["arms"]) == {"ours", "dense", "reference"}
    assert "moe-lightning[transformers]" in result["left_out"]["transformers"]


def test_a_dense_model_has_no_twin(capsys):
    pytest.importorskip("transformers")
    for result in results(capsys, *SMALL, "--model.arch.moe=null"):
        assert set(result["arms"]) == {"ours", "transformers"}


def test_scaling_holds_the_active_parameters_and_counts_the_optimisers_memory():
    cases = Case(TINY, 2, CPU).scaled()
    assert [(case.shape, case.tokens) for case in cases] == [
        ("16,8,8,2", 16),
        ("16,8,32,2", 16),
        ("16,8,128,2", 16),
        ("16,8,8,2", 160),
    ]
    (result,) = contest.run_contest("scaling", cases[2], 1, {"32-true": 1e9}).precisions
    # A parameter has a weight, a gradient and AdamW's two moments, each of four bytes.
    expected = 16 * measure(cases[2].arch).total_parameters
    assert result.arms["ours"].peak_memory_bytes == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("part", ["layer", "step"])
def test_a_wrong_fast_path_is_not_timed(part, monkeypatch):
    monkeypatch.setattr(paths, "run_experts", lambda *inputs: backends.run_experts(*inputs) * 0.5)
    case = Case(Architecture.from_dict(TINY.to_dict() | {"zero_init_outputs": True}), 2, CPU)
    with pytest.raises(UserError, match="disagrees"):
        contest.run_contest(part, case, 1, {"32-true": 1e9})


def test_peak_memory_is_the_most_held_at_once():
    def run():
        first = torch.empty(1000)
        torch.empty(3000)
        torch.empty(2000)
        return first

    assert timing.peak_bytes(run, CPU) == 4 * 4000


def test_arms_take_turns_and_one_far_behind_stops_early(monkeypatch):
    calls = []
    monkeypatch.setattr(timing, "seconds_for", lambda run, device: run())

    def call(name, seconds):
        calls.append(name)
        return seconds

    arms = {"a": partial(call, "a", 1), "b": partial(call, "b", 2), "c": partial(call, "c", 9)}
    assert timing.time_calls(arms, 5, CPU) == {"a": [1] * 5, "b": [2] * 5, "c": [9] * 3}
    assert "".join(calls) == "abccbaabcbaab"


@pytest.mark.parametrize(
    "flags, named",
    [
        (["--shapes", "128x256"], "width,expert_hidden"),
        (["--shapes", "16,8,4,2,1,50"], "layers,vocabulary"),
        (["--shapes", "16,8,2,4"], "top_k"),
        (["--shapes", "16,8,4,2", "--config", "quickstart"], "--shapes"),
        (["--repeats=0"], "--repeats"),
        (["--optimizer=torch.optim.SGD"], "Leave out your classes"),
        (["--parts", "everything"], "--parts"),
        (["--trainer.accelerator=tpu"], "accelerator"),
        (["--model.arch.moe=null", "--parts", "scaling"], "experts"),
        (["--model.backend=fast", "--shapes", "16,8,4,2,1"], "model.backend"),
    ],
)
def test_mistakes_are_named(flags, named):
    with pytest.raises(UserError, match=named):
        bench.main([*FLAGS, *flags])


def test_a_layer_of_ones_own_is_credited_with_the_flops_that_it_has():
    parts = PartsConfig(moe="examples.latent_experts.LatentExperts")
    arch = Architecture(20, 16, 2, 2, 8, 32, moe=MoEConfig(4, by_layer={0: {"d_expert": 8}}), parts=parts)
    halved_experts, projections, smaller_router = 2 * 3 * 8 * 8, 2 * 16 * 8, 4 * 8
    assert _layer_flops_per_token(arch) == 6 * (halved_experts + projections - smaller_router)
