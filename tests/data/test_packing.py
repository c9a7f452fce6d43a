"""Each chat or prompted record is seen from its start, sees no other, and is scored on its answers."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from moe_lightning import Architecture, CausalLM, UserError
from moe_lightning.training.monitor.evaluation import evaluate
from tests.chatting import chat
from tests.readers import summary

END = "<|endoftext|>"
CHATS = [chat("what" + " is" * (n % 9), f"{n}", "and", f"{n * n}") for n in range(60)]
BYTES = {"tokenizer": "byte", "batch_size": 4}
ALL_OF_IT = {"stage": "validate", "val_fraction": 1, "val_tokens": None}


def plain(messages):
    return "".join(f"{each['role'].capitalize()}:\n{each['content']}\n" for each in messages)


@pytest.fixture
def save(write):
    return lambda name, records: write(name, "".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def chats(save):
    return save("chats.jsonl", [{"messages": each} for each in CHATS])


def records_in(data, batches):
    """The text that each document of each row shows the model, and the part of it that is scored."""
    decode = data.text_tokenizer.decode
    for batch in batches:
        real = batch.get("stats_mask", batch["targets"] >= 0)
        assert (batch["targets"][~real] < 0).all()
        for row, documents in enumerate(batch["document_ids"]):
            for number in documents[real[row]].unique():
                own = (documents == number) & real[row]
                targets = batch["targets"][row, own]
                yield decode(batch["input_ids"][row, own]).removesuffix(END), decode(targets[targets >= 0])


@pytest.mark.parametrize("holdout", ["sample", "tail"])
@pytest.mark.parametrize("stream", [False, True])
def test_every_chat_is_whole_alone_and_on_one_side(stream, holdout, chats, module):
    data = module(chats, 200, stream=stream, holdout=holdout, **BYTES)
    batches = list(islice(data.train_dataloader(), 12))
    trained = Counter(records_in(data, batches))
    validated = set(records_in(data, data.val_dataloader()))
    expected = {(plain(each), f"{each[1]['content']}\n{each[3]['content']}\n{END}") for each in CHATS}
    assert trained.keys() | validated == expected and trained.keys().isdisjoint(validated)
    assert 4 <= len(validated) <= 8 and max(trained.values()) - min(trained.values()) <= 1
    assert torch.cat([batch["stats_mask"] for batch in batches]).float().mean() > 0.8


def test_the_loss_is_that_of_each_chat_alone_on_its_answers(chats, module):
    model = CausalLM(Architecture(257, 16, 1, 2, 200, init="torch"), seed=0).eval()
    losses = []
    for messages in CHATS:
        ids = torch.tensor([*plain(messages).encode(), 256])
        each = F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        for turn in (2, 4):
            end = len(plain(messages[:turn]))
            start = end - len(messages[turn - 1]["content"]) - 1
            losses += each[start - 1 : end - (turn == 2)].tolist()
    result = evaluate(model, module(chats, 200, **ALL_OF_IT, **BYTES).val_dataloader(), ["chats"])
    assert (result["val_loss"], result["val_tokens"]) == (
        pytest.approx(np.mean(losses), rel=1e-5),
        len(losses),
    )


def test_a_validation_batch_is_no_larger_than_its_records(chats, module):
    (batch,) = module(chats, 8192, **ALL_OF_IT, **BYTES).val_dataloader()
    assert batch["input_ids"].shape == (1, sum(len(plain(each)) + 1 for each in CHATS) - 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_chat_is_cut_at_a_turn_or_left_out_and_counted(stream, save, module):
    long = [chat("a", "first", "b", "x" * 99), chat("c", "y" * 99)]
    source = save("a.jsonl", [{"messages": each} for each in [*long, *CHATS[:9]]])
    data = module(source, 90, stream=stream, val_source=save("v.jsonl", [{"messages": CHATS[20]}]), **BYTES)
    seen = set(records_in(data, islice(data.train_dataloader(), 9)))
    assert (plain(long[0][:2]), "first\n") in seen and len(seen) == 10
    counts = data.record_counts()
    assert (counts.records, counts.cut, counts.left_out) == (12, 1, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_chats_of_which_most_are_too_long_are_refused_with_a_context_that_does(stream, chats, module):
    longest = max(len(plain(each)) for each in CHATS)
    with pytest.raises(UserError, match=rf"do not fit into a context of 50 .*context_length to .*{longest}"):
        module(chats, 50, stream=stream, **BYTES).train_dataloader()
    counts = module(chats, longest, stream=stream, **BYTES).record_counts()
    assert counts.cut == counts.left_out == 0


@pytest.mark.parametrize("stream", [False, True])
def test_an_end_of_text_id_within_a_record_is_no_boundary(stream, save, module):
    records = [{"input_ids": [n, 256, 65, 256], "labels": [-100, -100, 65, 256]} for n in range(97, 117)]
    data = module(save("a.jsonl", records), 16, stream=stream, **BYTES)
    seen = set(records_in(data, [*islice(data.train_dataloader(), 3), *data.val_dataloader()]))
    assert seen == {(f"{chr(n)}{END}A", f"A{END}") for n in range(97, 117)}


def test_a_mask_is_refused_where_ready_tokens_never_end_a_document(module):
    np.random.default_rng(0).integers(0, 200, 900).astype("<u2").tofile("a.bin")
    for stream in (False, True):
        with pytest.raises(UserError, match=r"a\.bin never holds its id, 256"):
            module("a.bin", document_mask=True, stream=stream, **BYTES)


@pytest.mark.parametrize("stream", [False, True])
def test_in_a_mix_prompts_are_packed_and_plain_text_is_not(stream, save, write, module, prose):
    pairs = save("a.jsonl", [{"q": f"{n}+1=", "a": f"{n + 1}"} for n in range(50)])
    mix = {pairs: {"prompt": "{q}", "text_field": "a"}, write("b.jsonl", [prose(4, n) for n in range(99)]): 1}
    data = module(mix, 64, stream=stream, **BYTES)
    (batch,) = islice(data.train_dataloader(), 1)
    is_plain = (batch["targets"] >= 0).all(-1)
    assert is_plain.sum() == 2 and not batch["document_ids"][is_plain].any()
    for text, scored in records_in(
        data, [{name: batch[name][~is_plain] for name in batch if name != "cursor"}]
    ):
        assert scored.removesuffix(END) == text.split("=")[1] == str(int(text.split("+")[0]) + 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_system_prompt_that_all_share_takes_nothing_from_the_score(stream, save, module):
    system = {"role": "system", "content": " ".join(f"rule {n}" for n in range(40))}
    source = save("a.jsonl", [{"messages": [system, *each]} for each in CHATS])
    data = module(source, 512, stream=stream, **BYTES)
    assert data.val_left_out == 0 and len(set(records_in(data, islice(data.train_dataloader(), 15)))) > 50


@pytest.mark.parametrize(("stream", "workers"), [(False, 0), (True, 0), (True, 2)])
def test_packed_rows_go_on_from_a_checkpoint(stream, workers, chats, module):
    def train(data, count):
        batches = islice(data.train_dataloader(), count)
        return [data.on_before_batch_transfer(batch, 0)["input_ids"] for batch in batches]

    first, second, whole = (module(chats, 160, stream=stream, num_workers=workers, **BYTES) for _ in range(3))
    resumed = train(first, 5)
    second.load_state_dict(first.state_dict())
    assert torch.equal(torch.cat(resumed + train(second, 12)), torch.cat(train(whole, 17)))


def test_the_hash_covers_what_is_scored(save, prepare):
    ids = [{"input_ids": [1, 2, 3], "labels": labels} for labels in ([-100, 2, 3], [-100, -100, 3])]
    unlearned = [CHATS[0][0], {**CHATS[0][1], "weight": 0}, *CHATS[0][2:]]
    for records in (ids, [{"messages": CHATS[0]}, {"messages": unlearned}]):
        hashes = {prepare(save("a.jsonl", [each]), tokenizer="byte")["data_sha256"] for each in records}
        assert len(hashes) == 2


@pytest.mark.parametrize("capacity", ["null", "1.0"])
def test_fit_shows_the_scored_tokens_and_counts_no_padding(capacity, save, fit_small, capsys):
    source = save("a.jsonl", [{"messages": chat("what", f"{n}")} for n in range(10, 50)])
    flags = ["--model.arch.context_length=64", f"--model.arch.moe.capacity_factor={capacity}"]
    result = summary(fit_small("run", f"--data.source={source}", *flags))
    assert f"'User:\\nwhat\\nAssistant:\\n⟦10\\n{END}⟧'" in capsys.readouterr().out
    per_row = 2 * (len(plain(chat("what", "10"))) + 1)
    assert (result["tokens"], result["records"], result["records_cut"]) == (4 * 4 * per_row, 40, 0)
    assert np.isfinite(result["val_loss"])
