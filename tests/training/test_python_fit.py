"""`moe_lightning.fit`, as a script or a notebook calls it."""

import os
import signal
import sys
import warnings

import pytest
import torch

from moe_lightning import Router, UserError, fit
from tests.conftest import SMALL
from tests.readers import weights


@pytest.fixture
def settings(small_corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    given = dict(flag.removeprefix("--").split("=") for flag in SMALL)
    return given | {"data.source": small_corpus, "trainer.max_steps": 4}


def surroundings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    return handlers, list(warnings.filters), warnings.showwarning, os.environ.get("PL_GLOBAL_SEED")


def test_it_trains_what_the_command_trains_and_leaves_the_caller_alone(settings, fit_small):
    before = surroundings()
    run = fit("characters", settings)
    assert surroundings() == before
    assert run.folder.name == "characters-0" and run.summary["steps"] == 4
    by_command = fit_small("by_command", "--config=characters")
    torch.testing.assert_close(weights(run.folder), weights(by_command), rtol=0, atol=0)
    assert fit(run.folder).summary["val_loss"] == run.summary["val_loss"]
    assert fit(run.folder, {"trainer.max_steps": 5}).summary["steps"] == 5


def test_a_class_of_a_notebook_trains(settings, monkeypatch):
    def select(self, scores, token_ids):
        return torch.zeros_like(Router.select(self, scores, token_ids)) + torch.arange(2)

    first_two = type("FirstTwo", (Router,), {"select": select, "__module__": "__main__"})
    settings["model.arch.moe.router.class_path"] = first_two
    with pytest.raises(UserError, match="FirstTwo cannot be found again"):
        fit("defaults", settings)
    monkeypatch.setattr(sys.modules["__main__"], "FirstTwo", first_two, raising=False)
    assert fit("defaults", settings).summary["expert_usage"][0] == [0.5, 0.5, 0, 0]


@pytest.mark.parametrize(
    "wrong, said",
    [
        ({"trainer.max_stepz": 3}, "trainer.max_steps"),
        ({"max_steps": 3}, "trainer.max_steps"),
        ({"trainer.callbacks": [object()]}, "cannot hold"),
        ({"trainer.devices": 2}, "moe-lightning fit"),
        (
            {
                "trainer.callbacks": {
                    "class_path": "tests.callbacks.Signal",
                    "name": "SIGTERM",
                    "step": 2,
                    "group": False,
                }
            },
            "step 2",
        ),
    ],
)
def test_it_raises_and_never_exits(settings, wrong, said):
    before = surroundings()
    with pytest.raises(UserError, match=said):
        fit("defaults", settings | wrong)
    assert surroundings() == before
