import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from moe_lightning.errors import UserError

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
    assert results[0]["held_out_tokens"] == pytest.approx(2000, abs=10)
    assert results[0]["sources"][0]["begins"].startswith(f"{IDS[0]} {IDS[1]} ")


def test_a_stream_of_tokens_goes_on_after_what_it_holds_out(write, module):
    write("train.bin", IDS.astype("<u2").tobytes())
    data = module(
        "train.bin", 100, stream=True, tokenizer="byte", val_tokens=99, shuffle_buffer=0, batch_size=150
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
        assert stored(prepare(source, tokenizer="byte", **settings)) == [1, 2, 256, 3, 4, 256]
        assert prepare(source, tokenizer="byte", loss_on="answers", **settings)["scored_tokens"] == 4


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
