"""Plain text whose documents are parted by the end-of-text marker."""

import random

import pytest

from moe_lightning.data.readers import limits, plain_text
from moe_lightning.errors import UserError

STORIES = [f'Tom had {n} hats.\n\n"Look!" he said to friend {n * n}."' for n in range(30)]


@pytest.mark.parametrize(
    "content",
    [
        "\n<|endoftext|>\n".join(STORIES),
        "\n<|endoftext|>\n".join(["", *STORIES, "\n"]),
        "<|endoftext|>\n" + "".join(f"{story}\n<|endoftext|>\n" for story in STORIES).rstrip(),
        "\n <|endoftext|>\t\n".join(STORIES).replace("\n", "\r\n"),
        "".join(f"{story}<|endoftext|>\n" for story in STORIES),
        "".join(f"{story} <|endoftext|>\n" for story in STORIES),
    ],
    ids=["between", "all round", "before and after", "spaces and CRLF", "ending a line", "after a space"],
)
def test_stories_between_markers_are_documents(content, write, pieces):
    assert [piece.text for piece in pieces(write("stories.txt", content))] == STORIES


def test_they_are_stored_and_streamed_as_records_are(write, prepare, module):
    write("stories.txt", "\n<|endoftext|>\n".join(STORIES))
    write("stories.jsonl", STORIES)
    from_text = prepare("stories.txt")
    assert from_text["documents"] == 30
    assert from_text["data_sha256"] == prepare("stories.jsonl")["data_sha256"]

    def streamed(name):
        data = module(name, 64, stream=True, tokenizer="byte", val_tokens=64, batch_size=4, shuffle_buffer=0)
        return next(iter(data.train_dataloader()))["input_ids"].flatten().tolist()

    assert streamed("stories.txt") == streamed("stories.jsonl")
    assert 256 in streamed("stories.txt") and ord("|") not in streamed("stories.txt")


@pytest.mark.parametrize(
    "text",
    [
        "GPT-2 ends a text with <|endoftext|> and has <|endoftext|>, its last token.",
        "The marker is <|endoftext|>\nand its id is 50256. Yes, it is <|endoftext|>\n",
        "eot = \"<|endoftext|>\"\nids = encode('Hello<|endoftext|>')\nUse `<|endoftext|>` (<|endoftext|>).",
        "only one<|endoftext|>here",
    ],
)
def test_a_marker_that_a_text_speaks_of_stays_text(text, write, read):
    assert read(write("a.txt", text)) == [text]
    stories = [STORIES[0], text, STORIES[1]]
    assert read(write("b.txt", "\n<|endoftext|>\n".join(stories))) == stories


def test_a_record_is_never_cut_at_a_marker(write, read):
    assert read(write("a.jsonl", ["one\n<|endoftext|>\ntwo"])) == ["one\n<|endoftext|>\ntwo"]


@pytest.mark.parametrize("between", ["<|endoftext|>", " <|endoftext|> ", "\n<|endoftext|>"])
def test_markers_within_lines_are_refused_until_split_on_says_what_they_are(between, write, read, prepare):
    content = between.join(STORIES)
    with pytest.raises(UserError, match=r"a\.txt has <\|endoftext\|> within its lines.*--data\.split_on ''"):
        read(write("a.txt", content))
    assert read("a.txt", split_on=between) == STORIES
    assert prepare("a.txt", split_on="")["characters"] == len(content)


def test_the_documents_do_not_depend_on_where_the_chunks_end(write, read, monkeypatch):
    draw = random.Random(0)
    words = ["a", "fox.", "\n", "'<|endoftext|>'", "<|", "x" * 70]
    stories = ["Once " + " ".join(draw.choices(words, k=draw.randrange(9))) + "." for _ in range(100)]
    write("a.txt", "\n<|endoftext|>\n".join(stories))
    for characters in (1, 7, 64, 129, 1000):
        monkeypatch.setattr(plain_text, "PIECE_CHARACTERS", characters)
        monkeypatch.setattr(limits, "CHUNK_CHARACTERS", characters)
        assert read("a.txt") == stories
