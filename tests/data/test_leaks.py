"""A source's own parts, and what `holdout: tail` and `legacy` do."""

import json
import os
import random
import warnings
from pathlib import Path

import pytest

from moe_lightning.cli import run
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.store.corpus import open_corpus
from moe_lightning.errors import SetupWarning, UserError
from moe_lightning.runs import migrate
from moe_lightning.training.run_state import scoring_of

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
    files = [f"c/{name}" for name in names.split()]
    with no_warnings():
        found = prepare("c")
        others = [prepare("c", val_source=files[1]), prepare("c/**/*.jsonl"), prepare(json.dumps(files))]
    assert {each["data_sha256"] for each in others} == {found["data_sha256"]}
    assert found["validated_on"].startswith("the validation part of")
    assert prepare(json.dumps([files[0], files[2]]))["documents"] == 30
    assert prepare("c/**/*.jsonl", holdout="legacy")["documents"] == 37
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


def test_a_few_titles_do_not_divide_a_corpus(write, read):
    for name in ("night_train", "acid_test", *"abcde"):
        write(f"c/{name}.txt", name)
    assert len(read("c")) == len(read("c/*")) == 7


def test_a_file_of_no_part_is_trained_on_if_a_glob_or_a_list_names_it(write, read):
    for name in ("train/a", "test/b", "more/c"):
        write(f"c/{name}.txt", name)
    with pytest.warns(SetupWarning, match=r"and not more/c\.txt"):
        assert read("c") == ["train/a"]
    assert read("c/**") == read("c/more", "c/test", "c/train") == ["more/c", "train/a"]


def test_a_file_is_read_once_and_never_both_trained_and_validated_on(write, read, prepare):
    write("c/a.jsonl", TRAIN), write("c/b.jsonl", VALID)
    os.symlink("c/a.jsonl", "link.jsonl")
    assert read("c", "c/../c/a.jsonl", "link.jsonl", "c/*") == TRAIN + VALID
    assert prepare("c", val_source="c/b.jsonl")["documents"] == 30
    with pytest.raises(UserError, match=r"every file of .* is validated on too"):
        prepare("c/a.jsonl", val_source="link.jsonl")


@pytest.mark.parametrize("separator", ["null", "--"])
def test_the_end_of_a_text_is_scored_as_it_is_and_its_overlap_is_measured(separator, write, prepare):
    write("a.jsonl", [*TRAIN, "", TRAIN[0], TRAIN[0], TRAIN[29], *VALID, *TEST])
    with pytest.warns(SetupWarning, match="of the validation text is also trained on"):
        found = prepare("a.jsonl", val_fraction=0.25, separator=separator, holdout="tail")
    assert (found["val_overlap"], found["val_left_out"]) == (pytest.approx(0.3, abs=0.01), 0)


@pytest.mark.parametrize("stream", [False, True])
def test_the_overlap_spans_a_mix(stream, write, module):
    write("c/a.jsonl", topic("letters")), write("c/b.jsonl", topic("digits"))
    settings = {"stream": stream, "tokenizer": "byte", "holdout": "tail"}
    with pytest.warns(SetupWarning, match="also trained on"):
        data = module({"c": 1, "c/b.jsonl" if stream else "c/a.jsonl": 1}, **settings)
    assert data.val_overlap == pytest.approx(0.5, abs=0.02)
    with no_warnings():
        assert module("c", **settings).leak is None


def test_a_leak_is_a_caveat_of_a_study(write, capsys):
    write("a.jsonl", TRAIN * 2)
    arch = "{d_model: 4, n_layers: 1, n_heads: 1, context_length: 8, d_ff: 8, moe: {num_experts: 4}}"
    run(
        [
            "compare",
            "--config=defaults",
            "--data.source=a.jsonl",
            "--data.holdout=tail",
            f"--model.arch={arch}",
            "--equal_time=false",
            "--dry_run",
        ]
    )
    assert "The data leaks: 100.0% of the validation text" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
def test_the_legacy_sample_covers_all_topics_and_shares_nothing_with_training(suffix, write, monkeypatch):
    for reader in ("pieces", "documents"):
        monkeypatch.setattr(f"moe_lightning.data.readers.{reader}.PIECE_CHARACTERS", 300)
    for name in TOPICS:
        write(f"c/{name}.{suffix}", topic(name) * 2 if suffix == "jsonl" else " ".join(topic(name, 1000)))

    def held_out(seed):
        with no_warnings():
            corpus = open_corpus(DataSettings("c", val_seed=seed, val_fraction=0.2, holdout="legacy"))
        (source,) = corpus.sources
        assert corpus.leak is None and 0.13 < len(source.validation.tokens) / len(source.train) * 0.8 < 0.27
        characters = source.store.counts.characters + source.held_out.store.counts.characters
        assert characters == (72_000 if suffix == "jsonl" else 3 * (1000 * 61 - 1))
        return corpus.tokenizer.decode(source.validation.tokens[:])

    assert set("a1α") <= set(held_out(0)) and held_out(0) != held_out(1)


@pytest.mark.parametrize(
    ("data", "data_sha256", "val_sha256", "train_tokens"),
    [  # as release 0.2.0 gave them
        ({"source": "c/train.jsonl", "val_seed": 3}, "ad2a638e3517053f", "c2a85a53cc2492a1", 839),
        ({"source": "c/*.jsonl"}, "7574fbf2f327647c", "a1c4e63093194919", 2577),
        (
            {"source": "c/train.jsonl", "val_source": "c/valid.jsonl"},
            "ceacc4bdc8e3ccbd",
            "de9d22b5357b1689",
            974,
        ),
    ],
)
def test_a_run_of_an_earlier_release_keeps_its_split(
    data, data_sha256, val_sha256, train_tokens, write, module
):
    for part in ("train", "valid", "test"):
        write(f"c/{part}.jsonl", [f"{part} story {n * n}" for n in range(60)])
    stored = {"data": {**data, "val_fraction": 0.1}}
    config = migrate.config_file(stored, "# moe_lightning run, format version 1", Path("config.yaml"))
    found = module(context=8, **config["data"])
    assert found.data_sha256.startswith(data_sha256) and found.train_tokens == train_tokens
    assert scoring_of(found).val_sha256.startswith(val_sha256)
