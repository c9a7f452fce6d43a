"""The arms that `why` adds, and the twins that they are."""

from dataclasses import replace

import pytest

from moe_lightning import MoELayer, Router
from moe_lightning.errors import UserError
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import Architecture, MoEConfig, RouterConfig
from moe_lightning.model.part_settings import LookupConfig, PartsConfig
from moe_lightning.model.routers import HashRouter
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.study.design.arms import Controls
from moe_lightning.study.design.request import read_request
from moe_lightning.study.design.twins import hash_twin, lookup_twin
from moe_lightning.study.running.folder import open_study
from moe_lightning.study.running.runs import StudyRuns
from moe_lightning.training.fitting.setup import RunSetup
from tests.study.test_definition import resolved, resolver

ARCH = Architecture(vocab_size=50, d_model=16, n_layers=3, n_heads=2, d_ff=64)
LAYERS_DIFFER = {
    1: {"num_experts": 16, "top_k": 4},
    2: {"router.class_path": "TopPRouter", "router.scale": 2},
}


class LayerWithOwnRouter(MoELayer):
    def __init__(self, arch, *args, **kwargs):
        super().__init__(arch, *args, **kwargs)
        self.router = Router(arch, 0)


def parameters(arch):
    return sum(weight.numel() for weight in skeleton(arch).parameters())


def expert_shapes(arch):
    return {name: weight.shape for name, weight in skeleton(arch).named_parameters() if "experts" in name}


def test_a_lookup_twin_has_a_row_for_each_width_of_idle_parameters():
    # In each of 3 layers: 6 idle experts of 3 matrices with 32 rows, and the router's 8 rows.
    assert lookup_twin(ARCH) == replace(ARCH.dense_twin(), lookup=LookupConfig(3 * (6 * 3 * 32 + 8), 2))
    with_table = lookup_twin(replace(ARCH, lookup=LookupConfig(100, 3)))
    assert with_table.lookup == LookupConfig(100 + 3 * (6 * 3 * 32 + 8), 3)


@pytest.mark.parametrize(
    ("moe", "visited"),
    [
        (MoEConfig(shared_experts=1, dense_layers=1, router=RouterConfig(groups=2, noise=1.0)), [2, 2]),
        (MoEConfig(by_layer=LAYERS_DIFFER), [2, 4, 1]),
        (MoEConfig(top_k=4, zero_experts=8), [2, 2, 2]),
    ],
)
def test_the_twins_keep_the_moes_size_and_the_hash_twin_its_experts(moe, visited):
    arch = replace(ARCH, moe=moe)
    assert abs(parameters(lookup_twin(arch)) - parameters(arch)) <= arch.d_model / 2
    twin = hash_twin(arch)
    assert expert_shapes(twin) == expert_shapes(arch)
    routers = skeleton(twin).routers()
    assert {type(router) for router in routers} == {HashRouter}
    assert [router.moe.top_k for router in routers] == visited
    assert [router.config.scale for router in routers] == [each.router.scale for each in arch.moe_settings]


@pytest.mark.parametrize(
    ("twin", "changes", "message"),
    [
        (lookup_twin, {"moe": None}, "this model is dense"),
        (hash_twin, {"moe": None}, "this model is dense"),
        (lookup_twin, {"moe": MoEConfig(num_experts=2)}, "no idle parameters"),
        (hash_twin, {"moe": MoEConfig(zero_experts=4)}, "take 1.33. Set model.arch.moe.target_experts"),
        (hash_twin, {"parts": PartsConfig(moe=f"{__name__}.LayerWithOwnRouter")}, "brings its own router"),
    ],
)
def test_a_twin_that_would_be_no_control_is_refused(twin, changes, message):
    with pytest.raises(UserError, match=message):
        twin(replace(ARCH, **changes))


def test_why_adds_two_arms_to_the_folder_of_the_study_without_it(base_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    begun, folder = open_study(resolver("--config", base_config), "compare")
    with folder.claimed(begun):
        pass
    study, found = open_study(resolver("--config", base_config, "--why"), "compare")
    assert found.path == folder.path
    assert study.arms[:3] == begun.arms
    assert [arm.name for arm in study.arms[3:]] == ["hash", "lookup"]
    assert [arm.name for arm in study.arms if study.is_timed(arm)] == ["moe", "dense_total"]
    assert study.arms[0].config.model.balancers
    assert RunSetup.from_config(study.arms[3].config).config.model.balancers == {}


def test_moes_share_the_controls_that_are_the_same_and_take_the_studys_own(write_study):
    arms = {
        "plain": {"model.arch.moe": None},
        "hash": {"model.arch.moe.router.class_path": "HashRouter"},
        "a": {},
        "b": {"model.arch.moe.router.score": "sigmoid", "model.optim.router_lr": 0.1},
        "wide": {"model.arch.moe.num_experts": 8},
        "fast": {"model.optim.lr": 0.05, "model.arch.moe.router.class_path": "HashRouter"},
        "left_out": {"model.arch.moe.num_experts": 16, "why": False},
    }
    assert resolved("--config", write_study(arms, why=True)).controls == [
        Controls("a", "plain", "lookup", "hash"),
        Controls("b", "plain", "lookup", "hash"),
        Controls("wide", "plain", "lookup_wide", "hash_wide"),
        Controls("fast", "dense", "lookup_fast", "fast"),
    ]


@pytest.mark.slow
def test_each_tokenizer_gets_its_own_controls_and_they_need_no_further_baseline(write_study):
    bpe = {"data.tokenizer": "bpe", "data.bpe_vocab_size": 300}
    arms = {"dense": {"twin": "active"}, "bpe_dense": {"twin": "active", **bpe}, "bpe": bpe}
    study = resolved("--config", write_study(arms, why=True))
    assert study.controls == [Controls("bpe", "bpe_dense", "lookup", "hash")]
    assert len({(arm.steps, arm.arch.vocab_size) for arm in study.arms[1:]}) == 1
    assert [arm.name for arm in study.arms if study.is_matched_in_flops(arm)] == ["bpe_dense", "bpe"]


@pytest.mark.slow
def test_the_controls_get_the_moes_trials_and_train_those_that_are_alike_once(write_study, tmp_path):
    search = {"model.optim.lr": [0.01, 0.02], "model.optim.router_lr": [0.1, 0.2]}
    study = resolved(
        "--config", write_study({"dense": {"twin": "active"}, "moe": {}}, search=search), "--why"
    )
    assert study.controls == [Controls("moe", "dense", "lookup", "hash")]
    runs = StudyRuns(study, tmp_path)
    for control in study.arms[2:]:
        assert [trial.settings for trial in control.trials] == [
            {"model.optim.lr": rate} for rate in (0.01, 0.01, 0.02, 0.02)
        ]
        trained = [(run.arm, run.config.arch, run.config.model.optim.lr) for run in runs.tuning_runs(control)]
        assert trained == [(control.name, control.arch, rate) for rate in (0.01, 0.02)]


@pytest.mark.parametrize(
    ("arms", "settings", "message"),
    [
        ({"a": {"twin": "active"}, "b": {"twin": "lookup"}}, {}, "no MoE to explain"),
        ({"a": {}, "b": {"why": True}}, {}, "why can only be false"),
        ({"a": {}, "b": {}}, {"search": {"model.arch.moe.num_experts": [4, 8]}}, "search changes in trial-2"),
    ],
)
def test_a_study_that_cannot_be_explained_is_refused_before_it_trains(write_study, arms, settings, message):
    with pytest.raises(UserError, match=message):
        resolved("--config", write_study(arms, why=True, **settings))


def test_a_forecast_refuses_why(write_study):
    arguments = read_arguments(["--config", str(write_study({"a": {}, "b": {}}, why=True))], studies=True)
    with pytest.raises(UserError, match="why"):
        read_request(arguments, "forecast")
