"""What is trained on is never scored. Each test looks for shared text itself, in the decoded batches."""

import json
import random
import string
import textwrap
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch

from moe_lightning.cli import run
from moe_lightning.data.held_out import calibration, excerpts
from moe_lightning.data.held_out.fingerprints import block_hashes, fingerprints, fingerprints_everywhere
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.store.corpus import open_corpus
from moe_lightning.data.stream import holding_out
from moe_lightning.errors import SetupWarning, UserError
from tests.readers import summary

END = "<|endoftext|>"
LONG = 128  # bytes of a passage that must not be on both sides
BYTES = {"tokenizer": "byte", "val_tokens": 10**6}


def story(number, words=60, letters=string.ascii_lowercase):
    draw = random.Random(number)
    spaces = [" "] * 7 + ["\n"]
    made = ("".join(draw.choices(letters, k=draw.randint(2, 7))) + draw.choice(spaces) for _ in range(words))
    return "".join(made).strip() + "."


def stories(first, count, **more):
    return [story(number, **more) for number in range(first, first + count)]


def scored_texts(data):
    """Each unbroken run of scored tokens, up to the end of a document."""
    decode = data.text_tokenizer.decode
    targets = torch.cat([batch["targets"].flatten() for batch in data.val_dataloader()]).tolist()
    runs = [decode(list(tokens)) for is_scored, tokens in groupby(targets, lambda t: t >= 0) if is_scored]
    return [text for each in runs for text in each.split(END) if text]


def trained_text(data):
    """More than a pass over each source, in windows that are longer than a passage."""
    rows = torch.cat([batch["input_ids"] for batch in islice(data.train_dataloader(), 1)])
    return "\0".join(data.text_tokenizer.decode(row) for row in rows.tolist())


def assert_apart(data):
    trained = trained_text(data)
    scored = scored_texts(data)
    assert scored
    for text in scored:
        assert f"{END}{text}{END}" not in trained or len(text) < 20  # a window may cut off a document's end
        for start in range(0, len(text) - LONG + 1, 8):
            assert text[start : start + LONG] not in trained


def random_source(draw, name, write):
    """Stories from a small common stock, as records or as one text, and often with a part of another."""
    texts = [story(draw.randrange(60), words=draw.choice([6, 60])) for _ in range(draw.randint(30, 60))]
    texts += stories(draw.randrange(10**6), 25)
    for number in draw.sample(range(len(texts)), 10):
        texts[number] += " " + story(draw.randrange(60))[draw.randrange(100) :]
    draw.shuffle(texts)
    if draw.random() < 0.5:
        return write(f"{name}.jsonl", texts)
    return write(f"{name}.txt", draw.choice(["\n\n", " "]).join(texts))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_no_scored_passage_is_trained_on_in_any_mix(seed, stream, write, module, monkeypatch):
    draw = random.Random(seed)
    if draw.random() < 0.5:  # then most of a source lies beyond what is read ahead, and in several pieces
        monkeypatch.setattr(calibration, "LOOK_AHEAD", 12_000)
        monkeypatch.setattr(calibration, "LONGEST_PASSAGE", 600)
        monkeypatch.setattr(holding_out, "LOOK_AHEAD", 12_000)
        monkeypatch.setattr(excerpts, "BYTES_AT_ONCE", 2000)
        monkeypatch.setattr("moe_lightning.data.readers.pieces.PIECE_CHARACTERS", 3000)
    files = [random_source(draw, f"c/{letter}", write) for letter in "ab"]
    entries = [
        {"source": "c"},
        {"source": files[0]},
        {"source": random_source(draw, "other", write)},
        {"source": files[1], "val_source": random_source(draw, "named", write)},
    ]
    mix = {f"source {n}": entry for n, entry in enumerate(draw.sample(entries, draw.randint(1, 3)))}
    assert_apart(module(mix, 1024, stream=stream, val_seed=seed, batch_size=400, **BYTES))


def test_that_search_finds_the_copies_that_the_end_of_a_text_has(write, module):
    with pytest.warns(SetupWarning, match=r"9\d\.\d% of the validation text|100.0% of"):
        data = module(
            write("a.txt", " ".join(stories(0, 20) * 3)), 1024, holdout="tail", batch_size=99, **BYTES
        )
    with pytest.raises(AssertionError):
        assert_apart(data)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
def test_a_corpus_of_copies_is_validated_on_text_that_it_never_trains_on(suffix, stream, write, module):
    texts = stories(0, 40, words=150) * 3
    random.Random(0).shuffle(texts)
    source = write(f"a.{suffix}", texts if suffix == "jsonl" else "\n\n".join(texts))
    data = module(source, 1024, stream=stream, batch_size=300, **BYTES)
    assert_apart(data)
    assert sum(map(len, scored_texts(data))) > 0.03 * len("".join(texts))


NEAR_COPIES = {
    "numbered": lambda text: f"Story {len(text)}: {text}",
    "wrapped": lambda text: textwrap.fill(text, 70),
    "signed": lambda text: f"{text}\r\nBy {text[:9]}",
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", NEAR_COPIES)
@pytest.mark.parametrize("others", [{}, {"originals.jsonl": 1}])
def test_near_copies_leave_training_so_that_the_sample_can_be_scored(kind, others, stream, write, module):
    originals = stories(0, 60)
    write("a.jsonl", originals + [NEAR_COPIES[kind](text) for text in originals])
    write("originals.jsonl", originals + stories(100, 10))
    data = module({"a.jsonl": 1, **others}, context=512, batch_size=200, stream=stream, **BYTES)
    trained = " ".join(trained_text(data).split())
    scored = [" ".join(text.split()) for text in scored_texts(data)]
    assert sum(map(len, scored)) > 0.15 * sum(map(len, originals))
    assert not any(
        text[start : start + 40] in trained for text in scored for start in range(len(text) - 40)[::20]
    )
    assert sum(" ".join(text.split())[:40] in trained for text in originals) >= 40


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
def test_a_folder_and_one_of_its_files_hold_out_the_same_text(suffix, stream, write, module):
    for number, name in enumerate("ab"):
        texts = stories(100 * number, 60)
        write(f"c/{name}.{suffix}", texts if suffix == "jsonl" else "\n".join(texts))
    mix = {"c": {"val_source": write("v.txt", story(999))}, f"c/b.{suffix}": 1}
    data = module(mix, 1024, stream=stream, batch_size=200, **BYTES)
    assert_apart(data)
    assert data.val_left_out == 0 and sum(map(len, scored_texts(data))) > 1500


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
def test_the_sample_is_from_all_over_the_source_and_follows_its_seed(suffix, stream, write, module):
    alphabets = ["abcdefgh", "01234567", "ABCDEFGH"]
    for number, letters in enumerate(alphabets):
        texts = stories(0, 300, letters=letters)
        write(f"c/{number}.{suffix}", texts if suffix == "jsonl" else "\n".join(texts))
    first, again, other = (
        "".join(scored_texts(module("c", 256, stream=stream, val_seed=seed, **BYTES)))
        for seed in (None, 0, 1)
    )
    assert first == again != other
    assert len(first) == pytest.approx(0.1 * 900 * len(story(0)), rel=0.2)
    counts = [sum(map(first.count, letters)) for letters in alphabets]
    assert min(counts) > 0.27 * sum(counts)


@pytest.mark.parametrize("layout", ["records", "lines", "one line", "copies"])
def test_every_tokenizer_scores_the_same_text(layout, write, module):
    texts = stories(0, 60, letters="abcdeé漢")
    content = {
        "records": texts,
        "lines": "\n".join(texts),
        "one line": " ".join(" ".join(texts).split()),
        "copies": " ".join(random.Random(0).choices(texts, k=150)),
    }[layout]
    source = write("a.jsonl" if layout == "records" else "a.txt", content)

    def scored(tokenizer):
        data = module(source, 64, tokenizer=tokenizer, bpe_vocab_size=300, val_tokens=None)
        (tokens,) = data.validation_windows().sources
        return data.text_tokenizer.decode(tokens[:][tokens[:] < 1 << 31])

    assert scored("char") == scored("byte") == scored("bpe") != ""


def test_a_learned_tokenizer_has_not_seen_the_sample(write, module, monkeypatch):
    from moe_lightning.data.store import bpe

    seen = []
    train = bpe.train_bpe
    monkeypatch.setattr(bpe, "train_bpe", lambda texts, *rest: seen.extend(texts) or train(seen, *rest))
    data = module(write("a.txt", "\n".join(stories(0, 60))), 512, tokenizer="bpe", bpe_vocab_size=260)
    words = {word for text in scored_texts(data) for word in text.split()[1:-1] if len(word) > 5}
    assert words and words.isdisjoint("".join(seen).split())


@pytest.mark.parametrize("stream", [False, True])
def test_what_a_validation_source_shares_with_training_is_left_out_and_counted(stream, write, module):
    trained = stories(0, 30)
    fresh = stories(100, 3, letters="0123456789")
    write("v.jsonl", [fresh[0], trained[3], "short", fresh[1], f"{fresh[2]} {trained[5]}"])
    data = module(write("a.jsonl", [*trained, "short"]), 2048, val_source="v.jsonl", stream=stream, **BYTES)
    first, second, third = scored_texts(data)
    assert (first, second) == (fresh[0][1:], fresh[1])
    assert fresh[2].startswith(third) and len(third) > len(fresh[2]) - 64
    shared = len(trained[3] + trained[5] + "short")
    assert data.val_left_out == pytest.approx(shared / (shared + len("".join(fresh))), abs=0.04)


@pytest.mark.parametrize("stream", [False, True])
def test_boilerplate_stays_in_training_and_out_of_the_score(stream, write, module):
    licence = story(-1, letters="0123456789")
    data = module(
        write("a.jsonl", [f"{licence} {text}" for text in stories(1, 60)]), 2048, stream=stream, **BYTES
    )
    assert not set("0123456789") & set("".join(scored_texts(data)))
    documents = trained_text(data).split("\0")[0].split(END)[1:-1]
    assert documents and all(text.startswith(licence) for text in documents)


@pytest.mark.parametrize("stream", [False, True])
def test_ready_tokens_are_sampled_in_passages_and_their_copies_found(stream, module):
    ids = np.frombuffer(" ".join(stories(0, 30) * 2).encode(), np.uint8)
    ids.astype("<u2").tofile("a.bin")
    data = module("a.bin", 1024, stream=stream, batch_size=60, **BYTES)
    assert_apart(data)
    assert all(text[:40] in bytes(ids).decode() for text in scored_texts(data)[:1])


def test_passages_are_found_through_a_tokenizer_that_alters_the_text(write, module):
    vocabulary = {symbol: number for number, symbol in enumerate([*string.ascii_lowercase, *" \n.", END])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.decoder = tokenizers.decoders.Fuse()
    backend.save("tokenizer.json")
    texts = stories(0, 10, letters=string.ascii_uppercase)
    write("v.jsonl", [story(99), texts[4] + " more"])
    data = module(write("a.jsonl", texts), val_source="v.jsonl", tokenizer="tokenizer.json")
    assert data.val_left_out == pytest.approx(0.5, abs=0.05)


def test_any_shared_passage_of_127_bytes_is_found_and_none_of_95():
    draw = random.Random(0)
    trained = draw.randbytes(400).replace(b"\xff", b"x")
    known = set(fingerprints(block_hashes(trained)).tolist())
    for start in range(64):
        for length, is_found in ((127, True), (95, False)):
            _, own = fingerprints_everywhere(b"\0\0" + trained[start : start + length] + b"\0\0")
            assert known.isdisjoint(own.tolist()) != is_found


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_that_only_repeats_itself_is_refused_with_the_way_out(stream, write, module):
    write("a.txt", "the same line again\n" * 500)
    with pytest.raises(UserError, match=r"repeats itself.*data\.holdout to tail"):
        module("a.txt", stream=stream, **BYTES).val_dataloader()
    with pytest.raises(UserError, match=r"all of b\.txt is trained on too"):
        module(
            "a.txt", stream=stream, val_source=write("b.txt", "the same line again\n" * 50), **BYTES
        ).val_dataloader()
    with pytest.warns(SetupWarning, match="also trained on"):
        assert len(module("a.txt", stream=stream, holdout="tail", **BYTES).val_dataloader())


@pytest.mark.parametrize("max_tokens", [600, 9000])
@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
def test_a_prefix_is_sampled_like_a_whole_source(suffix, max_tokens, write, prepare):
    texts = stories(0, 900, words=10)
    found = prepare(
        write(f"a.{suffix}", texts if suffix == "jsonl" else "\n".join(texts)), max_tokens=max_tokens
    )
    assert found["train_tokens"] + found["held_out_tokens"] == found["tokens"] == max_tokens
    assert found["held_out_tokens"] == pytest.approx(0.1 * max_tokens, rel=0.7)


def test_the_training_tokens_are_the_text_without_the_sample(write):
    text = "\n".join(stories(0, 200))
    corpus = open_corpus(DataSettings(write("a.txt", text), val_tokens=None))
    (source,) = corpus.sources
    for passage in source.held_out._excerpts(np.inf):
        assert len(passage.text) >= 500
        text = text.replace(passage.text.decode(), "")
    assert corpus.tokenizer.decode(source.train[:]) == text + END


def test_the_plan_the_summary_and_validate_say_what_is_scored(write, fit_small, capsys):
    trained = stories(0, 30)
    write("v.jsonl", [*trained[:2], *stories(100, 6)])
    folder = fit_small("run", f"--data.source={write('a.jsonl', trained)}", "--data.val_source=v.jsonl")
    assert capsys.readouterr().out.count("v.jsonl, less the 2") == 2
    assert summary(folder)["validated_on"].endswith("v.jsonl")
    assert summary(folder)["val_left_out"] == pytest.approx(0.25, abs=0.03)

    def share(*flags):
        run(["validate", str(folder), "--json", *flags])
        return json.loads(capsys.readouterr().out)["share_trained_on"]

    assert share() == 0
    assert share("--data.source=a.jsonl") == 1
    assert share("--data.source=v.jsonl") == pytest.approx(0.25, abs=0.03)
    assert share(f"--data.source={write('b.txt', ' '.join(trained))}") > 0.9
    Path("a.jsonl").unlink()
    assert share("--data.source=v.jsonl") is None


@pytest.mark.parametrize("stream", [False, True])
def test_validate_finds_the_runs_own_text_but_for_its_sample(stream, write, fit_small, capsys):
    flags = [f"--data.source={write('a.jsonl', stories(0, 50))}"]
    folder = fit_small("run", *flags, f"--data.stream={stream}", "--data.tokenizer=byte")
    run(["validate", str(folder), *flags])
    share = capsys.readouterr().out.split("share trained on")[1].split("%")[0]
    assert float(share) == pytest.approx(90, abs=2)


@pytest.mark.parametrize("split", ["holdout=tail", "val_seed=3", "val_source=valid.jsonl"])
def test_a_run_from_anothers_weights_is_not_scored_on_what_those_were_trained_on(split, write, fit_small):
    write("a.jsonl", stories(0, 40)), write("valid.jsonl", stories(100, 4))
    flags = ["--data.source=a.jsonl", "--trainer.max_steps=1"]
    first = fit_small("first", *flags, f"--data.{split}")
    second = fit_small("second", *flags, f"--init_from={first}")
    assert summary(second)["val_sha256"] == summary(first)["val_sha256"]
    fit_small("second", *flags, f"--init_from={first}", "--trainer.max_steps=2")
    assert summary(second)["val_sha256"] == summary(first)["val_sha256"]


def test_a_seed_is_refused_for_the_end_of_a_text():
    with pytest.raises(UserError, match=r"data\.val_seed draws a sample"):
        DataSettings(holdout="tail", val_seed=1)
