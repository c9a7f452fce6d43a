"""Which kinds of token gain, on real runs that train in this process."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import moe_lightning
from moe_lightning import LanguageModelModule, Router
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.errors import UserError
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.runs.folder import RunFolder
from moe_lightning.study.running.runs import StudyRuns
from moe_lightning.study.why.explaining import explain_study
from moe_lightning.study.why.token_kinds import frequent_ids, seen_earlier, sort_tokens
from moe_lightning.study.why.token_losses import CACHE, open_data, token_losses
from moe_lightning.study.why.wording import summary_of_tokens
from moe_lightning.study.why_results import Contrast, Gain
from tests.study.test_definition import resolved


class OwnRouter(Router):
    def scores(self, logits):
        return (2 * logits).softmax(-1)


class OwnData(CorpusDataModule):
    pass


class ScoresOtherTargets(LanguageModelModule):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        super().validation_step({**batch, "targets": batch["targets"].clamp(max=1)}, batch_idx)


@pytest.fixture(scope="module")
def trained(base_config, write_study, tmp_path_factory):
    path = write_study({"dense": {"twin": "active"}, "moe": {}}, seeds=[0, 1], equal_time=False, why=True)
    runs = StudyRuns(resolved("--config", path, "--trainer.max_steps=6"), tmp_path_factory.mktemp("why"))
    for run in runs.known():
        moe_lightning.fit("defaults", run.config_in_folder.to_dict())
    return runs, explain_study(runs).explanations[0]


def explained_copy(runs, folder, change):
    shutil.copytree(runs.root, folder, symlinks=True)
    change(folder)
    return explain_study(StudyRuns(runs.study, folder)).explanations[0]


def test_a_token_is_seen_if_its_own_document_has_it_at_or_before_the_place_that_predicts_it():
    batch = {
        "input_ids": torch.tensor([[5, 5, 6, 7, 5, 6], [7, 8, 0, 0, 0, 0]]),
        "targets": torch.tensor([[5, 6, -100, 5, 6, 7], [8, 0, -100, -100, -100, -100]]),
    }
    assert seen_earlier(batch).tolist() == [True, False, True, True, True, False, False]
    batch["document_ids"] = torch.tensor([[0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 0, 0]])
    assert seen_earlier(batch).tolist() == [True, False, False, False, True, False, False]


def test_the_frequent_tokens_are_the_fewest_that_make_up_half():
    assert frequent_ids(np.array([10, 30, 0, 20, 15, 15, 10])).tolist() == [1, 3]
    assert frequent_ids(np.array([11, 30, 0, 20, 15, 15, 10])).tolist() == [1, 3, 4]


def test_the_kinds_are_those_of_a_loop_over_the_logits_and_add_up_to_each_arms_loss(trained):
    runs, explanation = trained
    by_token = explanation.by_token
    data = open_data(runs.study.baseline.config)
    batches = zip(range(6), data.train_dataloader(), strict=False)
    counts = Counter(token for _, batch in batches for token in batch["targets"].flatten().tolist())
    frequent = sorted(counts, key=lambda token: (-counts[token], token))[: by_token.frequent_ids]
    assert sum(counts[token] for token in frequent) / counts.total() == by_token.frequent_share

    for arm in runs.study.arms:
        found = {}
        for run in runs.reported_runs(arm):
            model, _ = moe_lightning.load(run.path, backend="reference")
            for _, window in data.validation_windows():
                ids = window.tolist()
                losses = -model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
                for place, token in enumerate(ids[1:]):
                    kind = (token in frequent, token in ids[: place + 1])
                    found.setdefault(kind, []).append(losses[place, token].item())
        assert len(found) == len(by_token.kinds) == 4
        for kind in by_token.kinds:
            assert 2 * kind.tokens == len(found[kind.frequent, kind.seen])
            assert kind.losses[arm.name] == pytest.approx(np.mean(found[kind.frequent, kind.seen]), abs=1e-5)
        in_all = sum(kind.tokens * kind.losses[arm.name] for kind in by_token.kinds) / by_token.tokens
        assert in_all == pytest.approx(np.mean([run.summary["val_loss"] for run in runs.reported_runs(arm)]))

    seen = [kind for kind in by_token.kinds if kind.seen]
    gains = [kind.losses["dense"] - kind.losses["moe"] for kind in seen]
    assert [kind.gains["moe"].mean for kind in seen] == pytest.approx(gains)
    assert by_token.seen.with_it.mean == pytest.approx(
        np.average(gains, weights=[each.tokens for each in seen])
    )


def test_the_verdict_names_a_kind_of_token_only_where_the_seeds_can_tell(trained):
    _, explanation = trained
    rare_gain_more = Contrast(
        Gain(-0.01, (-0.02, 0.0)), Gain(0.05, (0.04, 0.06)), Gain(-0.06, (-0.07, -0.05))
    )
    unclear = replace(rare_gain_more, difference=Gain(-0.06, (-0.13, 0.01)))
    by_token = replace(explanation.by_token, frequent=rare_gain_more, seen=unclear)
    assert summary_of_tokens(replace(explanation, by_token=by_token)) == (
        "Against dense, in nats per token, moe does better on rare tokens (gains 0.0500) than on frequent "
        "tokens (costs 0.0100). The seeds cannot tell whether it does better on tokens seen earlier in the "
        "window or on new tokens."
    )


def test_the_cache_stands_in_for_checkpoints_unless_it_is_damaged(trained, tmp_path):
    runs, explanation = trained

    def remove_checkpoints(folder):
        shutil.rmtree(folder / "arms/hash/seed-1/checkpoints")

    def damage_cache(folder):
        (folder / "arms/hash/seed-1" / CACHE).write_bytes(b"PK\x03\x04")

    assert explained_copy(runs, tmp_path / "a", remove_checkpoints) == explanation
    assert explained_copy(runs, tmp_path / "b", damage_cache) == explanation
    lost = explained_copy(
        runs, tmp_path / "c", lambda folder: (remove_checkpoints(folder), damage_cache(folder))
    )
    assert (lost.parts, lost.by_token) == (explanation.parts, None)
    assert "seed-1 has no checkpoints/last.ckpt" in lost.missing


def test_the_parts_are_in_the_studys_unit_and_the_kinds_in_nats(trained, monkeypatch):
    runs, in_nats = trained
    monkeypatch.setattr(type(runs.study), "unit", "bits per byte")
    (in_bits,) = explain_study(runs).explanations
    assert in_bits.unit == "bits per byte"
    assert in_bits.gain.mean == pytest.approx(in_nats.gain.mean / np.log(2))  # each character is one byte
    assert in_bits.by_token == in_nats.by_token


def test_a_control_that_diverged_explains_nothing(trained, tmp_path):
    def diverge(folder):
        (folder / "arms/lookup/seed-0/summary.json").unlink()
        RunFolder(folder / "arms/lookup/seed-0").diverged.write_text('{"reason": "nan"}')

    explanation = explained_copy(trained[0], tmp_path / "a", diverge)
    assert (explanation.gain, explanation.parts) == (None, [])
    assert explanation.missing == "a run of lookup diverged"


def losses_of(folder):
    run = PlannedRun("arm", RunFolder(folder).read_record().config, folder)
    data = open_data(run.config)
    tokens = sort_tokens(data, run.summary["val_tokens"], 256)
    return token_losses(run, data, tokens.ids), run.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--data.stream=true", "--data.tokenizer=byte"],
        ["--data.source=chats.jsonl", "--data.tokenizer=byte", "--model.arch.context_length=64"],
        [f"--model.arch.moe.router.class_path={__name__}.OwnRouter", f"--data={__name__}.OwnData"],
        ["--trainer.precision=bf16-mixed"],
    ],
    ids=["stream", "chats", "own classes", "bf16"],
)
def test_the_tokens_losses_have_the_runs_loss_as_their_mean(fit_small, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    turns = [{"user": f"{n} + {n}?", "assistant": str(2 * n)} for n in range(300)]
    chats = [{"messages": [{"role": role, "content": each[role]} for role in each]} for each in turns]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    losses, summary = losses_of(fit_small("run", *flags))
    assert len(losses) == summary["val_tokens"]
    assert losses.mean() == pytest.approx(summary["val_loss"], abs=1e-5)


@pytest.mark.slow
def test_losses_that_are_not_those_of_the_runs_validation_are_refused(fit_small):
    folder = fit_small("run", f"--model={__name__}.ScoresOtherTargets")
    with pytest.raises(UserError, match="may validate in a way of its own"):
        losses_of(folder)


@pytest.mark.slow
def test_why_trains_only_the_controls_of_a_finished_study(write_study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_study({"dense": {"twin": "active"}, "moe": {}}, seeds=[0])
    before = moe_lightning.compare(path)
    summaries = {file: file.stat().st_mtime_ns for file in before.folder.rglob("summary.json")}
    study = moe_lightning.compare(path, {"why": True})

    assert {file: file.stat().st_mtime_ns for file in summaries} == summaries
    added = set(study.folder.rglob("summary.json")) - summaries.keys()
    assert added == {before.folder / f"arms/{name}/seed-0/summary.json" for name in ("hash", "lookup")}
    arms = study.results["arms"]
    assert arms["moe"]["at_equal_time"] == before.results["arms"]["moe"]["at_equal_time"]
    (explanation,) = study.results["why"]["explanations"]
    assert explanation["parts"][2]["gain"]["mean"] == arms["hash"]["val_loss"] - arms["moe"]["val_loss"]
    assert "On which tokens moe differs from dense" in study.report.read_text()
