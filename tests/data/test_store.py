import errno
import json
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers

from moe_lightning.cli import run
from moe_lightning.data.cache import cache_folder
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.store import building
from moe_lightning.data.store.corpus import open_corpus
from moe_lightning.data.tokenize.tokenizers import CharTokenizer
from moe_lightning.errors import UserError


def stored_text(source, **settings):
    corpus = open_corpus(DataSettings(source=source, **settings))
    return corpus.tokenizer.decode(corpus.sources[0].store.tokens[:])


@pytest.fixture
def builds(monkeypatch):
    calls = []
    build = building._build
    monkeypatch.setattr(building, "_build", lambda *args: calls.append(args) or build(*args))
    return calls


def test_prepare_reports_what_it_found(write, prepare, capsys):
    report = prepare(write("a.jsonl", ["abc", "", "é\n", None]))
    counts = [report[name] for name in ("documents", "empty_documents", "characters", "tokens", "vocab_size")]
    assert counts == [2, 2, 5, 7, 6]
    run(["prepare", "--data.source", "{a.jsonl: 3, other: {source: a.jsonl}}"])
    assert "share 0.7500" in " ".join(capsys.readouterr().out.split())


def test_prepare_takes_a_config_and_flags_win_over_it(write, capsys):
    write("run/a.jsonl", ["abc", "d"])
    write("run/mine.yaml", "data: {source: a.jsonl, tokenizer: byte, separator: ''}\ntrainer: {max_steps: 3}")
    run(["prepare", "--data.tokenizer=char", "--config", "run/mine.yaml", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["tokens"], report["vocab_size"]) == (4, 4)


def test_prepare_imports_no_heavy_library_and_prints_nothing_else(write):
    script = "import sys; from moe_lightning.cli import main; main(); print(*sys.modules)"
    flags = ["--config=defaults", "--data.source", write("a.jsonl", ["abc"])]
    command = [sys.executable, "-c", script, "prepare", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"torch", "lightning", "datasets"} & set(result.stdout.split())
    assert "documents" in result.stdout and result.stderr == ""


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
def test_documents_end_with_a_token_or_are_joined_by_a_string(tokenizer, write):
    write("a.jsonl", ["", "one", "", "two é"])
    settings = {"tokenizer": tokenizer, "bpe_vocab_size": 257}
    assert stored_text("a.jsonl", **settings) == "one<|endoftext|>two é<|endoftext|>"
    assert stored_text("a.jsonl", separator=r"\n-\n", **settings) == "one\n-\ntwo é"
    assert open_corpus(DataSettings(source="a.jsonl", separator="", **settings)).tokenizer.eot_id is None


def test_the_hash_tells_boundaries_and_order_and_ignores_the_tokenizer(write, prepare):
    corpora = ["ab", "c"], ["a", "bc"], ["c", "ab"]
    hashes = [prepare(write(f"{i}.jsonl", documents))["data_sha256"] for i, documents in enumerate(corpora)]
    assert len(set(hashes)) == 3
    assert prepare("0.jsonl", tokenizer="byte", separator="x")["data_sha256"] == hashes[0]


def test_token_id_70000_survives(write):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 70_000, "</s>": 65_536}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.save("tokenizer.json")
    corpus = open_corpus(DataSettings(source=write("a.txt", "aba"), tokenizer="tokenizer.json"))
    assert corpus.sources[0].store.tokens[:].tolist() == [0, 70_000, 0, 65_536]


def test_an_alphabet_that_outgrows_its_type_midway(write):
    text = (
        "a" * 600_000
        + "".join(map(chr, range(0x400, 0x600))) * 1100
        + "".join(map(chr, range(0x10000, 0x21200)))
    )
    corpus = open_corpus(DataSettings(source=write("a.txt", text), separator=""))
    assert corpus.tokenizer.vocab_size == len(set(text)) > 70_000
    assert corpus.sources[0].store.tokens[:].tolist() == corpus.tokenizer.encode(text)


def test_characters_that_only_validation_has_are_in_the_vocabulary(write):
    assert open_corpus(DataSettings(source=write("a.txt", "a" * 99 + "ß"))).tokenizer.encode("ß") == [1]
    settings = DataSettings(source="a.txt", val_source=write("b.txt", "bb"))
    assert open_corpus(settings).tokenizer.encode("abß") == [0, 1, 2]


@pytest.mark.parametrize("tokenizer", ["char", "byte"])
def test_max_tokens_takes_a_prefix_and_reads_no_further(tokenizer, write, prepare):
    write("long.jsonl", Path(write("x", ["abc", "defgh", "z" * 600_000])).read_text() + "broken")
    report = prepare("long.jsonl", max_tokens=6, tokenizer=tokenizer)
    assert stored_text("long.jsonl", max_tokens=6, tokenizer=tokenizer) == "abc<|endoftext|>de"
    same = prepare(write("short.jsonl", ["abc", "de"]), tokenizer=tokenizer)
    assert all(
        report[name] == same[name] for name in ("documents", "characters", "vocab_size", "data_sha256")
    )


def test_every_tokenizer_holds_out_the_same_text(write, prose, monkeypatch):
    monkeypatch.setattr(building, "TOKENS_BETWEEN_OFFSETS", 1)
    text = prose(140_000)
    expected = text.encode()[-round(0.1 * len(text.encode())) :].decode(errors="ignore")
    write("a.txt", text)
    for tokenizer in ("char", "byte", "bpe"):
        settings = DataSettings(
            source="a.txt",
            tokenizer=tokenizer,
            bpe_vocab_size=270,
            val_fraction=0.1,
            separator="",
            holdout="tail",
        )
        corpus = open_corpus(settings)
        [source] = corpus.sources
        tail = corpus.tokenizer.decode(source.validation.tokens[:])
        assert tail.endswith(expected) and len(tail) < len(expected) + 8
        assert len(source.train) + len(source.validation.tokens) == len(source.store.tokens)


def test_a_store_is_built_once_until_its_source_is_edited(write, builds):
    assert stored_text(write("a.txt", "first")) == stored_text("./a.txt") == "first<|endoftext|>"
    open_corpus(DataSettings(source="a.txt"), CharTokenizer("tsrif"))
    assert len(builds) == 1
    before = os.stat("a.txt")
    while os.stat("a.txt").st_ctime_ns == before.st_ctime_ns:
        write("a.txt", "other")
        os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stored_text("a.txt") == "other<|endoftext|>"


def test_two_runs_that_start_together_build_one_store(write, prose, builds):
    write("a.txt", text := prose(50_000))
    barrier = threading.Barrier(2)

    def start(_):
        barrier.wait()
        return stored_text("a.txt", separator="")

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(start, range(2))) == [text, text]
    assert len(builds) == 1


def test_a_damaged_or_half_written_store_is_built_again(write, prepare):
    folder = Path(prepare(write("a.txt", "some text"))["sources"][0]["store"])
    (folder / "tokens.bin").write_bytes(b"\1")
    write(str(folder.with_suffix(".partial") / "tokens.bin"), b"\2\2")
    assert stored_text("a.txt") == "some text<|endoftext|>"


def test_a_full_disk_is_a_message_and_leaves_no_store(write, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match=r"No space left.*MOE_LIGHTNING_CACHE"):
        stored_text(write("a.txt", "some text"))
    assert not list(cache_folder().glob("*/*/*"))


def test_memory_does_not_grow_with_the_corpus(write, monkeypatch):
    monkeypatch.setattr("moe_lightning.data.held_out.calibration.LOOK_AHEAD", 1 << 20)
    peaks = []
    for records in (5000, 15_000):  # both hold out more than the half megabyte that is searched for copies
        write("a.json", json.dumps([{"text": f"{n} " * 200} for n in range(10_000, 10_000 + records)]))
        tracemalloc.start()
        open_corpus(DataSettings(source="a.json", val_tokens=1000))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (
            {},
            "/home/Library/Caches/moe_lightning"
            if sys.platform == "darwin"
            else "/home/.cache/moe_lightning",
        ),
        ({"XDG_CACHE_HOME": "/xdg"}, "/xdg/moe_lightning"),
        ({"XDG_CACHE_HOME": "~/xdg"}, "/home/xdg/moe_lightning"),
        ({"XDG_CACHE_HOME": "/xdg", "MOE_LIGHTNING_CACHE": "~/mine"}, "/home/mine"),
    ],
)
def test_the_cache_is_where_the_environment_says(variables, expected, monkeypatch):
    for name, value in {
        "HOME": "/home",
        "XDG_CACHE_HOME": "",
        "MOE_LIGHTNING_CACHE": "",
        **variables,
    }.items():
        monkeypatch.setenv(name, value)
    assert cache_folder() == Path(expected)
