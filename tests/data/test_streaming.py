import io
import json
import multiprocessing
import os
import re
import signal
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from moe_lightning.data.cache import cache_folder
from moe_lightning.data.stream import source as streaming
from moe_lightning.data.stream import strands
from moe_lightning.data.tokenize.tokenizers import CharTokenizer, train_bpe
from moe_lightning.errors import UserError

DOCUMENTS = [f"<{n}>" + "." * (n * 7 % 23) for n in range(600)]
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def stream(module):
    usual = {"stream": True, "tokenizer": "byte", "batch_size": 4, "val_tokens": 30, "holdout": "tail"}
    return lambda source, **settings: module(source, **usual | settings)


def train(data, batches):
    return [
        data.on_before_batch_transfer(batch, 0)["input_ids"]
        for batch in islice(data.train_dataloader(), batches)
    ]


def numbers(data, batches):
    return [int(n) for n in re.findall(r"<(\d+)>", data.text_tokenizer.decode(torch.cat(batches).flatten()))]


def saved(data):
    file = io.BytesIO()
    torch.save(data.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_stream_holds_out_its_first_documents_stores_nothing_and_goes_round(write, stream):
    data = stream(write("a.jsonl", DOCUMENTS), shuffle_buffer=0)
    [batch] = data.val_dataloader()
    assert data.text_tokenizer.decode(batch["input_ids"][0]).startswith("<0><|endoftext|><1>")
    assert (batch["targets"] != -100).sum() == 30
    assert numbers(data, train(data, 400))[: 2 * 597] == [*range(3, 600)] * 2
    assert (data.data_sha256, data.train_tokens, cache_folder().exists()) == (None, None, False)


def test_a_stream_and_a_store_score_the_same_windows_of_a_validation_source(write, stream):
    def targets(**settings):
        data = stream(write("a.jsonl", DOCUMENTS), val_source="v.jsonl", val_tokens=64, **settings)
        return torch.cat([batch["targets"] for batch in data.val_dataloader()])

    write("v.jsonl", ["a" * 300, "b" * 300])
    assert torch.equal(targets(), targets(stream=False)) and ord("b") in targets()


def test_a_single_document_is_held_out_by_its_start(write, stream):
    text = "".join(DOCUMENTS)
    data = stream(write("a.txt", text), val_tokens=65536, shuffle_buffer=0)
    held = sum(int((batch["targets"] != -100).sum()) for batch in data.val_dataloader()) + 1
    assert held == (len(text) + 1) // 10
    assert data.text_tokenizer.decode(train(data, 1)[0].flatten()) == text[held : held + 64]


@pytest.mark.parametrize(("files", "workers"), [(1, 0), (3, 2), (40, 2)])
def test_processes_and_workers_read_each_document_once_a_pass(
    files, workers, write, stream, as_process, monkeypatch
):
    monkeypatch.setattr(streaming, "MAX_IMBALANCE", 1.2)
    for file in range(files):
        write(f"c/{file:02}.jsonl", DOCUMENTS[file * 600 // files : (file + 1) * 600 // files])
    shares = []
    for rank in range(2):
        data = stream("c", num_workers=workers, val_source=write("v.txt", "valid"), shuffle_buffer=0)
        as_process(data, rank, 2)
        batches = train(data, 120)
        for worker in range(max(workers, 1)):
            seen = numbers(data, batches[worker :: max(workers, 1)])
            shares.append(seen[: seen.index(seen[0], 1)])
    assert Counter(n for share in shares for n in share) == Counter(range(600))
    assert max(map(len, shares)) < 1.3 * min(map(len, shares))
    whole_files = all(len(set(share) & set(range(15))) in (0, 15) for share in shares)
    assert whole_files == (files == 40)


def topics(write, sizes):
    """Files of one letter each, in documents of 8 tokens."""
    for letter, documents in zip("abcdefghijklmnopqrst", sizes, strict=False):
        write(f"topics/{letter}.jsonl", [letter * 7] * documents)
    return {"source": "topics", "val_source": write("v.txt", "valid")}


def letters(batches):
    return "".join(chr(row.min()) for row in torch.cat(batches))


def test_every_stretch_of_a_shuffled_stream_holds_each_file_by_its_size(write, stream):
    seen = letters(train(stream(**topics(write, [600, 300, 300]), shuffle_buffer=16 * 40), 140))
    for start in range(0, 560, 40):
        assert Counter(seen[start : start + 40]) == {"a": 20, "b": 10, "c": 10}
    assert len({seen[start : start + 40] for start in range(0, 560, 40)}) == 14


def test_the_order_of_files_changes_with_the_seed_and_the_pass(write, stream):
    settings = topics(write, [20] * 20) | {"shuffle_buffer": 1}
    first, again, other = (letters(train(stream(**settings, seed=seed), 100)) for seed in (0, 0, 1))
    assert first == again
    starts = [frozenset(seen[at : at + 24]) for seen in (first, other) for at in (0, 208)]
    assert [len(files) for files in starts] == [8] * 4 and len(set(starts)) == 4


@pytest.mark.parametrize(("files", "processes"), [(1, 1), (3, 2), (40, 2)])
def test_a_shuffled_pass_gives_every_token_once_and_none_that_is_held_out(
    files, processes, write, stream, as_process, monkeypatch
):
    monkeypatch.setattr(streaming, "MAX_IMBALANCE", 1.2)
    alphabet = [chr(0x4E00 + n) for n in range(4800)]
    for file, text in enumerate(np.split(np.array(alphabet), files)):
        write(f"c/{file:02}.jsonl", ["".join(document) for document in text.reshape(-1, 20)])
    seen = Counter()
    for rank in range(processes):
        given = CharTokenizer("".join(alphabet))
        data = stream("c", given=given, context=4, batch_size=1, shuffle_buffer=400)
        for batch in as_process(data, rank, processes).train_dataloader():
            if json.loads(batch["cursor"])[1]["sources"][0]["pass"]:
                break
            seen.update(batch["input_ids"].flatten().tolist())
    del seen[given.eot_id]
    assert set(seen.values()) == {1} and min(seen) == 40  # two documents are held out
    assert len(seen) >= 4760 - 4 * processes * min(files, 8)  # a strand's last tokens wait for the next pass


@pytest.mark.parametrize(("files", "processes"), [(1, 1), (1, 2), (2, 2)])
def test_a_small_buffer_draws_on_several_long_documents_of_a_file_at_once(
    files, processes, write, stream, as_process, monkeypatch
):
    monkeypatch.setattr(strands, "BYTES_PER_STRAND", 100)
    for file, part in enumerate(np.split(np.arange(32), files)):
        write(f"c/{file}.jsonl", [chr(65 + n) * 95 for n in part])
    settings = {"val_source": write("v.txt", "valid"), "shuffle_buffer": 16 * 8, "batch_size": 8}
    seen = Counter()
    for rank in range(processes):
        batches = train(as_process(stream("c", **settings), rank, processes), 24 // processes - 1)
        assert {len(set(letters([batch]))) for batch in batches} == {8}
        seen.update(letters(batches))
    assert len(seen) == 32 and set(seen.values()) == {5, 6}  # of a document's 6 windows, the last may wait
    first, second = stream("c", **settings), stream("c", **settings)
    resumed = train(first, 9)
    second.load_state_dict(saved(first))
    assert torch.equal(torch.cat(resumed + train(second, 31)), torch.cat(train(stream("c", **settings), 40)))


def test_files_shorter_than_a_window_reach_every_process(write, stream, as_process):
    for rank in range(3):
        data = as_process(stream(**topics(write, [1, 1, 1])), rank, 3)
        assert set(torch.cat(train(data, 5)).flatten().tolist()) == {*b"abc", 256}


@pytest.mark.parametrize(("workers", "buffer"), [(0, 0), (0, 200), (0, None), (2, 5000)])
@pytest.mark.parametrize("corpus", ["documents", "one long text", "mix"])
def test_a_resumed_stream_gives_the_batches_of_an_uninterrupted_one(
    corpus, workers, buffer, write, stream, prose
):
    write("c/0.jsonl", DOCUMENTS[:50]), write("c/1.jsonl", DOCUMENTS[50:99]), write("a.txt", prose(15_000))
    source = {"documents": "c", "one long text": "a.txt", "mix": {"c": 1, "a.txt": 2}}[corpus]
    settings = {"num_workers": workers, "context": 16 if corpus == "documents" else 1000}
    settings["holdout"] = "sample" if buffer else "tail"
    if corpus == "mix":
        settings |= {"given": train_bpe([prose(99)], 270), "separator": "\n"}
    expected = train(stream(source, shuffle_buffer=buffer, **settings), 40)
    resumed, state = [], None
    for batches in (1, 16, 23):
        data = stream(source, shuffle_buffer=None if state else buffer, **settings)
        if state:
            data.load_state_dict(state)
        resumed += train(data, batches)
        state = saved(data)
    assert torch.equal(torch.stack(resumed), torch.stack(expected))


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def training_step(self, batch, _):
        assert set(batch) == {"input_ids", "targets"}
        self.seen.append(batch["input_ids"])
        return self.weight * 1

    def validation_step(self, batch, _):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
def test_the_cursor_is_that_of_the_batches_trained_on_and_not_of_those_fetched(write, stream):
    write("a.jsonl", DOCUMENTS)
    model, first, second = Recorder(), stream("a.jsonl", num_workers=2), stream("a.jsonl", num_workers=2)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    Trainer(accelerator="cpu", max_steps=3, accumulate_grad_batches=3, val_check_interval=3, **quiet).fit(
        model, first
    )
    second.load_state_dict(saved(first))
    expected = train(stream("a.jsonl", num_workers=2), 14)
    assert torch.equal(torch.stack(model.seen + train(second, 5)), torch.stack(expected))


def test_two_processes_gather_their_cursors_and_each_resumes_its_own(write, stream, as_process):
    def process(rank):
        torch.distributed.init_process_group("gloo", f"file://{Path.cwd()}/meet", rank=rank, world_size=2)
        data = as_process(stream("a.jsonl"), rank, 2)
        train(data, 5)
        torch.save(data.state_dict(), f"{rank}.pt")
        torch.distributed.destroy_process_group()

    write("a.jsonl", DOCUMENTS)
    children = [
        multiprocessing.get_context("fork").Process(target=process, args=[r], daemon=True) for r in range(2)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    for rank in range(2):
        data = as_process(stream("a.jsonl"), rank, 2)
        expected = train(data, 8)[5:]
        data.load_state_dict(torch.load("0.pt", weights_only=True))
        assert torch.equal(torch.stack(train(data, 3)), torch.stack(expected))


def test_a_cursor_of_version_2_resumes_with_the_windows_that_followed_it(write, stream):
    for file in range(3):
        write(f"c/{file}.jsonl", DOCUMENTS[20 * file : 20 * file + 20])
    data = stream("c")
    sample = json.loads(Path(__file__).with_name("cursor_v2.json").read_bytes())
    data.load_state_dict(sample["cursor"])
    assert numbers(data, train(data, 20)) == sample["documents that follow"]


def test_a_cursor_is_refused_where_it_would_be_wrong(write, stream, as_process):
    state = stream(write("a.jsonl", DOCUMENTS)).state_dict()
    with pytest.raises(UserError, match=r"data\.num_workers=0"):
        stream("a.jsonl", num_workers=2).load_state_dict(state)
    with pytest.raises(UserError, match=r"data\.shuffle_buffer=4194304, and cannot continue with 0"):
        stream("a.jsonl", shuffle_buffer=0).load_state_dict(state)
    with pytest.raises(UserError, match=r"shuffle_buffer is for data\.stream"):
        stream("a.jsonl", stream=False, shuffle_buffer=99)
    with pytest.raises(UserError, match=r"data\.stream=true"):
        stream("a.jsonl", stream=False).load_state_dict(state)
    data = stream("a.jsonl")
    data.load_state_dict(state)
    with pytest.raises(UserError, match="1 process"):
        as_process(data, 0, 2).train_dataloader()
    other_start = ["<9>", *DOCUMENTS[1:]]  # the file keeps its size
    with pytest.raises(UserError, match="have changed"):
        stream(write("a.jsonl", other_start)).load_state_dict(state)
    with pytest.raises(UserError, match="have changed"):
        stream(write("a.jsonl", DOCUMENTS[1:])).load_state_dict(state)


def test_every_process_refuses_a_corpus_too_small_to_share(write, stream, as_process):
    for rank in range(2):
        with pytest.raises(UserError, match="too small to stream to 2"):
            as_process(stream(write("a.txt", "word " * 99)), rank, 2).train_dataloader()


def test_a_workers_error_arrives_as_its_one_line(write, stream, monkeypatch):
    monkeypatch.setattr("moe_lightning.data.stream.holding_out.LOOK_AHEAD", 500)
    write("c/0.jsonl", ["x" * 999] * 200), write("c/1.jsonl", '{"text": "fine"}\n{broken')
    data = stream("c", num_workers=1, context=10_000, holdout="tail")  # a sample would open both files now
    with pytest.raises(UserError) as error:
        train(data, 9)
    assert re.fullmatch(r"\S+1\.jsonl, line 2: not valid JSON.*", str(error.value))


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="the sender of a signal is not known here")
def test_workers_outlive_signals_from_outside(write, stream, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)  # then a worker has threads of torch's making, which must not take the signal
    before = set(multiprocessing.active_children())
    batches = iter(stream(write("a.jsonl", DOCUMENTS), num_workers=1).train_dataloader())
    next(batches)
    [worker] = set(multiprocessing.active_children()) - before
    assert os.system(f"kill -TERM {worker.pid} && kill -INT {worker.pid} && sleep 0.2") == 0
    assert len(list(islice(batches, 20))) == 20 and worker.is_alive()
    worker.terminate()
    worker.join(10)
    assert worker.exitcode == 0
