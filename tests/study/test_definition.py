import re

import pytest

from moe_lightning.errors import UserError
from moe_lightning.launch.processes import Slot, make_slots
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import Architecture, MoEConfig
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.shipped import SHIPPED_STUDIES
from moe_lightning.study.design.arms import total_twin
from moe_lightning.study.design.protocol import StudyProtocol
from moe_lightning.study.design.request import read_request
from moe_lightning.study.design.resolving import StudyResolver
from moe_lightning.study.judging.outline import outline_study

OF_ANOTHER_SIZE = ("two_layers", "width_96", "dense_stem")  # in speedrun_ideas, whose table gives their FLOPs


def resolver(*argv):
    return StudyResolver(read_request(read_arguments(list(map(str, argv)), studies=True)))


def resolved(*argv):
    return resolver(*argv).resolve()


@pytest.mark.parametrize("path", sorted(SHIPPED_STUDIES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_study_is_found_by_name_and_its_arms_match(path, base_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = base_config.parent / "text.txt"
    study = resolved("--config", path.stem, "--data.source", text, "--data.val_split=null")
    assert len(study.seeds) >= 3
    assert len({str(arm.config) for arm in study.arms}) == len(study.arms)
    for name, arm in outline_study(study).arms.items():
        assert abs(arm.match.off_by) < 0.05 or arm.equal_flops or name in OF_ANOTHER_SIZE


def test_flags_win_over_the_study_file_and_an_arm_over_both(write_study, tmp_path):
    arms = {"a": {}, "b": {"trainer": {"max_steps": 7}, "model.balancers.load.weight": 0.5}}
    path = write_study(arms, seeds=[5, 6], **{"trainer.max_steps": 99, "data.batch_size": 2})
    study = resolved("--config", path, "--trainer.max_steps=50", "--seeds=[8]")
    assert study.seeds == [8]
    assert [arm.tokens for arm in study.arms] == [50 * 2 * 16, 7 * 2 * 16]
    assert [arm.config.model.balancers["load"]["init_args"]["weight"] for arm in study.arms] == [
        0.01,
        0.5,
    ]


@pytest.mark.parametrize(
    ("arms", "settings", "message"),
    [
        ({"a": {}}, {}, "at least two arms"),
        ({"a": {}, "b": {}}, {"baseline": "c"}, "as `baseline`: a, b"),
        ({"a/b": {}, "A b": {}}, {}, "would share a folder"),
        ({"a": {}, False: {}}, {}, "Put it in quotes"),
        ({"a": {}, "\x1b[2J": {}}, {}, "printable"),
        ({"a": {}, "b": {"data": {"val_tokens": 9}}}, {}, "only on the same text"),
        ({"a": {}, "b": {"data.val_seed": 1}}, {}, "arm a and arm b would not compare"),
        ({"a": {}, "b": {"seed_everything": 4}}, {}, "seed_offset"),
        ({"a": {}, "b": {"twin": "half"}}, {}, "active, total, lookup or hash"),
        ({"a": {}, "b": {"model.arch.moe.top_k": 9}}, {}, "arm b: model.arch.moe.top_k (9)"),
        ({"a": {}, "b": {}}, {"seed": [1]}, "no setting seed. Did you mean --seeds?"),
        ({"a": {}, "b": {}}, {"seeds": 5}, "--seeds=[A,B]"),
        ({"a": {}, "b": {}}, {"seeds": [1, 1]}, "a value twice"),
        ({"a": {}, "b": {"slurm.minutes": 5}}, {}, "which only the study sets"),
        ({"a": {}, "b": {}}, {"learning_rates": [0.1], "tuning_seeds": [2]}, "overlap"),
        ({"a": {}, "b": {}}, {"trainer.limit_val_batches": 0}, "compares validation losses"),
        ({"a": {}, "b": {}}, {"format_version": 2}, "Upgrade"),
    ],
)
def test_a_faulty_study_is_refused_by_name(arms, settings, message, write_study, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        resolved("--config", write_study(arms, **settings))


def test_an_own_part_is_checked_in_the_twin_that_trains(write_study):
    def study(block, arm, **settings):
        arms = {"plain": {}, "own": {**arm, "model.arch.parts.block": f"tests.own.{block}"}}
        return resolved("--config", write_study(arms, **settings))

    twin = study("DenseBlock", {"twin": "active"}).arms[1]
    assert twin.arch.moe is None
    assert twin.arch.parts.block is not None
    with pytest.raises(UserError, match=r"arm own: .*sees later tokens"):
        study("PeekingIfDense", {"twin": "active"})
    with pytest.raises(UserError, match=r"controls of arm own: .*sees later tokens"):
        study("PeekingIfDense", {}, why=True)


def test_a_dense_config_has_no_automatic_study(base_config, tmp_path):
    with pytest.raises(UserError, match="no MoE to compare"):
        resolved("--config", base_config, "--model.arch.moe=null")


def test_tuning_avoids_the_seeds_of_offset_arms_too():
    assert StudyProtocol(learning_rates=[0.1]).with_seeds(0, {0, 1000}).tuning_seeds == [1003]


@pytest.mark.parametrize("moe", [MoEConfig(), MoEConfig(16, 3, 1, d_expert=20, dense_layers=1, every=3)])
def test_the_total_twin_has_the_moes_parameters(moe):
    arch = Architecture(vocab_size=50, moe=moe, ffn_bias=True, d_ff=100)
    ours, theirs = (sum(p.numel() for p in skeleton(each).parameters()) for each in (arch, total_twin(arch)))
    assert theirs == pytest.approx(ours, rel=0.02)
    assert total_twin(arch).moe is None


def test_gpus_are_shared_out_in_whole_groups():
    assert make_slots(["4", "5", "6"], 1, 1) == [Slot("4"), Slot("5"), Slot("6")]
    assert make_slots(["0", "1", "2", "3", "4"], 2, 1) == [Slot("0,1"), Slot("2,3")]
    assert make_slots([], 1, 1) == [Slot()]
    assert make_slots([], 1, 2) == [Slot(threads=1)] * 2


def test_dotted_keys_act_at_any_depth_of_an_arm(write_study):
    arms = {"a": {}, "v1.5": {"model": {"arch.moe.num_experts": 16, "balancers": {"load.weight": 0.5}}}}
    _, arm = resolved("--config", write_study(arms)).arms
    assert (arm.name, arm.arch.moe.num_experts) == ("v1.5", 16)
    assert arm.config.model.balancers["load"]["init_args"]["weight"] == 0.5


@pytest.mark.parametrize("flag", ["--trainer.overfit_batches=2", "--trainer.fast_dev_run=true"])
def test_what_would_cut_a_run_short_is_refused(base_config, flag):
    with pytest.raises(UserError, match="from end to end"):
        resolved("--config", base_config, flag)
