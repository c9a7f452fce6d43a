"""Arms of any tokenizer, context, batch, corpus or mix: one text, equal training, and no false winner."""

import json
import math
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.tokenize.tokenizers import train_bpe
from moe_lightning.errors import UserError
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.study.judging.gathering import compare_with
from moe_lightning.study.judging.outline import outline_study
from moe_lightning.study.results import read_results
from moe_lightning.study.running.folder import StudyFolder, open_study
from moe_lightning.study.running.manifest import Manifest
from moe_lightning.study.running.runs import StudyRuns
from tests.study.test_definition import resolver

SUBWORDS = {"data.tokenizer": "bpe", "data.bpe_vocab_size": 300}
# For each kind of difference: the study's settings, the other arm's, and the words that must name it.
KINDS = {
    "tokenizer": ({}, SUBWORDS, "the tokenizer (bpe of 300 against byte of 257)"),
    "tokenizer on a tail": ({"data.holdout": "tail"}, SUBWORDS, "the tokenizer"),
    "context": ({}, {"model.arch.context_length": 40}, "model.arch.context_length (40 against 16)"),
    "batch": ({}, {"data.batch_size": 16}, "the windows in a step (16 against 8)"),
    "corpus": (
        {"data.val_source": "held.jsonl"},
        {"data.source": "leaky.jsonl"},
        "the training text (leaky.jsonl against words.jsonl)",
    ),
    "corpus against a mix": (
        {"data.val_source": "held.jsonl"},
        {"data.source": {"words.jsonl": 1, "leaky.jsonl": 2}},
        "(1 × words.jsonl + 2 × leaky.jsonl against words.jsonl)",
    ),
    "weights of a mix": (
        {"data.source": {"words.jsonl": 1, "digits.jsonl": 1}},
        {"data.source": {"digits.jsonl": 9, "words.jsonl": 1}},
        "the training text (9 × digits.jsonl",
    ),
}


def documents(seed, count, letters="abcdefgé"):
    """Each has a passage that all share, so that a part of any held-out text is left out."""
    vocabulary = ["".join(random.Random(word).choices(letters, k=2 + word % 5)) for word in range(60)]
    shared = " ".join(random.Random(0).choices(vocabulary, k=70))
    draw = random.Random(seed).choices
    return [
        f"{' '.join(draw(vocabulary, k=30))} {shared if seed == 1 else ''} {' '.join(draw(vocabulary, k=50))}"
        for _ in range(count)
    ]


HELD_OUT = documents(2, 8)
LEAKED = HELD_OUT[0]


@pytest.fixture(scope="module")
def study_file(base_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_rule")
    texts = {
        "words": documents(1, 80),
        "held": HELD_OUT,
        "leaky": [LEAKED, *documents(3, 40)],
        "digits": documents(4, 80, "0123456789"),
    }
    for name, own in texts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in own))

    def write(shared, other, name="study"):
        settings = {"data.source": "words.jsonl", "data.tokenizer": "byte", "trainer.max_steps": 400} | shared
        study = {
            "base": str(base_config),
            **settings,
            "arms": {"first": {}, "other": other},
            "baseline": "first",
        }
        path = folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump(study | {"model.check_causality": False}, sort_keys=False))
        return path

    return write


def scored_text(arm):
    """What the arm's validation batches score, as its tokenizer spells it, and in how many tokens."""
    data = CorpusDataModule(**arm.config.data.as_dict())
    data.bind(context_length=arm.arch.context_length, seed=0)
    data.setup("fit")
    ids = [
        each for batch in data.val_dataloader() for each in batch["targets"].flatten().tolist() if each >= 0
    ]
    return data.text_tokenizer.decode(ids).replace("<|endoftext|>", "\n"), len(ids)


COMBINED_KINDS = ("tokenizer on a tail", "corpus against a mix")


@pytest.fixture(
    scope="module",
    params=[pytest.param(kind, marks=[pytest.mark.slow] if kind in COMBINED_KINDS else []) for kind in KINDS],
)
def planned(request, study_file):
    shared, other, words = KINDS[request.param]
    study = resolver("--config", study_file(shared, other)).resolve()
    return study, {arm.name: scored_text(arm) for arm in study.arms}, words


def test_arms_score_the_same_bytes_after_equal_training_and_the_verdict_names_what_differs(planned):
    study, scored, words = planned
    first, other = (set(text.splitlines()) for text, _ in scored.values())
    outline = outline_study(study)
    assert first == other and sum(map(len, first)) > 100
    assert words in outline.what_differs("other") and outline.what_differs("first") is None
    assert outline.arms["first"].steps == 400 and outline.have_same_training("first", "other")
    assert outline.unit == ("bits per byte" if "tokenizer" in words else "nats per token")
    assert outline.arms["other"].equal_flops == ("tokenizer" in words)
    if "leaky" in words:  # what one arm trains on, no arm is scored on
        assert LEAKED[50:100] not in scored["first"][0]
        assert any(text[50:100] in scored["first"][0] for text in HELD_OUT[1:])


def winners_in_200(study, scored, monkeypatch, tmp_path):
    """Both arms are one model: a byte's cost follows from its value, the bytes trained on, and chance."""
    chance = np.random.default_rng(0)
    arms = {arm.name: arm for arm in study.arms}
    bits = {
        name: sum(byte // 16 for byte in text.encode() if byte != 10) for name, (text, _) in scored.items()
    }
    sizes = {name: len(text.replace("\n", "").encode()) for name, (text, _) in scored.items()}

    def summary(run):
        arm = arms[run.arm]
        trained = run.steps * arm.tokens_per_step * arm.text.bytes_per_token
        total = bits[run.arm] * (trained / 50_000) ** -0.05 * chance.normal(1, 0.003)
        return {
            "val_loss": total * math.log(2) / scored[run.arm][1],
            "val_bits_per_byte": total / sizes[run.arm],
        }

    monkeypatch.setattr(PlannedRun, "summary", property(summary))
    runs = StudyRuns(study, tmp_path)
    theirs = runs.reported_runs(study.baseline)
    verdicts = [compare_with(runs, arms["other"], study.baseline, theirs).verdict for _ in range(200)]
    return 200 - verdicts.count("cannot tell")


def test_one_model_in_both_arms_gets_a_winner_in_about_one_study_of_twenty(planned, monkeypatch, tmp_path):
    study, scored, _ = planned
    assert winners_in_200(study, scored, monkeypatch, tmp_path) <= 16
    if (other := study.arms[1]).steps != 400:  # with the study's steps as they stand, it would get many
        unequal = replace(study, arms=[study.baseline, other.with_steps(400)])
        assert winners_in_200(unequal, scored, monkeypatch, tmp_path) > 150


def test_an_arm_keeps_steps_of_its_own_and_the_verdict_says_so(study_file):
    study = resolver("--config", study_file({}, {"data.batch_size": 16, "trainer.max_steps": 400})).resolve()
    outline = outline_study(study)
    assert outline.arms["other"].steps == 400 and not outline.have_same_training("first", "other")
    assert study.baseline.config.data.val_tokens == 256  # they score the same tokens as it is


def test_a_study_from_before_equal_training_keeps_its_steps(study_file):
    now = Manifest.of(resolver("--config", study_file({}, {"data.batch_size": 16})).resolve())
    record = json.loads(json.dumps(now.arms["other"].record))
    record["config"]["trainer"]["max_steps"] = 400
    earlier = replace(now, arms={**now.arms, "other": replace(now.arms["other"], record=record, given=None)})
    continued = resolver("--config", study_file({}, {"data.batch_size": 16})).resolve(earlier.to_keep(now))
    assert [arm.steps for arm in continued.arms] == [400, 400]


@pytest.mark.parametrize(
    ("shared", "other", "message"),
    [
        ({}, {"data.source": "digits.jsonl"}, "other held-out text. Give them one data.val_source"),
        ({"data.val_source": "held.jsonl"}, {"data.source": "held.jsonl"}, "arm other: .*held.jsonl"),
        ({"trainer.limit_val_batches": 2}, SUBWORDS, "Leave out trainer.limit_val_batches"),
        ({"budget": "5s"}, {"trainer.max_steps": 9}, "--budget and arm other's trainer.max_steps"),
        ({"budget": [0.5, 2]}, {}, "is not a time.* the flag is --budgets"),
    ],
)
def test_what_cannot_be_made_to_compare_is_refused_before_it_trains(study_file, shared, other, message):
    with pytest.raises(UserError, match=message):
        resolver("--config", study_file(shared, other)).resolve()


def test_a_study_whose_tokenizer_file_has_changed_takes_no_further_arm(study_file, tmp_path):
    file = tmp_path / "tokenizer.json"
    arguments = "--config", study_file({"data.tokenizer": str(file)}, {}), "--run_dir", tmp_path / "study"
    file.write_text(train_bpe(HELD_OUT, 280).definition)
    study, folder = open_study(resolver(*arguments), "compare")
    with folder.claimed(study):
        file.write_text(train_bpe(documents(4, 9, "0123456789"), 280).definition)
    with pytest.raises(UserError, match=r"what data\.tokenizer gives is not the same"):
        open_study(resolver(*arguments), "compare")


def test_results_of_version_3_open_with_their_unit():
    results = read_results(Path(__file__).with_name("version_3") / "results.json")
    assert (results.unit, results.measure) == ("bits per byte", "bytes")
    assert results.arms["bpe"].at_equal_flops.steps == 31
    assert not results.have_same_training("bpe", "chars") and results.have_same_training("long", "chars")


@pytest.mark.slow
def test_a_study_of_two_tokenizers_within_a_budget_is_in_bits_per_byte_and_continues(
    study_file, compare, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    arguments = study_file({}, SUBWORDS), "--seeds=[0]", "--equal_time=false", "--budget=0.5s"
    found = compare(*arguments)
    arm = found["arms"]["other"]
    summary = json.loads((tmp_path / arm["runs"][0] / "summary.json").read_text())
    assert (found["unit"], found["budget_seconds"]) == ("bits per byte", 0.5)
    assert (
        arm["val_losses"]
        == [summary["val_bits_per_byte"]]
        == [pytest.approx(arm["curves"][0]["val_loss"][-1])]
    )
    assert arm["difference"]["mean"] == pytest.approx(arm["val_loss"] - found["arms"]["first"]["val_loss"])
    flops = arm["tokens"] * arm["flops_per_token"] / (128 * found["arms"]["first"]["flops_per_token"])
    assert arm["at_equal_flops"]["steps"] == pytest.approx(flops, abs=0.5, rel=0.02)
    (folder,) = (tmp_path / "runs").iterdir()
    assert StudyFolder(folder).read_manifest().budget_steps == found["arms"]["first"]["steps"] != 400

    monkeypatch.setattr("moe_lightning.study.api.budget_steps", None)
    assert compare(*arguments) == found
    with pytest.raises(UserError, match=r"budget_seconds was 0\.5 and is now 9"):
        compare(*arguments, "--budget=9s", "--run_dir", folder)
