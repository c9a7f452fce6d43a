"""What release 0.1.0 stored is found again, and continues by the command that began it.

That release's code wrote `sample/`, a working folder whose jobs were stopped after step 3 of 6, and
`expected/`, which holds what the same jobs gave without a stop. Never write them again with later code.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from safetensors.torch import load_file

from moe_lightning import Architecture, CorpusDataModule, LanguageModelModule, MoEConfig, load
from moe_lightning.errors import SetupWarning
from tests.readers import contents, summary
from tests.release.reading import PLACEHOLDER, printed, relocate

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected/results.json").read_text())
TOLERANCE = 1e-4  # processors round differently


@pytest.fixture(autouse=True)
def sample(tmp_path, monkeypatch):
    shutil.copytree(HERE / "sample", tmp_path, dirs_exist_ok=True)
    relocate(tmp_path, PLACEHOLDER, str(tmp_path))
    monkeypatch.chdir(tmp_path)


def assert_weights(model, name):
    expected = load_file(HERE / f"expected/{name}.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=TOLERANCE)


def history(run):
    return torch.load(run / "checkpoints/last.ckpt", weights_only=True)["training"]["history"]


@pytest.mark.parametrize("by_its_config, was_sent", [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("name", ["stored", "streamed"])
def test_a_half_finished_run_continues(name, by_its_config, was_sent, tmp_path):
    if was_sent:
        relocate(tmp_path / "runs" / name, str(tmp_path), str(tmp_path / "origin"))
    run = Path("runs", name)
    (before,) = history(run)
    flags = (
        [f"--config={run}/config.yaml"] if by_its_config else [f"--config={name}.yaml", f"--run_dir={run}"]
    )
    printed("fit", *flags)
    validations = summary(run)["history"]
    assert validations[0].items() >= before.items()  # a run that began again would have other seconds
    assert [each["val_loss"] for each in validations] == pytest.approx(EXPECTED[name], abs=TOLERANCE)
    assert_weights(load(run)[0], name)
    assert not (tmp_path / "origin").exists()


def test_a_half_finished_study_continues():
    (study,) = Path("runs").glob("compare-*")
    finished, half_done = study / "arms/moe/seed-0", study / "arms/dense/seed-0"  # and dense_total is missing
    files, (before,) = contents(finished), history(half_done)
    results = json.loads(
        printed("compare", "--config=stored.yaml", "--seeds=[0]", "--equal_time=false", "--json")
    )
    assert list(Path("runs").glob("compare-*")) == [study]
    assert contents(finished) == files
    assert summary(half_done)["history"][0].items() >= before.items()
    losses = {name: arm["val_losses"][0] for name, arm in results["arms"].items()}
    assert losses == pytest.approx(EXPECTED["study"], abs=TOLERANCE)


def test_a_study_continues_on_the_clock_that_it_began_with():
    (study,) = Path("runs").glob("compare-*")
    manifest = json.loads((study / "study.json").read_text())
    (study / "study.json").write_text(json.dumps(manifest | {"equal_time": True}))
    slow = summary(study / "arms/moe/seed-0") | {"train_seconds": 3.0}
    (study / "arms/moe/seed-0/summary.json").write_text(json.dumps(slow))
    printed("fit", f"--config={study}/arms/dense/seed-0/config.yaml")
    quick = summary(study / "arms/dense/seed-0") | {"train_seconds": 2.0}
    (study / "arms/dense/seed-0/summary.json").write_text(json.dumps(quick))
    flags = "--config=stored.yaml", "--seeds=[0]", f"--run_dir={study}", "--parallel=2", "--json"
    with pytest.warns(SetupWarning, match="one at a time"):
        results = json.loads(printed("compare", *flags))
    assert summary(study / "equal_time/moe/seed-0")["steps"] == 6 * 3.0 / 2.0
    assert results["clock"] == "whole runs" and not (study / "clock.json").exists()
    assert json.loads((study / "study.json").read_text())["format_version"] == 1
    assert any("several versions of moe-lightning: 0.1.0 and" in each for each in results["decisive_caveats"])


def test_a_plain_trainers_checkpoint_continues():
    # Every window of this text is alike, since the release did not keep a plain Trainer's place in the data.
    Path("periodic.txt").write_text("abcdefgh" * 500)
    data = CorpusDataModule(source="periodic.txt", batch_size=2, val_tokens=32)
    data.bind(context_length=8, seed=0)
    moe = MoEConfig(num_experts=4)
    module = LanguageModelModule(
        Architecture(d_model=4, n_layers=1, n_heads=1, context_length=8, d_ff=8, moe=moe)
    )
    trainer = Trainer(max_steps=6, accelerator="cpu", logger=False, use_distributed_sampler=False)
    trainer.fit(module, data, ckpt_path="trainer.ckpt")
    assert trainer.global_step == 6
    assert_weights(module.model, "trainer")


def test_an_analysis_is_replaced_by_one_with_all_of_its_figures():
    shutil.copy(HERE / "expected/analysis.json", "runs/stored")
    released = json.loads(Path("runs/stored/analysis.json").read_text())
    found = json.loads(printed("analyze", "runs/stored", "--json", "--text=1 2", "--knockout_tokens=32"))

    def assert_holds(new, old):
        if isinstance(old, dict):
            for key in old.keys() - {"report"}:
                assert_holds(new[key], old[key])
        elif isinstance(old, list):
            for pair in zip(new, old, strict=True):
                assert_holds(*pair)
        elif isinstance(old, float):
            assert new == pytest.approx(old, abs=2e-3)
        else:
            assert new == (old.replace(PLACEHOLDER, os.getcwd()) if isinstance(old, str) else old)

    assert_holds(found, released)
