import shutil
from pathlib import Path

import pytest

from moe_lightning.data.tokenize.encoding import Encoder


@pytest.mark.parametrize(("stop", "torn", "repeated"), [(KeyboardInterrupt, 0, 0), (RuntimeError, 999, 1)])
def test_an_interrupted_build_goes_on_within_a_file(stop, torn, repeated, write, prepare, prose, monkeypatch):
    write("a.txt", prose(30_000) * 8)
    encode, calls, limit = Encoder.encode, [], None

    def counted(self, batch):
        if len(calls) == limit:
            raise stop
        calls.append(len(batch))
        return encode(self, batch)

    def build():
        calls.clear()
        store = Path(prepare("a.txt", tokenizer="bpe", bpe_vocab_size=270)["sources"][0]["store"])
        files = {file.name: file.read_bytes() for file in store.iterdir()}
        shutil.rmtree(store)
        return files, len(calls)

    monkeypatch.setattr(Encoder, "encode", counted)
    whole, batches = build()
    limit = 2
    with pytest.raises(stop):
        build()
    (journal,) = Path("../cache").glob("*/*.progress/*")
    journal.write_bytes(journal.read_bytes()[: -torn or None])  # as a kill leaves it
    limit = None
    assert build() == (whole, batches - 2 + repeated)
    assert not journal.parent.exists()
