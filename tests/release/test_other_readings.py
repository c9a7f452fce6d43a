"""A run of an earlier release does not go on in silence where the same file now gives other text."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from moe_lightning import UserError
from moe_lightning.data.cache import fingerprint
from tests.release.reading import PLACEHOLDER, printed, relocate

SAMPLE = Path(__file__).parent / "ec21df1/sample"
LONG_STORY = " ".join(f"Tom had {n} hats." for n in range(9000))  # its marker lies far from the file's start


@pytest.fixture(autouse=True)
def in_sample(tmp_path, monkeypatch):
    folder = tmp_path / "here"
    for run in ("stored", "streamed"):
        shutil.copytree(SAMPLE / "runs" / run, folder / "runs" / run)
    relocate(folder, PLACEHOLDER, str(folder))
    monkeypatch.chdir(folder)


def chats(last_answer):
    answers = [{"content": f"It is {n + n}."} for n in range(300)]
    turns = [
        [{"role": "user", "content": f"{n}+{n}?"}, {"role": "assistant", **answer}]
        for n, answer in enumerate([*answers, last_answer])
    ]
    return "".join(json.dumps({"messages": each}) + "\n" for each in turns)


def as_if_streamed(name, text):
    """Makes the sample's streamed run one that began on this file."""
    Path(name).write_text(text)
    relocate(Path("runs/streamed"), "corpus.jsonl", name)
    last = "runs/streamed/checkpoints/last.ckpt"
    contents = torch.load(last, weights_only=True)
    cursor = contents["training"]["data_cursor"]
    cursor["files"] = fingerprint([[len(text)]])
    cursor["heads"] = [hashlib.sha256(text.encode()[: 1 << 16]).hexdigest()]
    torch.save(contents, last)


@pytest.mark.parametrize(
    ("name", "text", "feature"),
    [
        ("stories.txt", f"{LONG_STORY}\n<|endoftext|>\nThe end.", "documents parted by"),
        ("chats.jsonl", chats({"content": "Yes.", "reasoning_content": "Why not."}), "reasoning"),
    ],
    ids=["markers", "chats"],
)
def test_a_stream_is_refused_with_the_way_to_go_on(name, text, feature):
    as_if_streamed(name, text)
    with pytest.raises(UserError, match=f"{name} is now read with {feature}.*--init_from"):
        printed("fit", "--config=runs/streamed/config.yaml")


def test_a_stream_of_plain_chats_continues():
    as_if_streamed("chats.jsonl", chats({"content": "Yes."}))
    printed("fit", "--config=runs/streamed/config.yaml", "--trainer.max_steps=6")
    assert json.loads(Path("runs/streamed/summary.json").read_text())["steps"] == 6


def test_a_stores_hash_tells_of_the_markers():
    text = "\n<|endoftext|>\n".join([(SAMPLE / "corpus.txt").read_text(), "1 and 1"])
    Path("corpus.txt").write_text(text)
    last = "runs/stored/checkpoints/last.ckpt"
    contents = torch.load(last, weights_only=True)
    contents["training"]["data_sha256"] = hashlib.sha256(text.encode() + b"\xff").hexdigest()  # one document
    torch.save(contents, last)
    with pytest.raises(UserError, match=r"the text in data\.source is not the same.*--init_from"):
        printed("fit", "--config=runs/stored/config.yaml", "--model.arch.vocab_size=null")
