"""A run folder stands for itself wherever it lies, and its data is found if that has moved along."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from moe_lightning import UserError, load, save
from moe_lightning.errors import SetupWarning
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.moving import moved_config
from tests.callbacks import use
from tests.conftest import SMALL, TEXT
from tests.readers import contents, summary, weights
from tests.release.reading import printed

FLAGS = [*SMALL, "--model.optim.schedule=constant", "--model.optim.warmup_steps=0", "--trainer.max_steps=2"]
MORE = "--trainer.max_steps=4"
STREAM = ["--data.stream=true", "--data.tokenizer=byte"]
MIX = "--data.source={data/a.txt: 3, b: {weight: 1, source: data/b*.txt, val_source: data/c.txt}}"
DATA = {
    "mixed": [MIX],
    "streamed": ["--data.source=[data/a.txt, data/b.txt]", "--data.val_source=data/c.txt", *STREAM],
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project/data").mkdir(parents=True)
    for name, text in {"a": TEXT, "b": TEXT.upper(), "c": TEXT[::-1]}.items():
        (tmp_path / f"project/data/{name}.txt").write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def fit(run, *flags):
    printed("fit", "--config=defaults", *FLAGS, "--data.source=data/a.txt", f"--run_dir={run}", *flags)
    return Path(run).absolute()


def assert_continued(run, whole):
    assert [each["step"] for each in summary(run)["history"]] == [2, 4]
    torch.testing.assert_close(weights(run), whole, rtol=0, atol=0)


def test_a_copy_continues_and_nothing_is_written_into_the_original():
    keeps = "{class_path: ModelCheckpoint, init_args: {dirpath: run/kept}}"
    logs = f"{{class_path: CSVLogger, init_args: {{save_dir: {Path('run/csv').absolute()}}}}}"
    run = fit("run", f"--trainer.callbacks=[{keeps}]", f"--trainer.logger={logs}")
    before = contents(run)
    for name, config in (("copy", "copy/config.yaml"), ("elsewhere/copy", "elsewhere/copy")):
        copy = shutil.copytree(run, Path(name))
        assert "has finished" in printed("fit", f"--config={config}")
        printed("fit", f"--config={config}", MORE)
        assert [each["step"] for each in summary(copy)["history"]] == [2, 4]
        assert list(copy.glob("kept/*step=4*")) and (copy / "csv/lightning_logs/version_1").exists()
    assert contents(run) == before


@pytest.mark.parametrize("data", DATA)
def test_a_run_moves_with_its_data(data, project, tmp_path, monkeypatch):
    whole = weights(fit("whole", *DATA[data], MORE))
    loss = summary(fit("runs/run", *DATA[data]))["val_loss"]
    monkeypatch.chdir(tmp_path)
    moved = project.rename(tmp_path / "sent [1]")
    shutil.copytree(moved / "runs/run", moved / "runs/again")
    scored = json.loads(printed("validate", str(moved / "runs/run"), "--json"))
    assert scored["val_loss"] == pytest.approx(loss)
    printed("fit", f"--config={moved}/runs/run", MORE)
    assert_continued(moved / "runs/run", whole)
    monkeypatch.chdir(moved)
    assert_continued(fit("runs/again", *DATA[data], MORE), whole)  # by the command that began it
    assert not project.exists()


@pytest.mark.parametrize("stream", [[], STREAM], ids=["stored", "streamed"])
def test_a_mix_moves_without_its_run_if_it_is_named_and_the_same(stream, project):
    def mix(folder):
        return f"--data.source={{{project / folder}/a.txt: 3, {project / folder}/b.txt: 1}}"

    whole, run = weights(fit("whole", mix("data"), *stream, MORE)), fit("run", mix("data"), *stream)
    before = contents(run)
    shutil.copytree("data", "other"), Path("data").rename("moved")
    Path("other/b.txt").write_text(TEXT.upper().replace("FOX", "DOG"))
    with pytest.raises(UserError, match=r"data\.source"):
        fit("run", mix("other"), *stream, MORE)
    assert contents(run) == before
    assert_continued(fit("run", mix("moved"), *stream, MORE), whole)


def test_runs_that_start_from_others_move_with_them(project, tmp_path, monkeypatch):
    save(*load(fit("first")), "saved")
    fit("tuned", "--init_from=first")
    fit("forked", "--ckpt_path=first/checkpoints/last.ckpt", "--trainer.max_steps=3")
    monkeypatch.chdir(tmp_path)
    moved = project.rename(tmp_path / "moved")
    printed("fit", "--config=moved/saved", *FLAGS, "--data.source=moved/data/a.txt", "--run_dir=new")
    printed("fit", "--config=moved/tuned", "--run_dir=anew")
    torch.testing.assert_close(weights("anew"), weights(moved / "tuned"), rtol=0, atol=0)
    assert "from step 3" in printed("fit", "--config=moved/forked", MORE)


def test_a_run_that_has_no_checkpoint_yet_starts_again_where_it_lies():
    with pytest.raises(UserError, match="not finite"):
        fit("run", use("Poison", step=1))
    Path("run").rename("moved")
    printed("fit", "--config=moved", "--trainer.callbacks=[]")
    assert Checkpoint("moved").step == 2 and not Path("run").exists()


def test_a_config_taken_out_of_its_run_names_no_folder_until_it_is_edited(project):
    def run_dir(text):
        Path("mine.yaml").write_text(text)
        return yaml.safe_load(printed("fit", "--config=mine.yaml", "--print_config"))["run_dir"]

    text = (fit("run") / "config.yaml").read_text()
    assert run_dir(text) is None
    assert run_dir(text.replace("run_dir: null", "run_dir: new")) == "new"

    # Earlier releases wrote the folder into the file, and release 0.2.0 into a comment too.
    header = "# moe_lightning run, format version 1\n"
    comment = f'# written in "{project}/run"\n'
    text = text.replace("run_dir: null", f"run_dir: {project}/run")
    assert run_dir(header + comment + text) is None
    assert run_dir(header + comment + text.replace(f"{project}/run", f"{project}/new")) == f"{project}/new"
    with pytest.warns(SetupWarning, match="run_dir is left out"):
        assert run_dir(header + text) is None


@pytest.mark.parametrize(
    "source, follows",
    [("data/a.txt", True), ("data/*.txt", True), ("data/c.txt", False), ("*.txt", False), (".", False)],
)
def test_where_both_exist_a_copy_takes_its_own_data_unless_any_folder_would_match(project, source, follows):
    Path("loose.txt").touch()
    copy = shutil.copytree(project, project.with_name("copy"))
    (copy / "data/c.txt").unlink()
    config = moved_config({"data": {"source": str(project / source)}}, f"{project}/run", copy / "run")
    assert config["data"]["source"] == str((copy if follows else project) / source)
