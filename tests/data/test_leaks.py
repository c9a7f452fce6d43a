"""Validation text stays out of training, or the user is told."""

import os
import random
import warnings
from pathlib import Path

import pytest

from moe_lightning.cli import run
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.store import overlap
from moe_lightning.data.store.corpus import open_corpus
from moe_lightning.errors import SetupWarning, UserError

TRAIN, VALID, TEST = (
    [f"{part} story {i:02}" for i in range(n)] for part, n in (("a", 30), ("b", 3), ("c", 4))
)
TOPICS = {"letters": "abcdefgh ", "digits": "0123456789+", "greek": "αβγδεζηθ "}


def tokens(documents):
    return sum(len(text) + 1 for text in documents)


def topic(name, documents=200):
    draw = random.Random(name)
    return ["".join(draw.choices(TOPICS[name], k=60)) for _ in range(documents)]


def no_warnings():
    return warnings.catch_warnings(action="error", category=SetupWarning)


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl valid.jsonl test.jsonl",
        "data/train-00000-of-00001.jsonl data/validation-00000-of-00001.jsonl data/test-00000-of-00001.jsonl",
        "Train/0.jsonl dev/0.jsonl test/train_times.jsonl",
        "wiki.train.jsonl wiki.val.jsonl wiki.test.jsonl",
        "storiesTrain.jsonl stories_devset.jsonl testing.jsonl",
    ],
)
def test_a_folder_trains_on_one_part_validates_on_the_next_and_leaves_the_third(names, write, prepare):
    for name, documents in zip(names.split(), (TRAIN, VALID, TEST), strict=True):
        write(f"c/{name}", documents)
    with pytest.warns(SetupWarning, match=f"and not {names.split()[2]}"):
        found = prepare("c")
        assert prepare("c", val_source=f"c/{names.split()[1]}") == found
    assert (found["documents"], found["val_overlap"]) == (30, 0)
    assert (found["train_tokens"], found["held_out_tokens"]) == (tokens(TRAIN), tokens(VALID))
    assert prepare("c", split="test")["documents"] == 4
    assert prepare("c", val_split="test")["held_out_tokens"] == tokens(TEST)


def test_a_saved_data_set(read):
    from datasets import Dataset, DatasetDict, load_from_disk

    splits = {"train": TRAIN, "unsupervised": VALID, "test": TEST}
    DatasetDict({name: Dataset.from_dict({"text": texts}) for name, texts in splits.items()}).save_to_disk(
        "ds"
    )
    load_from_disk("ds").map(lambda record: record)
    assert list(Path("ds/train").glob("cache-*"))
    assert read("ds") == read("ds/train") == TRAIN
    assert read("ds", split="unsupervised") == VALID


def test_a_few_titles_or_a_glob_do_not_divide_a_corpus(write, read):
    for name in ("night_train", "acid_test", *"abcde"):
        write(f"c/{name}.txt", name)
    with pytest.warns(SetupWarning, match=r"includes acid_test\.txt"):
        assert len(read("c")) == 7
    with pytest.warns(SetupWarning, match=r"includes acid_test\.txt"):
        assert read("c/*_*") == ["acid_test", "night_train"]


def test_a_file_is_read_once_and_never_both_trained_and_validated_on(write, read, prepare):
    write("c/a.jsonl", TRAIN), write("c/b.jsonl", VALID)
    os.symlink("c/a.jsonl", "link.jsonl")
    assert read("c", "c/../c/a.jsonl", "link.jsonl", "c/*") == TRAIN + VALID
    assert prepare("c", val_source="c/b.jsonl")["documents"] == 30
    with pytest.raises(UserError, match=r"every file of .* is validated on too"):
        prepare("c/a.jsonl", val_source="link.jsonl")


def test_a_duplicate_subfolder_is_warned_of_with_its_share(write, prepare):
    write("c/a/part.jsonl", TRAIN), write("c/a copy/part.jsonl", TRAIN)
    with pytest.warns(SetupWarning, match="100.0% of the validation documents"):
        assert prepare("c")["val_overlap"] == 1


@pytest.mark.parametrize("separator", ["null", "--"])
@pytest.mark.parametrize("chunk", [7, 1000])
def test_the_overlap_is_the_share_of_validation_documents_that_are_trained_on(
    separator, chunk, write, prepare, monkeypatch
):
    monkeypatch.setattr(overlap, "CHUNK_DOCUMENTS", chunk)
    write("a.jsonl", [*TRAIN, "", TRAIN[0], TRAIN[0], TRAIN[29], *VALID, *TEST])
    with pytest.warns(SetupWarning, match="30.0% of the validation documents"):
        assert prepare("a.jsonl", val_fraction=0.24, separator=separator)["val_overlap"] == 0.3


def test_the_overlap_spans_a_mix_and_long_documents(write, prepare, prose):
    long = prose(20_000)
    write("a.jsonl", [long, *TRAIN]), write("b.jsonl", TEST), write("v.jsonl", [long, long + "!", "x"])
    mix = "{a.jsonl: {val_source: w.jsonl}, b.jsonl: {val_source: v.jsonl}}"
    write("w.jsonl", ["y"])
    assert prepare(mix)["val_overlap"] == 0.25


def test_many_validation_documents_are_sampled(write, prepare, monkeypatch):
    monkeypatch.setattr(overlap, "COMPARED_DOCUMENTS", 50)
    texts = topic("letters", 400)
    found = prepare(write("a.jsonl", texts[:100]), val_source=write("b.jsonl", texts))
    assert found["val_overlap"] == pytest.approx(0.25, abs=0.03)


def test_a_stream_is_checked_for_copies_of_files(write, module):
    write("c/a.jsonl", TRAIN), write("c/copy/a.jsonl", TRAIN)
    with pytest.warns(SetupWarning, match=r"training the same text in .*copy/a\.jsonl"):
        module("c", stream=True, tokenizer="byte")
    with pytest.warns(SetupWarning, match=r"validation reads .*copy/a\.jsonl"):
        module("c/a.jsonl", val_source="c/copy", stream=True, tokenizer="byte")
    with no_warnings():
        assert module("c/a.jsonl", stream=True, tokenizer="byte").leak is None


def test_a_leak_is_a_caveat_of_a_study(write, capsys):
    write("a.jsonl", TRAIN * 2)
    arch = "{d_model: 4, n_layers: 1, n_heads: 1, context_length: 8, d_ff: 8, moe: {num_experts: 4}}"
    run(["compare", "--data.source=a.jsonl", f"--model.arch={arch}", "--equal_time=false", "--dry_run"])
    assert "The data leaks: 100.0% of the validation documents" in " ".join(capsys.readouterr().out.split())


def test_a_held_out_part_from_one_topic_is_pointed_out(write, prepare, module):
    for name in TOPICS:
        write(f"c/{name}.jsonl", topic(name))
    with pytest.warns(SetupWarning, match=r"only 1 of its 3 files.*--data\.val_seed"):
        prepare("c")
    with pytest.warns(SetupWarning, match=r"only 1 of its 3 files.*--data\.val_source"):
        module("c", stream=True, tokenizer="byte")
    with pytest.warns(SetupWarning, match="sorted by topic"):
        prepare(write("sorted.jsonl", [text for name in TOPICS for text in topic(name, 400)]))


def test_numbered_files_of_one_text_are_not_topics(write, prepare):
    texts = topic("letters", 600)
    for shard in range(3):
        write(f"c/part-0{shard}.jsonl", texts[shard::3])
    with no_warnings():
        prepare("c")


@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
def test_a_seeded_sample_covers_all_topics_and_shares_nothing_with_training(suffix, write, monkeypatch):
    for reader in ("pieces", "documents"):
        monkeypatch.setattr(f"moe_lightning.data.readers.{reader}.PIECE_CHARACTERS", 300)
    for name in TOPICS:
        write(f"c/{name}.{suffix}", topic(name) * 2 if suffix == "jsonl" else " ".join(topic(name, 1000)))

    def held_out(seed):
        with no_warnings():
            corpus = open_corpus(DataSettings("c", val_seed=seed, val_fraction=0.2))
        (source,) = corpus.sources
        assert corpus.leak is None and 0.13 < len(source.validation) / len(source.train) * 0.8 < 0.27
        characters = source.store.counts.characters + source.val_store.counts.characters
        assert characters == (72_000 if suffix == "jsonl" else 3 * (1000 * 61 - 1))
        return corpus.tokenizer.decode(source.validation[:])

    assert set("a1α") <= set(held_out(0)) and held_out(0) != held_out(1)
