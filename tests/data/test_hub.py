"""The Hub's real clients, against a server on loopback that has one data set."""

import hashlib
import io
import json
import os
import random
import re
import socket
import threading
import time
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlparse

import pyarrow.parquet
import pytest

from moe_lightning.data.previews import Preview
from moe_lightning.data.sources import remote, retries
from moe_lightning.errors import SetupWarning, UserError

TEXTS = [random.Random(i).randbytes(500).hex() for i in range(300)]
SHA256 = hashlib.sha256(b"".join(text.encode() + b"\xff" for text in TEXTS)).hexdigest()
CARD = b"---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: train, path: train-*}\n---\n"
BLOCK, FAULTY = 20_000, 200_000  # a byte that lies well after the first rows, and before the footer


def parquet(texts):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), file, 20, compression="none")
    return file.getvalue()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in (*headers, ("Content-Length", len(body)), ("X-Repo-Commit", self.server.commit)):
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def entries(self, names):
        files = {name: data for name, data in self.server.files.items() if name in names}
        return [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]

    def send_file(self, data):
        hub, tag = self.server, [("ETag", hashlib.sha1(data).hexdigest())]
        if "range" not in self.headers:
            return self.answer(200, data, tag)
        first, last = map(int, re.findall(r"\d+", self.headers["range"]))
        if first <= FAULTY <= last and hub.failures:
            hub.failures -= 1
            return self.answer(503) if hub.failures % 12 < 6 else None  # or the connection just closes
        hub.served.append(first)
        return self.answer(206, data[first : last + 1], tag)

    def do_GET(self):
        path, files = unquote(urlparse(self.path).path), self.server.files
        if (asked := re.fullmatch(r"/datasets/o/n/resolve/\w+/(.*)", path)) and asked[1] in files:
            self.send_file(files[asked[1]])
        elif re.fullmatch(r"/api/datasets/o/n/tree/\w+/?", path):
            self.answer(200, self.entries(files))
        elif "/paths-info/" in path:
            body = self.rfile.read(int(self.headers["content-length"])).decode()
            self.answer(200, self.entries((json.loads if body[0] == "{" else parse_qs)(body)["paths"]))
        elif re.fullmatch(r"/api/datasets/o/n(/revision/\w+)?", path):
            self.answer(200, {"id": "o/n", "sha": self.server.commit})
        else:
            self.answer(404, headers=[("X-Error-Code", "EntryNotFound")])

    do_HEAD = do_POST = do_GET


@pytest.fixture
def hub(monkeypatch, tmp_path):
    import datasets
    import huggingface_hub

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {"README.md": CARD, "train-0.parquet": parquet(TEXTS)}
    server.commit, server.failures, server.served, server.pauses = "a" * 40, 0, [], []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url, resolve = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

    def loopback_only(host, *rest, **more):
        assert host == "127.0.0.1"
        return resolve(host, *rest, **more)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    cache = str(tmp_path / "hub")
    client = {
        "ENDPOINT": url,
        "HF_HUB_CACHE": cache,
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    client["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
    client["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = True
    library = {"HF_ENDPOINT": url, "HF_DATASETS_CACHE": cache, "HF_HUB_OFFLINE": False}
    library |= {"USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}  # these ask other hosts
    for module, settings in ((huggingface_hub.constants, client), (datasets.config, library)):
        for name, value in settings.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(time, "sleep", server.pauses.append)
    monkeypatch.setattr(remote, "BLOCK_BYTES", BLOCK)
    yield server
    server.shutdown(), server.server_close()
    huggingface_hub.HfFileSystem.clear_instance_cache()


@pytest.mark.parametrize("stream", [False, True])
def test_a_validation_split_is_used_and_a_test_split_is_not_read(stream, hub, module):
    parts = b"".join(b"  - {split: %s, path: %s-*}\n" % (name, name) for name in (b"validation", b"test"))
    hub.files["README.md"] = CARD.removesuffix(b"---\n") + parts + b"---\n"
    hub.files |= {"validation-0.parquet": parquet(["xyz"] * 9), "test-0.parquet": b"broken"}
    data = module("o/n", stream=stream, tokenizer="byte")
    assert data.validated_on == "the validation part of o/n"
    assert set(data.validation_windows().sources[0][:].tolist()) == {*b"xyz", 256}


def test_a_store_outlives_a_commit_to_other_files_and_the_network(hub, prepare):
    first = prepare("o/n")
    assert first["data_sha256"] == SHA256
    hub.commit, hub.files["README.md"], hub.served = "b" * 40, CARD + b"A typo less.", []
    assert prepare("o/n") == first and not hub.served
    hub.commit, hub.files["train-0.parquet"] = "c" * 40, parquet(TEXTS[::-1])
    changed = prepare("o/n")
    assert changed["data_sha256"] != SHA256
    hub.shutdown(), hub.server_close()
    assert prepare("o/n") == changed and not any(hub.pauses)


def test_a_build_outlasts_an_outage_and_says_so_only_while_it_waits(hub, prepare, caplog, monkeypatch):
    seconds_waited_after_notice = []

    def wait(seconds):
        if "Trying again" in caplog.text:
            seconds_waited_after_notice.append(seconds)

    monkeypatch.setattr(time, "sleep", wait)
    hub.failures = 60
    assert prepare("o/n")["data_sha256"] == SHA256
    assert sum(seconds_waited_after_notice) > 180

    caplog.clear()
    with warnings.catch_warnings(action="error", category=SetupWarning):
        assert prepare("o/n")["data_sha256"] == SHA256
    assert "Trying again" not in caplog.text


def test_a_stream_outlasts_them_too(hub, module):
    def batches():
        data = module("o/n", 4000, stream=True, tokenizer="byte", val_tokens=8, shuffle_buffer=0)
        loader = iter(data.train_dataloader())
        if expected:
            hub.failures = 60
        return [next(loader)["input_ids"].tolist() for _ in range(3)]

    expected = None
    expected = batches()
    assert batches() == expected and not hub.failures


def test_a_build_that_gives_up_keeps_what_it_fetched(hub, prepare, monkeypatch):
    monkeypatch.setattr(retries, "MAX_ATTEMPTS", 2)
    hub.failures = 10_000
    with pytest.raises(UserError, match=r"cannot read .*train-0\.parquet.*same command"):
        prepare("o/n")
    assert list(Path("../cache").glob("*/*.progress/*"))
    hub.failures = 0
    monkeypatch.setattr(
        "moe_lightning.data.store.corpus.preview_sources",
        lambda listed, use_cache: dict.fromkeys(listed, Preview()),
    )
    hub.served.clear()
    assert prepare("o/n")["data_sha256"] == SHA256
    assert min(hub.served) == FAULTY and not list(Path("../cache").glob("*/*.progress"))
