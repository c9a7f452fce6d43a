"""The contest with transformers' Trainer tunes its opponent, and scores both sides alike."""

import json
import math
from types import SimpleNamespace

import pytest
import torch

from benchmarks import contest, contest_peer


def test_tuning_varies_one_setting_at_a_time_from_the_best_so_far():
    def loss_of(candidate):
        if candidate.rate == 3:
            return math.nan
        return -candidate.rate + candidate.batch[0] - candidate.size[0]

    choices = {"rate": [3, 1, 2], "batch": [(1, 8), (2, 8)], "size": [(32, 1, 8), (64, 1, 8)]}
    losses = contest.tune(choices, loss_of)
    tried = [(each.rate, each.batch[0], each.size[0]) for each in losses]
    assert tried == [(3, 1, 32), (1, 1, 32), (2, 1, 32), (2, 2, 32), (2, 1, 64)]


@pytest.mark.parametrize("context", [2, 3, 8])
def test_every_context_is_scored_on_the_same_bytes(context):
    def uniform(ids):
        assert ids.shape[1] <= context
        return SimpleNamespace(logits=torch.zeros(*ids.shape, 16))

    ids = torch.tensor([[1, 2, 3, 4, 0]])
    batch = {"input_ids": ids, "targets": torch.tensor([[2, 3, 4, 5, -100]]), "bytes": torch.tensor([10])}
    assert contest_peer.bits_per_byte(uniform, context, [batch]) == pytest.approx(4 * 4 / 10)


@pytest.mark.slow
def test_the_mixtral_learns_the_next_token_and_a_trial_is_not_repeated(tmp_path, monkeypatch):
    text = tmp_path / "text.txt"
    text.write_text("abcdefg" * 3000)
    data = [f"--data.source={text}", "--data.tokenizer=char", "--data.holdout=tail"]
    flags = [*data, "--sizes=32,1,16", "--batches=4,16", "--rates", "1e-2", "1e-6", f"--folder={tmp_path}"]
    monkeypatch.setattr(contest, "step_seconds", lambda *_: 2.0)
    contest.main([*flags, "--until=tuning"])
    fast, slow = (trial["result"] for trial in json.loads((tmp_path / "trials.json").read_text()))
    assert fast < 1 and slow > 2.5  # guessing among 7 letters takes 2.8 bits

    monkeypatch.setattr(contest, "train", None)
    contest.main([*flags, "--until=tuning"])
