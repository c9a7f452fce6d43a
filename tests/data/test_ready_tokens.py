import gzip
import json
import struct
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from moe_lightning.errors import SetupWarning, UserError

IDS = np.random.default_rng(0).integers(257, size=20_000)


def stored(result):
    folder = Path(result["sources"][0]["store"])
    dtype = json.loads((folder / "entry.json").read_bytes())["content"]["dtype"]
    return np.fromfile(folder / "tokens.bin", dtype).tolist()


def test_a_file_of_tokens_is_taken_as_it_is(write, prepare):
    np.save("rows.npy", IDS.reshape(100, -1).astype(">i4"))
    sources = {
        write("train.bin", IDS.astype("<u2").tobytes()): {},
        write("train.bin.gz", gzip.compress(IDS.astype("<u2").tobytes())): {},
        write("wide", IDS.astype("<u4").tobytes()): {"format": "tokens", "token_dtype": "uint32"},
        "rows.npy": {},
    }
    results = [prepare(source, tokenizer="byte", **settings) for source, settings in sources.items()]
    assert [stored(result) for result in results] == [IDS.tolist()] * 4
    assert len({result["data_sha256"] for result in results}) == 1
    assert results[0]["held_out_tokens"] == pytest.approx(2000, rel=0.1)
    assert results[0]["sources"][0]["begins"].startswith(f"{IDS[0]} {IDS[1]} ")


def test_a_stream_of_tokens_goes_on_after_what_it_holds_out(write, module):
    write("train.bin", IDS.astype("<u2").tobytes())
    data = module(
        "train.bin",
        100,
        stream=True,
        tokenizer="byte",
        val_tokens=99,
        shuffle_buffer=0,
        batch_size=150,
        holdout="tail",
    )
    assert next(iter(data.train_dataloader()))["input_ids"].flatten().tolist() == IDS[100:15_100].tolist()


def test_a_records_ids_are_a_document_without_its_padding(write, prepare):
    records = [
        {"id": "a b", "input_ids": [1, 2, 256], "attention_mask": [1, 1, 1], "labels": [-100, 2, 256]},
        {"id": "c d", "input_ids": [3, 4, 0], "attention_mask": [1, 1, 0], "labels": [-100, 4, -100]},
    ]
    write("a.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    with_text = pyarrow.Table.from_pylist([{"text": "x", **record} for record in records])
    pyarrow.parquet.write_table(with_text, "a.parquet")
    for source, settings in {"a.jsonl": {}, "a.parquet": {"format": "tokens"}}.items():
        assert stored(prepare(source, tokenizer="byte", loss_on="all", **settings)) == [1, 2, 256, 3, 4, 256]
        assert prepare(source, tokenizer="byte", **settings)["scored_tokens"] == 4


def test_what_would_be_misread_is_refused_with_its_place(write, prepare):
    np.save("floats.npy", IDS / 2), np.save("objects.npy", np.array([{}])), np.save("whole.npy", IDS)
    for source, said in {
        write("a.bin", np.append(IDS, 257).astype("<u2").tobytes()): "token 20,001: the id 257 is outside",
        write("a.jsonl", '{"input_ids": [1]}\n{"input_ids": [1, -100]}'): "line 2, token 2: the id -100",
        write("b.jsonl", '{"input_ids": [1, 2.5]}'): "line 1: the ids must be a list of 2 whole numbers",
        write("c.jsonl", '{"input_ids": ["1", "2"]}'): "line 1: input_ids must be a list of whole numbers",
        write("d.jsonl", '{"input_ids": [1.0, 2.0]}'): "line 1: input_ids must be a list of whole numbers",
        write("e.csv", 'input_ids,title\n"[1, 2]",Two ids\n'): "input_ids must be a list of whole numbers",
        write("wide.bin", IDS.astype("<u4").tobytes()): "wider than uint16",
        write("odd.bin", b"abc"): "ends in the middle of a uint16",
        write(
            "cut.npy", Path("whole.npy").read_bytes()[:-8]
        ): "has 19,999 tokens, and its header says 20,000",
        write("text.npy", "not an array"): "is not a .npy file",
        "floats.npy": "must hold whole numbers",
        "objects.npy": "must hold whole numbers",
    }.items():
        with pytest.raises(UserError, match=said):
            prepare(source, tokenizer="byte")
    for tokenizer in ("char", "bpe"):
        with pytest.raises(UserError, match=r"Name the ids' vocabulary with --data\.tokenizer"):
            prepare("whole.npy", tokenizer=tokenizer)


def shard(ids, magic=20240520, version=1, dtype="<u2"):
    """As llm.c and modded-nanogpt write it."""
    return struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + ids.astype(dtype).tobytes()


def test_a_shard_is_read_by_its_own_header(write, read, prepare):
    wide = shard(IDS, 20240801, 7, "<u4")
    sources = [
        (write("gpt2.bin", shard(IDS)), {}),
        (write("gpt2.bin.gz", gzip.compress(shard(IDS))), {}),
        (write("llama.bin", wide), {}),
        ("llama.bin", {"token_dtype": "uint32"}),
        (write("llama", wide), {"format": "tokens"}),
    ]
    for source, settings in sources:
        assert stored(prepare(source, tokenizer="byte", **settings)) == IDS.tolist()
    assert read(write("large.bin", shard(np.array([128_000, 7]), 20240801, 7, "<u4"))) == ["128000 7"]


def test_a_shard_that_is_cut_short_or_holds_something_else_is_refused(write, read):
    with pytest.raises(UserError, match="has 19,999 tokens, and its header says 20,000"):
        read(write("cut.bin", shard(IDS)[:-2]))
    with pytest.raises(UserError, match=r"not that of a shard of tokens \(magic number 20240522"):
        read(write("hellaswag.bin", shard(IDS, magic=20240522)))


def save_megatron(prefix, documents, code=8, dtype="<u2"):
    """Each document is a list of sequences."""
    sequences = [np.array(each, dtype) for document in documents for each in document]
    starts = [0, *accumulate(each.nbytes for each in sequences)][:-1]
    firsts = [0, *accumulate(map(len, documents))]
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(firsts))
    index += struct.pack(f"<{len(sequences)}i", *map(len, sequences))
    index += struct.pack(f"<{len(starts) + len(firsts)}q", *starts, *firsts)
    Path(prefix).parent.mkdir(exist_ok=True)
    Path(f"{prefix}.idx").write_bytes(index)
    Path(f"{prefix}.bin").write_bytes(b"".join(each.tobytes() for each in sequences))


@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (4, "<i4")])
def test_megatrons_pair_is_read_by_its_index_however_it_is_named(code, dtype, write, prepare):
    long = (IDS % 256).tolist()
    save_megatron("data/v1.5_text", [[[1, 2], [3, 256]], [], [long], [[4, 5]]], code, dtype)
    write("data/README.md", "These are ids.")
    names = ["data/v1.5_text", "data/v1.5_text.bin", "data/v1.5_text.idx", "data/v1*"]
    results = [prepare(name, tokenizer="byte") for name in names]
    with pytest.warns(SetupWarning, match="left out README"):
        results += [prepare("data", tokenizer="byte"), prepare("data", tokenizer="byte", format="tokens")]
    for result in results:
        assert stored(result) == [1, 2, 3, 256, *long, 256, 4, 5, 256]
        assert result["documents"] == 3


def test_a_changed_index_rebuilds_the_store(prepare):
    save_megatron("old", [[[1, 2, 3, 4]]])
    save_megatron("new", [[[1, 2]], [[3, 4]]])
    assert stored(prepare("old.bin", tokenizer="byte")) == [1, 2, 3, 4, 256]
    Path("new.idx").replace("old.idx")
    assert stored(prepare("old.bin", tokenizer="byte")) == [1, 2, 256, 3, 4, 256]


def test_an_index_that_does_not_fit_its_tokens_is_refused(write, read):
    save_megatron("a", [[[1, 2]], [[3]], [[4]]])
    index = Path("a.idx").read_bytes()
    for damaged, said in {
        index[:-8]: "is damaged",
        index[:20]: "is damaged",
        index[:-24] + struct.pack("<3q", 2, 1, 3): "is damaged",
        index[:-8] + struct.pack("<q", 9): "is damaged",
        index[:17] + b"\7" + index[18:]: "not whole numbers",
        b"TNTIDX\0\0" + index[8:]: "not an index in Megatron's mmap format",
    }.items():
        write("a.idx", damaged)
        with pytest.raises(UserError, match=said):
            read("a")
    write("a.idx", index)
    write("a.bin", b"\1\0")
    with pytest.raises(UserError, match=r"has 2 bytes, and a\.idx says 8"):
        read("a")
    with pytest.raises(UserError, match=r"b\.idx is an index"):
        read(write("b.idx", index))


@pytest.mark.parametrize(
    ("beside", "scored"),
    [
        ({}, None),
        ({"labels": 1}, None),
        ({"labels": [-100, 6, 7]}, [False, True, True]),
        ({"completion_mask": [0, 0, 1]}, [False, False, True]),
        ({"assistant_masks": [0, 1, 1], "labels": [5, 6, -100]}, [False, True, False]),
    ],
)
def test_a_record_says_which_of_its_ids_are_scored(beside, scored, write, pieces):
    (piece,) = pieces(write("a.jsonl", json.dumps({"input_ids": [5, 6, 7], **beside})))
    assert scored == (None if piece.structure.scored is None else piece.structure.scored.tolist())
    assert bool(piece.scored_key()) == (scored is not None)


def test_labels_that_are_not_the_ids_are_refused(write, read):
    write("a.jsonl", json.dumps({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}))
    with pytest.raises(UserError, match="line 1: its labels are not its ids"):
        read("a.jsonl")
    assert read("a.jsonl", loss_on="all") == ["5 6 7"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    "packing",
    [
        {"seq_lengths": [3, 2]},
        {"seq_lengths": [3, 3]},
        {"position_ids": [0, 1, 2, 0, 1, 0]},
        {"attention_mask": [1, 1, 1, 2, 2, 0]},
    ],
)
def test_a_packed_record_is_taken_apart_into_its_documents(packing, name, write, pieces):
    record = {
        "input_ids": [5, 6, 7, 8, 9, 0],
        "labels": [-100, -100, 7, -100, 9, -100],
        "attention_mask": [1, 1, 1, 1, 1, 0],
        **packing,
    }
    write("a.jsonl", json.dumps(record))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), "a.parquet")
    documents = [piece.structure for piece in pieces(name, text_field="input_ids")]
    assert [each.ids.tolist() for each in documents] == [[5, 6, 7], [8, 9]]
    assert [each.scored.tolist() for each in documents] == [[False, False, True], [False, True]]


@pytest.mark.parametrize("lengths", [[2, 2], [4, -1], 3])
def test_lengths_that_do_not_fit_the_ids_are_refused(lengths, write, read):
    write("a.jsonl", json.dumps({"input_ids": [5, 6, 7], "seq_lengths": lengths}))
    with pytest.raises(UserError, match="line 1: seq_lengths must be a list of lengths"):
        read("a.jsonl")
