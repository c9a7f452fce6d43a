import math
import re

import pytest

from moe_lightning.errors import UserError
from moe_lightning.study.design.search import Range, edge_of, parse_search
from tests.study.test_definition import resolved

RATE = {"min": 0.001, "max": 0.1, "log": True}


def test_eight_points_put_one_in_each_eighth_of_every_range():
    given = {"trials": 8, "a": {"rate": RATE, "count": {"min": 1, "max": 8}}, "b": {"min": 0.9, "max": 0.98}}
    points = parse_search(given | {"c": ["x", "y"]}).trials.values()
    assert sorted(point["a.count"] for point in points) == list(range(1, 9))
    assert sorted(int(4 * math.log10(point["a.rate"] / 0.001)) for point in points) == list(range(8))
    assert sorted(int(100 * point["b"]) for point in points) == list(range(90, 98))
    assert sorted(point["c"] for point in points) == list("xxxxyyyy")


def test_lists_alone_give_every_combination():
    points = parse_search({"a": [1, 2], "b": [None, [0.9, 0.95]], "try_config": True}).trials
    assert list(points.values()) == [{}, *({"a": a, "b": b} for a in (1, 2) for b in (None, [0.9, 0.95]))]


def test_every_arm_gets_the_same_trials_without_what_it_lacks(write_study):
    bias = {"model.optim.name": "muon", "model.balancers.bias": "SignBias"}
    arms = {"moe": bias, "plain": {}, "dense": {**bias, "twin": "active"}}
    search = {"trials": 2, "model.optim": {"lr": RATE, "muon_lr": RATE}, "model.balancers.bias.rate": RATE}
    moe, plain, dense = resolved("--config", write_study(arms, search=search)).arms
    for ours, adamw, twin in zip(moe.trials, plain.trials, dense.trials, strict=True):
        model = ours.arm.config.model.to_dict()
        assert ours.settings == {
            "model.balancers.bias.rate": model["balancers"]["bias"]["init_args"]["rate"],
            "model.optim.lr": model["optim"]["lr"],
            "model.optim.muon_lr": model["optim"]["muon_lr"],
        }
        assert adamw.settings == {"model.optim.lr": model["optim"]["lr"]}
        assert twin.arm.config.model.optim == ours.arm.config.model.optim and twin.arm.arch.moe is None
        assert "bias" not in adamw.arm.config.model.balancers


def test_a_larger_batch_buys_no_more_tokens(write_study):
    study = resolved("--config", write_study({"a": {}, "b": {}}, search={"data.batch_size": [4, 16]}))
    assert [(trial.arm.steps, trial.arm.tokens) for trial in study.arms[0].trials] == [(32, 2048), (8, 2048)]
    assert study.protocol.tuning_seeds == [1000]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ([1], "must hold `trials: N`"),
        ({"trials": 3}, "names no setting"),
        ({"model.optim.lr": RATE}, "search.trials must be a number"),
        ({"trials": 10**9, "model.optim.lr": RATE}, "from 1 to 1,024"),
        ({"trials": 3, "model.optim.lr": [0.1, 0.2]}, "have 2 combinations"),
        ({"trials": 2, "model.optim.lr": 0.1}, "needs a list, or a range"),
        ({"trials": 2, "model.optim.lr": {"min": 2, "max": 1}}, "below its max"),
        ({"trials": 2, "model.optim.lr": {"min": 0, "max": 1, "log": True}}, "above 0"),
        ({"data.tokenizer": ["char", "byte"]}, "cannot tune data.tokenizer"),
        ({"trainer.max_steps": [1, 2]}, "cannot tune trainer.max_steps"),
        ({"model.arch.dropout": [0.0, 0.2]}, "arm b sets model.arch.dropout"),
        ({"model.optim.rl": [0.1, 0.2]}, "names model.optim.rl, and no arm"),
        ({"model.arch.moe.top_k": [1, 9]}, "search, trial-2 of arm a: model.arch.moe.top_k (9)"),
    ],
)
def test_a_faulty_search_is_refused_by_name(search, message, write_study):
    with pytest.raises(UserError, match=re.escape(message)):
        resolved("--config", write_study({"a": {}, "b": {"model.arch.dropout": 0.1}}, search=search))


@pytest.mark.parametrize(
    ("best", "space", "tried", "edge"),
    [
        (0.01, Range(**RATE), [0.002, 0.01, 0.05], None),
        (0.05, Range(**RATE), [0.002, 0.01, 0.05], "highest"),
        (0.0012, Range(**RATE), [0.0011, 0.0012, 0.05], "lowest"),
        (0, [0, 0.1], [0, 0.1], None),
        ("wsd", ["wsd", "cosine"], ["wsd", "cosine"], None),
    ],
)
def test_a_best_value_at_an_edge_is_noticed(best, space, tried, edge):
    assert edge_of(best, space, tried) == edge
