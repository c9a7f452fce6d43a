"""A command that names no config starts from the quickstart, and what has begun keeps what it began from."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from moe_lightning import UserError, cli, fit
from moe_lightning.config.optim import OptimConfig
from moe_lightning.errors import SetupWarning
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.study.design.request import read_request
from moe_lightning.study.design.resolving import StudyResolver
from moe_lightning.study.running.folder import open_study
from moe_lightning.training.fitting.setup import RunSetup
from tests.conftest import SMALL
from tests.readers import summary, weights
from tests.release.reading import printed

RELEASED = [pytest.param([], "defaults"), pytest.param(["--config=quickstart"], "characters")]


@pytest.fixture
def flags(small_corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [*SMALL, f"--data.source={small_corpus}"]


def settings(*argv):
    return RunSetup.for_training(read_arguments(list(argv))).config


def study_of(*argv):
    return open_study(StudyResolver(read_request(read_arguments(list(argv), studies=True))), "compare")


def test_it_is_the_quickstart_and_says_so_once(caplog):
    cli.NOTES.addHandler(caplog.handler)
    with caplog.at_level("INFO", logger="moe_lightning"):
        implied = printed("fit", "--print_config")
        named = printed("fit", "--config=quickstart", "--print_config")
    cli.NOTES.removeHandler(caplog.handler)
    assert implied == named and yaml.safe_load(implied)["model"]["optim"]["name"] == "muon"
    assert len({id(record) for record in caplog.records if "quickstart" in record.message}) == 1


def test_the_verbs_agree_on_the_same_flags(flags, small_corpus):
    run = fit(settings=dict(flag.removeprefix("--").split("=") for flag in flags))
    assert run.folder.name == "quickstart-0"
    described = json.loads(printed("describe", *flags, "--json"))
    prepared = json.loads(printed("prepare", f"--data.source={small_corpus}", "--json"))
    study, folder = study_of(*flags)
    assert described["total_parameters"] == run.summary["total_parameters"]
    assert prepared["vocab_size"] == run.summary["vocab_size"]
    assert study.arms[0].config.model.optim == run.record.config.model.optim
    assert folder.path.name.startswith("compare-quickstart-")


def test_a_users_file_and_init_from_get_nothing_of_the_quickstart(fit_small, tmp_path):
    (tmp_path / "mine.yaml").write_text("trainer: {max_steps: 3}")
    assert settings(f"--config={tmp_path / 'mine.yaml'}").model.optim == OptimConfig()
    tuned = settings(f"--init_from={fit_small('run', '--model.optim.lr=5e-5')}")
    assert tuned.model.optim == OptimConfig(lr=5e-5)
    assert (tuned.arch.d_model, tuned.arch.qk_norm) == (16, None)


def test_the_quickstarts_rates_go_with_its_optimiser():
    adamw = "--model.optim.name=adamw"
    assert settings(adamw) == settings("--config=quickstart", adamw)
    optim = settings(adamw).model.optim
    assert (optim.lr, optim.schedule) == (OptimConfig.lr, settings().model.optim.schedule)
    assert settings(adamw, "--model.optim.lr=0.02").model.optim.lr == 0.02
    assert settings("--config=characters", adamw).model.optim.lr == 0.03


def test_removing_the_default_balancer_does_not_leave_the_quickstarts_on():
    with pytest.raises(UserError, match=r"would do nothing.*bias"):
        settings("--model.balancers.load=null")
    assert settings("--model.balancers.load=null", "--model.balancers.bias=null").model.balancers == {}


@pytest.mark.parametrize("command, meant", RELEASED)
def test_a_run_continues_from_what_its_command_meant_when_it_began(flags, command, meant):
    printed("fit", f"--config={meant}", *flags, "--run_dir=old", "--trainer.max_steps=2")
    shutil.copytree("old", "by_its_config")
    printed("fit", "--config=by_its_config", "--trainer.max_steps=4")
    for _ in range(2):
        with pytest.warns(SetupWarning, match=meant):
            printed("fit", *command, *flags, "--run_dir=old")
    assert summary(Path("old"))["steps"] == 4
    torch.testing.assert_close(weights("old"), weights("by_its_config"), rtol=0, atol=0)


def test_a_run_of_todays_quickstart_continues_from_it(flags):
    flags += ["--model.optim.name=adamw", "--model.arch.moe=null", "--data.tokenizer=char", "--run_dir=run"]
    begun = settings(*flags)
    printed("fit", *flags)
    assert settings(*flags).model == settings(*flags, "--config=quickstart").model == begun.model


@pytest.mark.parametrize("command, meant", RELEASED)
def test_an_earlier_study_continues_by_its_folder_which_a_warning_names(flags, command, meant):
    old = f"--run_dir=runs/compare-{'quickstart' if command else 'run'}-0123abcd"
    begun, folder = study_of(f"--config={meant}", *flags, old)
    with folder.claimed(begun):
        pass
    with pytest.warns(SetupWarning, match=f"add --run_dir {folder.path}"):
        assert study_of(*command, *flags)[1].path != folder.path
    with pytest.warns(SetupWarning, match=meant):
        continued, _ = study_of(*command, *flags, old)
    assert [arm.config for arm in continued.arms] == [arm.config for arm in begun.arms]
