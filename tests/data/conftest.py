import json
import random
from pathlib import Path

import pytest

from moe_lightning.cli import run
from moe_lightning.data.readers.documents import read_source
from moe_lightning.data.sources.listing import list_files
from moe_lightning.data.sources.source import Source


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test has an empty cache, and writes its files by their bare names."""
    monkeypatch.setenv("MOE_LIGHTNING_CACHE", str(tmp_path / "cache"))
    (tmp_path / "files").mkdir()
    monkeypatch.chdir(tmp_path / "files")


@pytest.fixture
def write():
    """Save text, bytes, or a list of documents as JSON Lines, and return the file's name."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps({"text": text}) + "\n" for text in content)
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture
def read():
    """The documents of a source, without the empty ones."""

    def read(*paths, **settings):
        source = Source(paths, **settings)
        documents = []
        for piece in read_source(source, list_files(source), "reading"):
            if piece.starts_document:
                documents.append("")
            documents[-1] += piece.text
        return [text for text in documents if text]

    return read


@pytest.fixture
def pieces():
    def pieces(*paths, **settings):
        source = Source(paths, **settings)
        return list(read_source(source, list_files(source), "reading"))

    return pieces


@pytest.fixture
def prepare(capsys):
    def prepare(source, **settings):
        flags = [f"--data.{key}={value}" for key, value in {"source": source, **settings}.items()]
        run(["prepare", "--config=defaults", "--json", *flags])
        return json.loads(capsys.readouterr().out)

    return prepare


@pytest.fixture
def prose():
    def prose(words, seed=0):
        vocabulary = [
            "the",
            "router",
            "sends",
            "each",
            "token",
            "to",
            "an",
            "expert.",
            "Zoë",
            "naïve",
            "\n",
            "42,",
        ]
        return " ".join(random.Random(seed).choices(vocabulary, k=words))

    return prose


@pytest.fixture
def module():
    """A data module that is ready to use."""
    from moe_lightning.data.datamodule import CorpusDataModule

    def module(source, context=16, seed=0, stage="fit", given=None, **settings):
        data = CorpusDataModule(source=source, **settings)
        data.bind(context_length=context, seed=seed, tokenizer=given)
        data.prepare_data()
        data.setup(stage)
        return data

    return module


@pytest.fixture
def as_process():
    """Attach what the data module reads of a trainer that is one process of several."""
    from types import SimpleNamespace as Stub

    def as_process(data, rank, world_size):
        strategy = Stub(root_device=Stub(type="cpu"))
        data.trainer = Stub(global_rank=rank, world_size=world_size, strategy=strategy)
        return data

    return as_process
