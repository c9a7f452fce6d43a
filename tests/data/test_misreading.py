"""Files that are easy to misread are read rightly, or refused."""

import csv
import hashlib
import json
import warnings

import pytest

from moe_lightning.cli import run
from moe_lightning.data.readers import limits
from moe_lightning.errors import SetupWarning, UserError

TEXTS = ["The heron crossed.", "河边的桥修好了吗？", "A fox\nwaited."]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:ab12\nsize 19447282\n"
STRAY_QUOTES = 'id\ttext\n0\t"Wait for me.\n1\tThen she ran.\n2\tWe are late."\n'


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def sha256(texts):
    return hashlib.sha256(b"".join(text.encode() + b"\xff" for text in texts)).hexdigest()


@pytest.mark.parametrize(
    "record",
    [
        {"id": "talk_0", "turns": [{"says": "河边的桥修好了吗？"}]},
        {"标题": "渡口", "段落": ["河边的桥修好了吗？", "已经修好了。"]},
        {"name": "talk_0", "body": None},
        {"title": "A page", "words": ["the", "heron", "crossed"]},
        {"id": "abc"},
        {"number": "17"},
    ],
    ids=str,
)
def test_a_label_is_never_taken_for_the_text(record, write, read):
    with pytest.raises(UserError, match=r"cannot tell which field.*--data\.text_field"):
        read(write("a.jsonl", lines([record] * 3)))


def test_a_table_of_ids_is_refused_and_a_list_of_words_is_not(write, read):
    with pytest.raises(UserError, match=r"--data\.text_field"):
        read(write("a.csv", "id\na1\na2\n"))
    assert read("a.csv", text_field="id") == ["a1", "a2"]
    assert read(write("b.csv", "name\nemma\nliam\n")) == ["emma", "liam"]


def test_the_text_is_found_in_a_script_without_spaces(write, read):
    assert read(write("a.jsonl", lines([{"编号": 1, "正文": TEXTS[1], "标签": ["桥"]}]))) == [TEXTS[1]]


def test_deep_nesting_is_refused_in_one_line(write, read):
    with pytest.raises(UserError, match=r"a\.json.*nested"):
        read(write("a.json", '{"a": 1, "b": ' + "[" * 900 + "]" * 900 + "}"))


@pytest.mark.parametrize(
    ("whole", "field"),
    [
        ({"version": "v2", "data": [{"title": "A b", "context": text} for text in TEXTS]}, "data.context"),
        ({"version": "v2", "data": [{"title": "A b", "context": text} for text in TEXTS]}, "context"),
        (
            {"data": [{"parts": [{"says": text} for text in TEXTS[:2]]}, {"parts": [{"says": TEXTS[2]}]}]},
            "data.parts.says",
        ),
        ({"name": "渡口", "rows": [{"text": text} for text in TEXTS]}, None),
        ({"id": dict(enumerate("abc")), "text": dict(enumerate(TEXTS))}, None),
        ({"id": [1, 2, 3], "text": TEXTS}, None),
        ({f"story-{i}": {"text": text} for i, text in enumerate(TEXTS)}, None),
        ({"columns": ["id", "text"], "index": [0, 1, 2], "data": list(enumerate(TEXTS))}, None),
    ],
)
def test_records_within_one_object(whole, field, write, read):
    assert read(write("a.json", json.dumps(whole)), text_field=field) == TEXTS


def test_an_object_with_a_text_of_its_own_is_one_record(write, read):
    assert read(write("a.json", json.dumps({"text": "own", "replies": [{"text": "other"}]}))) == ["own"]


def test_a_list_of_strings_is_a_documents_paragraphs(write, read):
    assert read(write("a.jsonl", lines([{"text": TEXTS[:2]}]))) == ["\n\n".join(TEXTS[:2])]
    assert read(write("b.jsonl", lines([{"a": "x", "b": ["y", "z"]}])), template="{a}:{b}") == ["x:y\n\nz"]


def test_a_templates_field_may_be_missing_from_some_records_but_not_from_all(write, prepare):
    write("a.jsonl", lines([{"q": "a", "out": "b"}] * 500 + [{"q": "c", "input": "d", "out": "e"}]))
    assert prepare("a.jsonl", template="{q}|{input}|{out}")["data_sha256"] == sha256(
        ["a||b"] * 500 + ["c|d|e"]
    )
    with pytest.raises(UserError, match=r"no record of a\.jsonl has the field 'inptu'"):
        prepare("a.jsonl", template="{q}|{inptu}|{out}")


@pytest.mark.parametrize("chunk", [1, 5, 1000])
def test_split_on_cuts_a_text_wherever_its_chunks_end(chunk, write, read, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_CHARACTERS", chunk)
    long = "word " * 7000
    write("a.txt", "\n<|endoftext|>\n".join([long, *TEXTS, "\n"]))
    assert read("a.txt", split_on=r"\n<|endoftext|>\n") == [long, *TEXTS]


def test_split_on_may_be_missing_from_some_texts_but_not_from_all(write, prepare):
    write("texts/a.txt", "A single story.")
    with pytest.raises(UserError, match=r"data\.split_on, '---', is nowhere in"):
        prepare("texts", split_on="---")
    write("texts/b.txt", "one---two")
    assert prepare("texts", split_on="---")["data_sha256"] == sha256(["A single story.", "one", "two"])


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.parquet", "a.jsonl.gz", "a.tar.gz"])
def test_an_lfs_pointer_is_called_one(name, write, read):
    with pytest.raises(UserError, match=rf"{name} is a Git LFS pointer"):
        read(write(name, POINTER))


@pytest.mark.parametrize("name", ["wiki_00", "records.txt", "part-0.jsonl.1"])
def test_json_is_read_as_records_whatever_its_suffix(name, write, read):
    assert read(write(name, TEXTS)) == read(name, text_field="text") == TEXTS
    assert read(name, format="text") == [lines({"text": text} for text in TEXTS)]


def test_a_text_that_only_starts_like_json_is_refused_with_the_cure(write, read):
    write("notes.txt", '{"text": "a"}\nis what the server sent.')
    with pytest.raises(UserError, match=r"line 2: not valid JSON.*--data\.format text"):
        read("notes.txt")


@pytest.mark.parametrize(
    ("record", "documents"),
    [
        ({"text": ["One part.", "Another."]}, ["One part.\n\nAnother."]),
        ({"input_ids": [5, 6, 7]}, ["5 6 7"]),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 1, 0], "labels": [-100, 6, -100]}, ["5 6"]),
        ({"prompt": "Say:", "completion": " no", "sources": [{"title": "A page"}]}, ["Say: no"]),
    ],
)
def test_one_record_reads_alike_as_json_and_as_json_lines(record, documents, write, read):
    assert read(write("a.json", json.dumps(record))) == documents
    assert read(write("a.jsonl", json.dumps(record))) == documents


def test_a_column_of_ids_is_still_a_column(write, read):
    assert read(write("a.json", json.dumps({"input_ids": [[5, 6], [7]]}))) == ["5 6", "7"]


@pytest.mark.parametrize("data", [None, 3, [], [None], "text"])
def test_columns_without_rows_get_a_message(data, write, read):
    with pytest.raises(UserError, match=r"a\.json"):
        read(write("a.json", json.dumps({"columns": [], "data": data})))


def test_a_question_is_not_read_without_its_numeric_answer(write, read):
    write("a.jsonl", lines([{"question": "What is six times seven?", "answer": 42}]))
    with pytest.raises(UserError, match=r"'question', 'answer'.*--data\.template"):
        read("a.jsonl")


def test_a_file_may_lack_a_templates_field_unless_it_has_it_under_another_name(write, read):
    write("parts/a.jsonl", lines([{"q": "a", "out": "b c"}]))
    write("parts/b.jsonl", lines([{"q": "d", "id": "x1"}]))
    assert read("parts", template="{q}|{out}") == ["a|b c", "d|"]
    write("parts/c.jsonl", lines([{"q": "e", "reply": "f g"}]))
    with pytest.raises(UserError, match=r"c\.jsonl has the field 'out', and its 'reply' is not read"):
        read("parts", template="{q}|{out}")


@pytest.mark.parametrize("default", ['"a"', "1"])
def test_code_in_a_tab_separated_file_keeps_its_quotes_tabs_and_lines(default, read):
    functions = [f"def f{n}(x={default}):\n\ty = x * {n}\n\treturn y" for n in range(20)]
    with open("code.tsv", "w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([("id", "text"), *enumerate(functions)])
    assert read("code.tsv") == functions


def test_stray_quotes_do_not_swallow_rows(write, read):
    with pytest.raises(UserError, match=r"line 2: .*--data\.quoting=false"):
        read(write("a.tsv", STRAY_QUOTES))
    assert read("a.tsv", quoting=False) == ['"Wait for me.', "Then she ran.", 'We are late."']
    assert len(read("a.tsv", format="csv")) == 1


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("a.txt", {"text_field": "text"}),
        ("a.txt", {"template": "x{text}"}),
        ("a.jsonl", {"delimiter": ";"}),
        ("a.jsonl", {"quoting": "false"}),
        ("a.jsonl", {"split_on": "x"}),
    ],
)
def test_a_setting_that_applies_to_no_file_is_pointed_out(name, setting, write, prepare):
    write("a.txt", "Plain text."), write("a.jsonl", TEXTS)
    with pytest.warns(SetupWarning, match=rf"data\.{next(iter(setting))}=.* applies to none"):
        prepare(name, **setting)


def test_the_plan_of_a_run_shows_the_field_and_the_first_document(write, fit_small, capsys):
    write("a.jsonl", lines({"id": n, "body": f"The heron crossed {n} times."} for n in range(50)))
    fit_small("run", "--data.source=a.jsonl", "--trainer.max_steps=1")
    said = "".join(capsys.readouterr())
    assert "the text is in 'body'" in said and "'The heron crossed 0 times.'" in said


def test_a_setting_may_apply_to_only_one_source_of_a_mix(write, prepare):
    write("a.txt", "Plain text."), write("b.jsonl", TEXTS)
    with warnings.catch_warnings(action="error", category=SetupWarning):
        prepare("{a.txt: 1, b.jsonl: 1}", text_field="text")


def test_prepare_shows_the_field_and_the_first_document(write, capsys):
    run(["prepare", "--data.source", write("a.jsonl", lines([{"body": "One\x1b two"}, {"body": "Next"}]))])
    printed = capsys.readouterr().out
    assert "json; the text is in 'body'" in printed and r"'One\x1b two'" in printed
