"""What a release stored opens whole, and continues by the command that began it.

Each release's own code wrote the folder that is named after its commit. There, `sample/` is a working folder
whose unfinished jobs were stopped after step 3, and `expected/` holds what the same jobs gave without a stop.
Never write them again with later code.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from safetensors.torch import load_file

from moe_lightning import Architecture, CorpusDataModule, LanguageModelModule, MoEConfig, load
from tests.readers import contents, summary
from tests.release.reading import PLACEHOLDER, printed, relocate

HERE = Path(__file__).parent
FIRST = "c86e922"  # release 0.1.0
SECOND = "ec21df1"  # release 0.2.0
TOLERANCE = 1e-4  # processors round differently
HALF_FINISHED = [
    (FIRST, "stored"),
    (FIRST, "streamed"),
    (SECOND, "stored"),
    (SECOND, "streamed"),
    (SECOND, "chat"),
]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """`enter(release)` makes a copy of its sample the working folder, and returns the expected results.

    With `moved=True`, the paths in the files name a folder that is no longer there.
    """

    def enter_sample(release, moved=False):
        folder = tmp_path / "here"
        written_in = tmp_path / "origin" if moved else folder
        shutil.copytree(HERE / release / "sample", folder)
        relocate(folder, PLACEHOLDER, str(written_in))
        monkeypatch.chdir(folder)
        return json.loads((HERE / release / "expected/results.json").read_text())

    yield enter_sample
    assert not (tmp_path / "origin").exists()


def answer(*argv):
    return json.loads(printed(*argv, "--json"))


def close_to(expected):
    return pytest.approx(expected, abs=TOLERANCE)


def assert_weights(model, release, name):
    expected = load_file(HERE / release / f"expected/{name}.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=TOLERANCE)


def first_validation(run):
    """Call it before the run continues. A run that began again would have other seconds in it."""
    checkpoint = torch.load(run / "checkpoints/last.ckpt", weights_only=True)
    return checkpoint["training"]["history"][0]


def assert_kept(files):
    assert {path: path.read_bytes() for path in files} == files


def tiny_module(**settings):
    moe = MoEConfig(num_experts=4)
    arch = Architecture(d_model=4, n_layers=1, n_heads=1, context_length=8, d_ff=8, moe=moe)
    return LanguageModelModule(arch, **settings)


@pytest.mark.parametrize(
    "by_its_config, moved", [(False, False), (False, True), (True, True)], ids=["same", "moved", "by_config"]
)
@pytest.mark.parametrize("release, name", HALF_FINISHED)
def test_a_half_finished_run_continues(enter, release, name, by_its_config, moved):
    expected = enter(release, moved)
    run = Path("runs", name)
    before = first_validation(run)
    if by_its_config:
        printed("fit", f"--config={run}/config.yaml")
    else:
        printed("fit", f"--config={name}.yaml", f"--run_dir={run}")
    validations = summary(run)["history"]
    assert validations[0].items() >= before.items()
    assert [each["val_loss"] for each in validations] == close_to(expected[name])
    assert_weights(load(run)[0], release, name)


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("release, name", HALF_FINISHED)
def test_a_half_finished_run_is_validated_on_its_own_tokens(enter, release, name, moved):
    expected = enter(release, moved)
    assert answer("validate", f"runs/{name}")["val_loss"] == close_to(expected[name][0])


@pytest.mark.parametrize(
    "run", ["runs/stored", "runs/streamed", "runs/chat", "runs/finished", "runs/pruned", "trainer.ckpt"]
)
def test_a_run_opens_in_every_verb(enter, run):
    expected = enter(SECOND)["opened"][run]
    validation = answer("validate", run)
    assert validation["val_loss"] == close_to(expected["val_loss"])
    assert validation["val_tokens"] == expected["val_tokens"]
    assert printed("generate", run, "--prompt=1", "--max_new_tokens=6", "--temperature=0") == expected["text"]
    model, tokenizer = load(run)
    assert model(torch.tensor([tokenizer.encode("1")])).logits.isfinite().all()
    analysis = answer("analyze", run, "--knockout_tokens=0", "--output=analysis.html")
    assert analysis["val_loss"] == close_to(expected["val_loss"])
    assert analysis["val_tokens"] == expected["val_tokens"]


def test_a_finished_run_is_left_as_it_is(enter):
    enter(SECOND)
    files = contents(Path("runs/finished"))
    printed("fit", "--config=stored.yaml", "--run_dir=runs/finished", "--seed_everything=1")
    assert contents(Path("runs/finished")) == files


def test_a_pruned_run_trains_by_its_config(enter):
    expected = enter(SECOND)
    short = ["--trainer.max_steps=2", "--trainer.val_check_interval=2", "--trainer.accelerator=cpu"]
    printed("fit", "--config=runs/pruned/config.yaml", "--run_dir=tuned", *short)
    assert summary(Path("tuned"))["val_loss"] == close_to(expected["pruned"])


@pytest.mark.parametrize("moved", [False, True])
def test_a_half_finished_study_continues(enter, moved):
    expected = enter(FIRST, moved)
    (study,) = Path("runs").glob("compare-*")
    half_done = study / "arms/dense/seed-0"  # dense_total has not begun
    finished = contents(study / "arms/moe/seed-0")
    before = first_validation(half_done)
    results = answer("compare", "--config=stored.yaml", "--seeds=[0]", "--equal_time=false")
    assert list(Path("runs").glob("compare-*")) == [study]
    assert_kept(finished)
    assert summary(half_done)["history"][0].items() >= before.items()
    losses = {name: arm["val_losses"][0] for name, arm in results["arms"].items()}
    assert losses == close_to(expected["study"])


@pytest.mark.parametrize("moved", [False, True])
def test_a_study_that_stopped_at_equal_time_continues_on_its_clock(enter, moved):
    expected = enter(SECOND, moved)
    (study,) = Path("runs").glob("compare-*")
    half_done = study / "budgets/dense/steps-8/seed-0"
    finished = contents(study / "arms")
    before = first_validation(half_done)
    clock = json.loads((study / "clock.json").read_text())
    results = answer("compare", "--config=stored.yaml", "--seeds=[0]")
    assert list(Path("runs").glob("compare-*")) == [study]
    assert_kept(finished)
    assert summary(half_done)["history"][0].items() >= before.items()
    losses = {name: arm["val_losses"][0] for name, arm in results["arms"].items()}
    assert losses == close_to(expected["study"])
    moe = results["arms"]["moe"]
    assert moe["price"]["ratio"] == clock["prices"]["moe"]["ratio"]
    at_equal_time = {key: moe["at_equal_time"][key] for key in ("steps", "val_loss")}
    assert at_equal_time == close_to(expected["study_at_equal_time"])


@pytest.mark.slow
def test_a_half_finished_forecast_continues_after_a_move(enter):
    expected = enter(SECOND, moved=True)
    (forecast,) = Path("runs").glob("forecast-*")
    finished = contents(forecast / "ladder/moe/width-12") | contents(forecast / "ladder/dense/width-12")
    ladder = ["--config=ladder.yaml", "--widths=[4,8,12]", "--tokens=[96,192,384]"]
    results = answer("forecast", *ladder, "--budget=1e7", "--flops_per_second=1e9")
    assert list(Path("runs").glob("forecast-*")) == [forecast]
    assert_kept(finished)
    # The scaling rule now gives the runs of 192 tokens a smaller batch. The others are as they were.
    same = {run: loss for run, loss in expected["forecast"].items() if "tokens-192" not in run}
    assert {run: summary(forecast / run)["val_loss"] for run in same} == close_to(same)
    assert set(results["families"]) == {"moe", "dense"}


def test_finished_runs_are_compared(enter):
    expected = enter(SECOND)["study"]
    results = answer("compare", "--runs", "dense=runs/*/arms/dense/*", "moe=runs/*/arms/moe/*")
    losses = {name: arm["val_losses"] for name, arm in results["arms"].items()}
    assert losses == {"dense": [expected["dense"]], "moe": [expected["moe"]]}


def test_a_finished_run_is_compared_with_one_that_was_finished_later(enter):
    expected = enter(FIRST)["study"]
    (half_done,) = Path("runs").glob("*/arms/dense/seed-0")
    printed("fit", f"--config={half_done}/config.yaml")
    results = answer("compare", "--runs", f"dense={half_done}", "moe=runs/*/arms/moe/*")
    losses = {name: arm["val_losses"][0] for name, arm in results["arms"].items()}
    assert losses == close_to({"dense": expected["dense"], "moe": expected["moe"]})


def test_a_plain_trainers_checkpoint_without_its_place_in_the_data_continues(enter):
    enter(FIRST)
    Path("periodic.txt").write_text("abcdefgh" * 500)  # all windows are alike, so the place does not matter
    data = CorpusDataModule(source="periodic.txt", batch_size=2, val_tokens=32)
    data.bind(context_length=8, seed=0)
    module = tiny_module()
    trainer = Trainer(max_steps=6, accelerator="cpu", logger=False, use_distributed_sampler=False)
    trainer.fit(module, data, ckpt_path="trainer.ckpt")
    assert trainer.global_step == 6
    assert_weights(module.model, FIRST, "trainer")


@pytest.mark.parametrize("moved", [False, True])
def test_a_plain_trainers_checkpoint_continues(enter, moved):
    enter(SECOND, moved)
    data = CorpusDataModule(source="corpus.txt", batch_size=2, val_tokens=32)
    module = tiny_module(seed=0)
    trainer = Trainer(max_steps=6, accelerator="cpu", logger=False)
    trainer.fit(module, data, ckpt_path="trainer.ckpt")
    assert trainer.global_step == 6
    assert_weights(module.model, SECOND, "trainer")


def assert_holds(new, old):
    """Every figure of the old analysis is in the new one."""
    if isinstance(old, dict):
        for key in old.keys() - {"report", "format_version"}:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for new_item, old_item in zip(new, old, strict=True):
            assert_holds(new_item, old_item)
    elif isinstance(old, float):
        assert new == pytest.approx(old, abs=2e-3)
    elif isinstance(old, str):
        assert new == old.replace(PLACEHOLDER, str(Path.cwd()))
    else:
        assert new == old


@pytest.mark.parametrize("release, run", [(FIRST, "runs/stored"), (SECOND, "runs/finished")])
def test_an_analysis_is_replaced_by_one_with_all_of_its_figures(enter, release, run):
    enter(release)
    released = HERE / release / "expected/analysis.json"
    shutil.copy(released, run)
    found = answer("analyze", run, "--text=1 2", "--knockout_tokens=32")
    assert_holds(found, json.loads(released.read_text()))
