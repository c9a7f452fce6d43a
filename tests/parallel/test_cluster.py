"""A job trains on as many devices as it asks for, or is refused, whatever has started it."""

import os

import pytest
from lightning.pytorch import Trainer

from moe_lightning import UserError
from moe_lightning.training.fitting.setup import RunSetup
from moe_lightning.training.lightning.strategies import is_launched_externally
from moe_lightning.training.lightning.support import check_support
from tests.processes import Job
from tests.readers import summary

EIGHT = ["--trainer.accelerator=cpu", "--trainer.strategy=ddp", "--trainer.devices=8"]
ONE = ["--trainer.accelerator=cpu"]


def batch_script(tasks):
    """What sbatch sets for its script."""
    places = dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], "0")
    return {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "moe", "SLURM_NTASKS": str(tasks), **places}


def srun(tasks):
    return {**batch_script(tasks), "SLURM_STEP_ID": "0", "SLURM_NTASKS_PER_NODE": str(tasks)}


def torchrun(processes):
    return {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": str(processes), "RANK": "0", "LOCAL_RANK": "0"}


@pytest.fixture
def trainer_under(monkeypatch):
    def build(variables, flags):
        monkeypatch.setattr(os, "environ", {**os.environ, **variables})
        return RunSetup.from_argv(flags).build_trainer()

    return build


@pytest.mark.parametrize(
    "variables, is_started_outside",
    [
        (batch_script(1), False),
        (batch_script(8), False),
        (srun(1), False),
        (srun(8), True),
        (srun(1) | torchrun(8), True),
    ],
)
def test_eight_devices_are_eight_processes(trainer_under, variables, is_started_outside):
    trainer = trainer_under(variables, EIGHT)
    assert trainer.world_size == 8
    assert is_launched_externally(trainer.strategy) == is_started_outside


def test_one_device_trains_in_a_batch_script_with_several_tasks(trainer_under):
    assert trainer_under(batch_script(4), ONE).world_size == 1


@pytest.mark.parametrize(
    "variables, flags, said",
    [
        (srun(4), EIGHT, "srun has started 4 processes, and the settings ask for 8"),
        (srun(8), ONE, "srun has started 8 processes, and the settings ask for 1"),
        (torchrun(8), ONE, "torchrun has started 8 processes, and the settings ask for 1"),
        (srun(8) | {"SLURM_NTASKS_PER_NODE": "4"}, EIGHT, "ntasks-per-node=4"),
        (batch_script(16), [*EIGHT, "--trainer.num_nodes=2"], "Start it with srun"),
    ],
)
def test_another_number_of_processes_is_refused(trainer_under, variables, flags, said):
    with pytest.raises(UserError, match=said):
        trainer_under(variables, flags)


def test_ones_own_trainer_is_refused_where_lightning_would_train_on_one_of_its_devices(monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, **batch_script(1)})
    with pytest.raises(UserError, match="asks for 8 devices, and its launcher has started 1"):
        check_support(Trainer(accelerator="cpu", strategy="ddp", devices=8, barebones=True))


@pytest.mark.slow
def test_a_batch_script_without_srun_trains_on_all_its_tokens(small_flags, tmp_path):
    flags = [*small_flags, "--trainer.strategy=ddp"]
    result = summary(Job(tmp_path / "run", flags, 2, batch_script(1), by_lightning=True).finish())
    assert (result["processes"], result["tokens"]) == (2, 2 * 4 * 4 * 16)
