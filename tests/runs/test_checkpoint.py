"""Stored formats. Each folder in `formats/` is from the release that introduced it: never remake one."""

import errno
import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from moe_lightning import UserError, load
from moe_lightning.cli import run
from tests.readers import summary

FORMATS = Path(__file__).parent / "formats"


@pytest.mark.parametrize("name", ["v1", "v1_sharded", "v2", "v3"])
def test_a_stored_run_gives_its_loss_and_trains_on(name, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(
        FORMATS / name, tmp_path / name
    )  # which turns the link to the shards into a folder
    monkeypatch.chdir(tmp_path)
    source = f"--data.source={FORMATS / 'corpus.txt'}"
    run(["validate", name, source, "--data.val_fraction=0.1", "--json"])
    assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(
        summary(folder)["val_loss"], abs=1e-5
    )
    alone = ["--trainer.strategy=auto", "--trainer.devices=1", "--data.batch_size=4"]
    run(["fit", f"--config={name}/config.yaml", f"--run_dir={name}", source, *alone, "--trainer.max_steps=3"])
    assert "from step 2" in capsys.readouterr().out
    assert [entry["step"] for entry in summary(folder)["history"]] == [2, 3]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda saved, marker: saved | {"tokenizer": Trap(str(marker))}, "more than tensors"),
        (lambda saved, marker: saved | {"format_version": 99}, "Upgrade"),
        (lambda saved, marker: saved["state_dict"], "not a moe_lightning checkpoint"),
    ],
)
def test_a_foreign_file_is_refused_and_nothing_in_it_runs(change, message, tmp_path):
    saved = torch.load(FORMATS / "v1/checkpoints/last.ckpt", weights_only=True)
    torch.save(change(saved, tmp_path / "marker"), tmp_path / "odd.ckpt")
    with pytest.raises(UserError, match=message):
        load(tmp_path / "odd.ckpt")
    assert not (tmp_path / "marker").exists()


def test_a_truncated_file_is_called_damaged(tmp_path):
    (tmp_path / "cut.ckpt").write_bytes((FORMATS / "v1/checkpoints/last.ckpt").read_bytes()[:5000])
    with pytest.raises(UserError, match="damaged"):
        load(tmp_path / "cut.ckpt")


def test_a_reader_leaves_the_optimisers_state_unread_and_a_continued_run_does_not(fit_small):
    last = fit_small("run") / "checkpoints/last.ckpt"
    data, moment = bytearray(last.read_bytes()), torch.load(last)["optimizer_state"]["head.weight/exp_avg"]
    data[data.index(moment.numpy().tobytes()) + 5] ^= 1
    last.write_bytes(data)
    assert load(last)[0].head.weight.isfinite().all()
    with pytest.raises(UserError, match="damaged"):
        fit_small("run", "--trainer.max_steps=5")


def test_a_checkpoint_that_may_not_be_read_is_not_called_damaged(monkeypatch):
    def refuse(path, *_):  # the tests may run as root, who can read anything
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))

    monkeypatch.setattr(zipfile, "ZipFile", refuse)
    with pytest.raises(UserError, match=r"last\.ckpt cannot be read: Permission denied$"):
        load(FORMATS / "v2")
