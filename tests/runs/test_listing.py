"""The verb `runs`."""

import functools
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import ANY

import pytest

from moe_lightning import cli
from moe_lightning.commands.runs import shown_value
from moe_lightning.errors import UserError
from moe_lightning.runs.flat_settings import differing_settings
from moe_lightning.runs.folder import OUT_OF_TIME, RunFolder
from tests.callbacks import use

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def trained(small_flags, tmp_path_factory):
    """`base` is on characters. `bytes` reads the same text in bytes, and `wild` diverges."""
    folder = tmp_path_factory.mktemp("trained")
    flags = [
        "fit",
        *small_flags,
        "--monitor.probe_tokens=0",
        "--data.val_tokens=100000",
        "--data.val_fraction=0.02",
    ]
    cli.run([*flags, f"--run_dir={folder / 'base'}"])
    cli.run([*flags, f"--run_dir={folder / 'bytes'}", "--data.tokenizer=byte"])
    with pytest.raises(UserError, match="not finite"):
        cli.run(
            [
                *flags,
                f"--run_dir={folder / 'wild'}",
                use("Poison", step=2),
                "--checkpoint.every_n_train_steps=1",
            ]
        )
    return folder


@pytest.fixture
def copy(trained, tmp_path, monkeypatch):
    """Puts a copy of a run into runs/, with changes to its record and to its summary's figures."""
    monkeypatch.chdir(tmp_path)

    def copy_run(name, record=None, of="base", **figures):
        folder = RunFolder(shutil.copytree(trained / of, Path("runs", name)))
        values = json.loads(folder.record.read_text())
        for key, value in (record or {}).items():
            *sections, last = key.split(".")
            functools.reduce(dict.get, sections, values)[last] = value
        folder.record.write_text(json.dumps(values))
        if figures:
            folder.write_summary(folder.read_summary() | figures)
        return folder

    return copy_run


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        capsys.readouterr()
        cli.run(["runs", *map(str, arguments)])
        return capsys.readouterr().out

    return run


@pytest.fixture
def listed(printed):
    def by_folder(root="runs"):
        runs = json.loads(printed(root, "--json"))["runs"]
        return {Path(run["folder"]).relative_to(root).as_posix(): run for run in runs}

    return by_folder


def test_runs_are_ranked_only_among_those_that_compare(copy, listed, printed):
    copy("a", {"config.model.optim.lr": 0.01}, val_loss=2.5)
    copy("study/arms/b/seed-0", {"config.model.optim.lr": 0.02}, val_loss=2.0)
    copy("tie", {"config.model.optim.lr": 0.02}, val_loss=2.0)
    copy("easier", {"scoring.val_sha256": "other", "scoring.text_sha256": "other"}, val_loss=0.1)
    copy("cut", val_loss=0.2, stopped=OUT_OF_TIME)
    runs = listed()
    ranks = [(name, run["rank"]) for name, run in runs.items()]
    assert ranks == [("study/arms/b/seed-0", 1), ("tie", 1), ("a", 3), ("cut", None), ("easier", None)]
    assert (runs["a"]["differs"], runs["a"]["val_loss"]) == ({"model.optim.lr": 0.01}, 2.5)
    assert (runs["a"]["unit"], runs["a"]["tokens"]) == ("nats per token", 4 * 4 * 16)
    rows = [line.split() for line in printed().splitlines()]
    assert ["3", "runs/a", "finished", "4", "2.5000", ANY, "0.01"] in rows


def test_between_tokenizers_the_rank_goes_by_bits_per_byte(copy, listed):
    copy("characters", val_loss=1.0, val_bits_per_byte=3.0)
    copy("bytes", of="bytes", val_loss=4.0, val_bits_per_byte=2.0)
    runs = listed()
    assert [(name, run["rank"], run["unit"]) for name, run in runs.items()] == [
        ("bytes", 1, "bits per byte"),
        ("characters", 2, "bits per byte"),
    ]
    assert runs["bytes"]["differs"]["data.tokenizer"] == "byte"


def test_each_run_has_its_state_and_a_broken_one_hides_no_other(copy, listed, printed):
    copy("finished")
    shutil.rmtree(copy("tidied").checkpoints)
    copy("killed").summary.unlink()
    copy("wild", of="wild")
    training = copy("training")
    training.summary.unlink()
    cut = copy("cut")
    cut.last.write_bytes(cut.last.read_bytes()[:5000])
    copy("no record").record.write_text("{")
    copy("odd record", {"config.model.arch": 3})
    copy("no summary").summary.write_text("[]")
    copy("odd summary", val_loss="low")
    copy("later", {"format_version": 99})
    cli.run(["prune", "runs/finished", "runs/pruned", "--keep=3", "--tokens=64"])
    Path("runs/loop").symlink_to(".")
    Path("runs/other/checkpoints").mkdir(parents=True)
    Path("runs/other/config.yaml").write_text("of: another program")
    with training.locked():
        runs = listed()
    assert {name: run["state"] for name, run in runs.items()} == {
        **dict.fromkeys(["finished", "tidied"], "finished"),
        **dict.fromkeys(["cut", "no record", "odd record", "no summary", "odd summary"], "damaged"),
        "killed": "stopped",
        "wild": "diverged",
        "training": "under way",
        "later": "unreadable",
        "pruned": "derived",
    }
    assert [name for name, run in runs.items() if run["rank"]] == ["finished", "tidied"]
    assert (runs["killed"]["steps"], runs["killed"]["val_loss"]) == (4, None)
    assert runs["killed"]["history"] == runs["finished"]["history"]
    text = printed()
    assert "not finite at step" in text and "prune made it from" in text and "Upgrade" in text


def test_a_diverged_run_that_goes_on_is_no_longer_called_so(copy, listed):
    copy("wild", of="wild")
    cli.run(["fit", "--config=runs/wild", "--trainer.callbacks=[]", "--model.optim.lr=0.001"])
    assert listed()["wild"]["state"] == "finished" and not RunFolder("runs/wild").diverged.exists()
    assert "model.optim.lr was 0.003 and is now 0.001" in listed()["wild"]["notes"][0]


def test_an_edited_text_and_a_leak_are_pointed_out(copy, listed):
    copy("a")
    copy("b", {"training.data_sha256": "edited"})
    copy("c", {"scoring.val_overlap": 0.3})
    assert listed()["c"]["notes"] == ["30.0% of the validation text is also trained on"]
    assert listed()["b"]["notes"] == ["it has the data settings of runs/a, but trained on other text"]


def test_the_runs_of_earlier_releases_and_of_your_own_trainer_are_listed(listed, tmp_path):
    sample = TESTS / "release/ec21df1/sample"
    runs = listed(sample / "runs")
    assert len(runs) == len(list(sample.glob("runs/**/config.yaml")))
    states = {name: runs[name]["state"] for name in ("finished", "stored", "streamed", "pruned")}
    assert states == {"finished": "finished", "stored": "stopped", "streamed": "stopped", "pruned": "derived"}
    assert runs["compare-stored-73013810/arms/moe/seed-0"]["rank"]
    for older in (TESTS / "release/c86e922/sample/runs", TESTS / "runs/formats"):
        assert {run["state"] for run in listed(older).values()} <= {"finished", "stopped"}
    (tmp_path / "own/checkpoints").mkdir(parents=True)
    shutil.copy(sample / "trainer.ckpt", tmp_path / "own/checkpoints/last.ckpt")
    assert listed(tmp_path)["own"]["state"] == "own Trainer"


def test_beside_a_dense_run_an_moe_shows_its_experts():
    assert shown_value({"num_experts": 8, "top_k": 2, "d_expert": None}) == "{num_experts: 8, top_k: 2, ...}"


def test_a_dense_run_differs_in_one_setting_and_not_in_all_of_the_moes():
    def settings(moe, **balancers):
        return {"model": {"arch": {"moe": moe}, "balancers": balancers}}

    two = {"top_k": 2, "num_experts": 8}
    one = {"top_k": 1, "num_experts": 8}
    assert differing_settings([settings(None), settings(two), settings(one, z="ZLoss")]) == [
        {"model.arch.moe": None, "model.balancers.z": None},
        {"model.arch.moe": two, "model.arch.moe.top_k": 2, "model.balancers.z": None},
        {"model.arch.moe": one, "model.arch.moe.top_k": 1, "model.balancers.z": "ZLoss"},
    ]


def test_names_and_settings_stay_text(copy, printed):
    copy("[bold]a\x1b[2J\nb", {"config.data.text_field": "[red]\x1b]0;title\x07"})
    copy("plain")
    text = printed()
    assert "runs/[bold]a\\x1b[2J\\nb" in text and "[red]\\x1b]0;title\\x07" in text and "\x1b" not in text


def test_listing_runs_nothing_that_a_checkpoint_names(copy, listed):
    class Call:
        def __reduce__(self):
            return os.mkdir, ("called",)

    folder = copy("a")
    folder.summary.unlink()
    with zipfile.ZipFile(folder.last, "w") as archive:
        archive.writestr("last/data.pkl", pickle.dumps(Call(), protocol=2))
    assert listed()["a"]["state"] == "damaged" and not Path("called").exists()


def test_no_runs_is_an_answer_and_no_folder_a_mistake(printed, tmp_path):
    assert json.loads(printed(tmp_path, "--json")) == {"runs": []}
    with pytest.raises(UserError, match="there is no folder"):
        printed(tmp_path / "missing")


@pytest.mark.slow
def test_it_imports_neither_torch_nor_lightning():
    command = [sys.executable, "-X", "importtime", "-m", "moe_lightning", "runs", TESTS / "release"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=TESTS.parent)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "stopped" in done.stdout and "moe_lightning.runs.listing" in imported
    assert not imported & {"torch", "lightning", "scipy", "matplotlib"}
