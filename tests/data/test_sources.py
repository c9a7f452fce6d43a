import json
from pathlib import Path

import pytest

from moe_lightning.data.settings import DataSettings
from moe_lightning.data.sources.listing import list_files
from moe_lightning.data.sources.source import Source
from moe_lightning.errors import SetupWarning, UserError

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/train-*}
  - {split: validation, path: en/dev-*}
- config_name: de
  data_files:
  - {split: train, path: de/train-*}
---
A data set.
"""


def test_a_name_with_brackets_is_a_file_and_not_a_pattern(write, prepare):
    write("notes f.txt", "the wrong file")
    assert prepare(write("notes [final].txt", "right"))["characters"] == 5


def test_a_folder_a_glob_and_a_list_are_read_in_order(write, read):
    (
        write("c/z.txt", "3"),
        write("c/m.txt", "2"),
        write("c/a/deep.jsonl", ["1"]),
        write("c/.git/x", "no"),
    )
    assert read("c") == ["1", "2", "3"]
    assert read("c", max_shards=2) == ["1", "2"]
    assert read("c/**/*.txt") == ["2", "3"]
    assert read("c/z.txt", "c/a") == ["3", "1"]


def test_a_later_shard_may_have_more_keys_and_a_readme_is_left_out_aloud(write, read):
    write("c/0.jsonl", ["a"]), write("c/1.jsonl", '{"text": "b", "more": 1}'), write("c/README.md", "About")
    with pytest.warns(SetupWarning, match=r"README\.md"):
        assert read("c") == ["a", "b"]


def test_the_built_in_corpus_is_the_standard_library_shuffled():
    paths = [Path(file.path) for file in list_files(Source(("python-stdlib",)))]
    names = {path.name for path in paths}
    assert Path(json.__file__) in paths and len(paths) > 400 and paths != sorted(paths)
    assert not names & {"test_os.py", "cp1252.py", "topics.py"}
    assert not any("site-packages" in path.parts for path in paths)


@pytest.mark.parametrize("name", ["missing.txt", "gone/missing.jsonl", "*.txt", "."])
def test_a_source_without_files_is_refused_by_name(name, read):
    with pytest.raises(UserError, match=r"Check the path in data\.source") as error:
        read(name)
    assert name in str(error.value)


def test_a_data_set_in_the_hubs_layout(write, read, prepare):
    write("set/README.md", CARD), write("set/de/train-0.csv", "text\nNA\n007\n")
    write("set/en/train-0.jsonl", ["a"]), write("set/en/train-1.jsonl", ["2024-01-02"])
    write("set/en/dev-0.jsonl", ["held out"])
    assert read("set", subset="en") == ["a", "2024-01-02"]
    assert read("set", subset="en", split="validation") == ["held out"]
    assert read("set", subset="de") == ["NA", "007"]
    assert prepare("set", subset="en", val_split="validation")["held_out_tokens"] == len("held out") + 1
    with pytest.raises(UserError, match=r"--data\.subset to one of: en, de"):
        read("set")
    with pytest.raises(UserError, match=r"no split 'test'.*train, validation"):
        read("set", subset="en", split="test")
    with pytest.raises(UserError, match="'fr'"):
        read("set", subset="fr")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 0}, "data.batch_size"),
        ({"val_fraction": 10}, "data.val_fraction"),
        ({"max_shards": 0}, "data.max_shards"),
        ({"encoding": "utf-9"}, "data.encoding"),
        ({"encoding": "hex"}, "data.encoding"),
        ({"delimiter": "tab"}, "data.delimiter"),
        ({"text_field": "a", "template": "{b}"}, "both set"),
        ({"stream": True, "max_tokens": 9}, "data.max_tokens"),
        ({"source": []}, "blank"),
        ({"source": {"a": 0}}, "weight of a"),
        ({"source": {"a": {"wieght": 1}}}, "'wieght'"),
        ({"source": {"a": {"text_field": 3}}}, "text_field"),
        ({"source": {"a": {"format": "xml"}}}, "data.format"),
        ({"source": {"a": 1}, "val_source": "b"}, "source by source"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(settings, message):
    with pytest.raises(UserError, match=message):
        DataSettings(**settings)
