import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import random
import tarfile

import pyarrow
import pyarrow.parquet
import pytest

from moe_lightning.data.readers import limits
from moe_lightning.data.readers.documents import read_source
from moe_lightning.data.readers.json_records import json_records
from moe_lightning.data.readers.pieces import PIECE_CHARACTERS, cut
from moe_lightning.data.sources.listing import list_files
from moe_lightning.data.sources.source import Source
from moe_lightning.errors import SetupWarning, UserError

DOCUMENTS = ['Zoë said, "go"; we went.', "two\n\nparagraphs", "NA", "null", "007", "2024-01-02", " 钵\t🙂 "]
JSON_LINES = "".join(json.dumps({"id": i, "text": text}) + "\n" for i, text in enumerate(DOCUMENTS))
ARRAY = json.dumps([{"Story": text, "tags": ["a b"]} for text in DOCUMENTS], indent=2, ensure_ascii=False)


def table(header=("id", "text"), **dialect):
    file = io.StringIO()
    rows = [[i, text][-len(header) :] for i, text in enumerate(DOCUMENTS)]
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return file.getvalue()


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


def arrow(writer):
    data, file = pyarrow.table({"n": range(len(DOCUMENTS)), "content": DOCUMENTS}), io.BytesIO()
    with writer(file, data.schema) as out:
        out.write_table(data)
    return file.getvalue()


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def archive(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


SAVED_AS = {
    "clean.jsonl": JSON_LINES,
    "windows.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n"),
    "blank_lines.ndjson": "\n" + JSON_LINES.replace("\n", " \n\n").rstrip(),
    "empty_records.jsonl": '{"text": ""}\n{"text": null}\n{}\n' + JSON_LINES,
    "lines.json.gz": gzip.compress(JSON_LINES.encode()),
    "two_frames.jsonl.zst": zstd(JSON_LINES[:50]) + zstd(JSON_LINES[50:]),
    "lines.jsonl.bz2": bz2.compress(JSON_LINES.encode()),
    "lines.jsonl.xz": lzma.compress(JSON_LINES.encode()),
    "array.json": ARRAY,
    "windows.JSON": "\ufeff" + ARRAY.replace("\n", "\r\n"),
    "strings.json": json.dumps(DOCUMENTS),
    "only_text.jsonl": JSON_LINES.replace('"text"', '"body"'),
    "clean.csv": table(),
    "windows.csv": "\ufeff" + table().replace("\n", "\r\n"),
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "header_case.csv": table(("ID", " TEXT ")),
    "spaced.csv": "id, text\n" + "".join(f"1, {quoted(text)}\n" for text in DOCUMENTS),
    "spaced_unless_quoted.csv": "id, text\n"
    + "".join(f"1, {text}\n" if text.isalnum() else f"1,{quoted(text)}\n" for text in DOCUMENTS),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "empty_rows.csv": "\n,\n" + table() + ",\n\n",
    "one_column.csv": table(["text"]),
    "one_column_semicolons.csv": table(["sentence"], delimiter=";"),
    "only_text.csv": table(("id", "body")),
    "pandas_index.csv": table(("", "body")),
    "table.parquet": arrow(pyarrow.parquet.ParquetWriter),
    "stream.arrow": arrow(pyarrow.ipc.new_stream),
    "file.arrow": arrow(pyarrow.ipc.new_file),
    "shards.tar.gz": archive({"./._a.json": b"\0\5", "./a.json": ARRAY.encode()}),
    "parquet.tgz": archive({"a.parquet": arrow(pyarrow.parquet.ParquetWriter)}),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_the_same_documents_give_the_same_hash_in_any_format(name, write, read, prepare):
    assert read(write(name, SAVED_AS[name])) == DOCUMENTS
    expected = hashlib.sha256(b"".join(text.encode() + b"\xff" for text in DOCUMENTS)).hexdigest()
    assert prepare(name)["data_sha256"] == expected


@pytest.mark.parametrize("title", ["My stories\n\n", "Stories, collected\n", "sep=;\n", "Export;\n;\n"])
def test_a_title_above_the_header_is_left_out_aloud(title, write, read):
    with pytest.warns(SetupWarning, match="as the header"):
        assert read(write("a.csv", title + table(delimiter=";"))) == DOCUMENTS


@pytest.mark.parametrize(
    ("content", "field"),
    [("My stories\n" + table(("id", "body")), "body"), ("Stories\n" + table(["text"]), "text")],
)
def test_a_header_in_doubt_is_refused_with_the_flag_that_settles_it(content, field, write, read):
    with pytest.raises(UserError, match=r"line 1 may be a title.*--data\.text_field"):
        read(write("a.csv", content))
    with pytest.warns(SetupWarning):
        assert read("a.csv", text_field=field) == DOCUMENTS


def test_a_cell_that_reads_text_is_not_a_header(write, read):
    write("a.csv", "kind,body\ntext,first\ntext,second\n")
    with pytest.raises(UserError, match="'kind', 'body'"):
        read("a.csv")


def test_only_a_line_end_ends_a_row(write, read):
    assert read(write("a.csv", "id,text\n1,a\fb\u2028c\n")) == ["a\fb\u2028c"]


def test_quotes_can_be_plain_text(write, read):
    write("a.tsv", 'id\ttext\n1\t"Go," he said\n2\t"\n')
    with pytest.raises(UserError, match=r"line 2: .*--data\.quoting=false"):
        read("a.tsv")
    assert read("a.tsv", quoting=False) == ['"Go," he said', '"']


def test_plain_text_keeps_blank_lines_and_loses_its_mark_and_carriage_returns(write, read):
    assert read(write("a.txt", "\ufeff\r\none\r\n\r\n\r\ntwo \r\n")) == ["\none\n\n\ntwo \n"]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_another_encoding_is_refused_by_file_until_it_is_named(encoding, write, read):
    write("kafka.txt", "Träume".encode(encoding))
    with pytest.raises(UserError, match=r"kafka\.txt.*--data\.encoding"):
        read("kafka.txt")
    assert read("kafka.txt", encoding=encoding) == ["Träume"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b}\n{"text": "c"}\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"}\n{"text": "c"\n{"text": "d"}\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"}\n{"body": "c"}\n', "line 3: there is no field 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": [["b"]]}\n', "line 2: the field 'text' holds a list"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}\n', "line 2: .* half of a character"),
        ("a.jsonl", '{"text": "a", "content": "b"}\n', "'text', 'content'"),
        ("a.jsonl", '{"id": "chat-a", "messages": [{"says": "hi there"}]}\n', "'id', 'messages'"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: .*ends inside an array"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', r"line 4: 3 cell\(s\)"),
        ("a.csv", "text,id\nbroken\nline,1\n", r"line 2: 1 cell\(s\)"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quoted cell"),
        ("a.csv", "```csv\ntext\nA story.\n```\n", "code fence"),
        (
            "a.jsonl",
            '{"completion": "a"}\n{"prompt": "b", "completion": "c"}\n',
            "line 1: .*no field 'prompt'",
        ),
        ("a.csv", "text,text\na,b\n", "two columns are named 'text'"),
        ("a.csv", "1,A first story.\n2,Another.\n", "may be a title or a record"),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode())[:-12], "cut short"),
        ("a.txt.zst", zstd(random.Random(0).randbytes(200_000).hex())[:-9], "cut short"),
        ("a.tar.gz", archive({"a.json": ARRAY.encode()})[:-4], "cut short"),
        ("a.tar.gz", archive({"b.jsonl": b'{"text": "a"}\n{'}), r"a\.tar\.gz/b\.jsonl, line 2"),
        ("a.parquet", "version https://git-lfs", "as parquet"),
        ("a.dat", "a\0b\0", "NUL bytes"),
        ("a.zip", "PK", "Unpack it"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_broken_file_is_named_with_its_fault(name, content, message, write, read):
    with pytest.raises(UserError, match=message) as error:
        read(write(name, content))
    assert name in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "' + "x" * 5000 + '"}\n'),
        ("a.json", '[{"text": "a"},\n{"text": "' + "x" * 5000),
        ("a.csv", "id,text\n1," + "x" * 5000),
    ],
    ids=["lines", "array", "table"],
)
def test_a_record_past_the_limit_is_refused(name, content, write, read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_CHARACTERS", 1000)
    monkeypatch.setattr(limits, "CHUNK_CHARACTERS", 100)
    with pytest.raises(UserError, match=r"line 2: .*limit of 1,000"):
        read(write(name, content))


@pytest.mark.parametrize("chunk", [1, 2, 3, 7, 20])
def test_records_may_straddle_chunks(chunk, write, read, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_CHARACTERS", chunk)
    for name in ("clean.jsonl", "array.json", "strings.json", "windows.csv"):
        assert read(write(name, SAVED_AS[name])) == DOCUMENTS


@pytest.mark.parametrize("chunk", [1, 30, 70, 10_000])
def test_an_arrays_records_know_their_lines(chunk, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_CHARACTERS", chunk)
    values = [{"text": "a\n"}, {"text": "b"}, "c", {"text": "d"}, {"text": "e"}, {"text": "f"}]
    found = json_records(io.StringIO(json.dumps(values, indent=1)), "a.json")
    assert list(found) == list(zip([2, 5, 8, 9, 12, 15], values, strict=True))


def test_a_template_joins_fields(write, read):
    write("a.jsonl", '{"Q": "1+1?", "a": {"n": 2}, "hint": null}\n{"Q": "", "a": {"n": null}, "hint": ""}\n')
    assert read("a.jsonl", template=r"{q}{hint}\n{a.n}") == ["1+1?\n2"]
    with pytest.raises(UserError, match="no field 'answer', only 'Q', 'a', 'hint'"):
        read("a.jsonl", template="{answer}")


def test_a_long_document_is_cut_the_same_however_it_arrives(prose):
    text = prose(20_000) + "钵" * 70_000
    pieces = list(cut([text]))
    assert pieces == list(cut(text[start : start + 999] for start in range(0, len(text), 999)))
    assert "".join(piece.text for piece in pieces) == text
    assert max(len(piece.text) for piece in pieces) <= PIECE_CHARACTERS


def test_the_first_shard_of_an_archive_is_the_first_by_name(write, read):
    shards = {
        f"./data0{i}.json": json.dumps([{"story": f"story {i}", "summary": "s"}]).encode() for i in (1, 0, 2)
    }
    write("TinyStories_all_data.tar.gz", archive(shards))
    assert read("TinyStories_all_data.tar.gz", max_shards=1) == ["story 0"]
    assert read("TinyStories_all_data.tar.gz") == ["story 1", "story 0", "story 2"]


@pytest.mark.parametrize("order", [("test", "train"), ("train", "valid")])
def test_an_archive_with_parts_is_refused_before_its_held_out_text_is_read(order, write, read):
    write("set.tar.gz", archive({f"set/{part}.txt": part.encode() for part in order}))
    source = Source(("set.tar.gz",))
    texts = []
    with pytest.raises(UserError, match=r"holds a train part and also set/(test|valid)\.txt.*Unpack it"):
        for piece in read_source(source, list_files(source), "reading"):
            texts.append(piece.text)
    assert set(texts) <= {"train"}
    assert read("set.tar.gz", by_parts=False) == list(order)


def test_an_archive_goes_on_after_its_members_were_listed(write, read):
    texts = {f"test/{name}.txt": random.Random(name).randbytes(100_000).hex() for name in "abc"}
    write("set.tar.gz", archive({name: text.encode() for name, text in texts.items()}))
    assert read("set.tar.gz") == list(texts.values())
