"""A conversion that is killed, or that meets a full disk."""

import multiprocessing
import os
import re
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from moe_lightning import UserError, cli


@pytest.fixture(params=["prune", "export", "import"])
def command(request, fit_small, theirs, tmp_path):
    """One that writes the folder `out/new`."""
    new = str(tmp_path / "out/new")
    (tmp_path / "out").mkdir()
    if request.param == "import":
        theirs("llama").save_pretrained(tmp_path / "llama")
        return ["import", str(tmp_path / "llama"), new, "--tokenizer=byte"]
    run = str(fit_small("run"))
    if request.param == "export":
        return ["export", run, new]
    return ["prune", run, new, "--keep=3", "--tokens=64"]


@contextmanager
def file_size_limit(size):
    """A larger file meets an error in mid-write, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def run_until_killed_in_a_write(command):
    """The signal for a file that grows past the limit ends the process at once, as `kill -9` does."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with file_size_limit(10_000):
        cli.run(command)


def hidden_entries(folder):
    return list(Path(folder).rglob(".*"))


@pytest.mark.parametrize("exists", [False, True], ids=["new folder", "empty folder"])
def test_after_a_kill_the_same_command_works_and_clears_the_leftover(command, exists, tmp_path):
    if exists:
        os.mkdir(tmp_path / "out/new")
    process = multiprocessing.get_context("fork").Process(target=run_until_killed_in_a_write, args=[command])
    process.start()
    process.join(timeout=120)
    assert process.exitcode == -signal.SIGXFSZ
    assert hidden_entries(tmp_path / "out")

    cli.run(command)
    assert list((tmp_path / "out/new").glob("config.*"))
    assert hidden_entries(tmp_path / "out") == []


def test_a_full_disk_is_named_by_the_folder_and_leaves_nothing(command, tmp_path):
    with pytest.raises((UserError, OSError), match=re.escape(command[2])), file_size_limit(10_000):
        cli.run(command)
    assert list((tmp_path / "out").iterdir()) == []


def test_a_disk_that_fills_in_the_tokenizers_file_is_named_too(ours, as_run, tmp_path):
    run = as_run(ours(d_model=2, n_heads=1, n_layers=1, d_ff=2, moe=None, tie_embeddings=True))
    cli.run(["export", run, str(tmp_path / "whole")])
    weights = (tmp_path / "whole/model.safetensors").stat().st_size
    assert weights < (tmp_path / "whole/tokenizer.json").stat().st_size
    with pytest.raises(UserError, match=re.escape(str(tmp_path / "new"))), file_size_limit(weights):
        cli.run(["export", run, str(tmp_path / "new")])
