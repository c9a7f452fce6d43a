"""`fit --budget` turns a time into a number of steps."""

from itertools import accumulate

import pytest
import torch

from moe_lightning import UserError, fit
from moe_lightning.cli import run
from moe_lightning.runs.folder import RunFolder
from moe_lightning.training.fitting import budget
from tests.processes import Job
from tests.readers import summary, weights


@pytest.fixture
def flags(small_flags):
    return [flag for flag in small_flags if "max_steps" not in flag]


def test_the_slow_first_steps_of_a_trial_do_not_count():
    assert budget.steps_within(60, list(accumulate([5, 0.5, 0.5] + [0.25] * 3))) == 240
    assert budget.steps_within(60, list(accumulate([5] + [0.5] * 5 + [0.25] * 12))) == 240


def test_a_budget_becomes_steps_that_the_same_command_keeps(flags, tmp_path, monkeypatch):
    trials = []
    monkeypatch.setattr(budget, "SHORTEST_TRIAL", 0)
    monkeypatch.setattr(budget, "steps_within", lambda seconds, ends: trials.append(ends) or 7)
    argv = ["fit", *flags, "--trainer.accumulate_grad_batches=2"]
    for _ in range(2):
        run([*argv, f"--run_dir={tmp_path / 'timed'}", "--budget=0.001s"])
    assert [len(ends) for ends in trials] == [6]
    run([*argv, f"--run_dir={tmp_path / 'counted'}", "--trainer.max_steps=7"])
    torch.testing.assert_close(weights(tmp_path / "timed"), weights(tmp_path / "counted"), rtol=0, atol=0)
    assert RunFolder(tmp_path / "timed").read_record().budget_seconds == 0.001

    for more, message in [
        (["--budget=2s", f"--run_dir={tmp_path / 'timed'}"], "has begun with 7 steps"),
        (["--budget=90"], "not a time"),
        (["--budget=9s", "--trainer.max_steps=3"], "Drop one"),
    ]:
        with pytest.raises(UserError, match=message):
            run([*argv, *more])


def test_a_trial_never_starts_a_python_callers_program_again():
    with pytest.raises(UserError, match="torchrun"):
        fit("defaults", {"budget": "9s", "trainer.devices": 2, "trainer.accelerator": "cpu"})


@pytest.mark.slow
@pytest.mark.parametrize("strategy, by_lightning", [("ddp", True), ("expert_parallel", False)])
def test_several_processes_agree_on_the_steps(flags, tmp_path, strategy, by_lightning):
    flags = [*flags, "--budget=2s", f"--trainer.strategy={strategy}"]
    job = Job(tmp_path / "timed", flags, 2, by_lightning=by_lightning)
    record = RunFolder(job.finish()).read_record()
    assert (summary(job.folder)["steps"], record.budget_seconds) == (record.config.trainer.max_steps, 2)
    assert record.training.windows_per_step == 2 * record.config.data.batch_size
    assert job.output.count("timing a few steps") == 1
