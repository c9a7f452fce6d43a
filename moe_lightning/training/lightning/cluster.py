"""Holds a job to the number of processes that it asks for, whatever has started it.

Lightning takes any job with SLURM_NTASKS for one that srun has started. Without srun, it would then train in
one process while counting on several, or wait for tasks that never come.
"""

import os
from typing import NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from moe_lightning.errors import UserError, require


class Launch(NamedTuple):
    launcher: str
    processes: int


def outside_launch() -> Launch | None:
    """The launcher that has started this process as one of several, if one has."""
    launch = None
    if TorchElasticEnvironment.detect():
        launch = Launch("torchrun", int(os.environ["WORLD_SIZE"]))
    elif SLURMEnvironment.detect() and "SLURM_STEP_ID" in os.environ:  # a batch script itself has no step
        launch = Launch("srun", int(os.environ["SLURM_NTASKS"]))
    return launch if launch and launch.processes > 1 else None


def is_alone_in_allocation() -> bool:
    """Whether this is the only process that SLURM has started, so that it must start the others itself."""
    return SLURMEnvironment.detect() and not TorchElasticEnvironment.detect() and outside_launch() is None


def check_launch(trainer: Trainer) -> None:
    """Refuse a launch that has not started the processes that the settings ask for."""
    asked = trainer.num_devices * trainer.num_nodes
    launch = outside_launch()
    if launch is not None and launch.processes != asked:
        raise UserError(
            f"{launch.launcher} has started {launch.processes} processes, and the settings ask for {asked}. "
            "Start one for each device, and set --trainer.devices to their number on each machine "
            "and --trainer.num_nodes to the number of machines"
        )
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if environment is not None:
        try:  # Lightning asks this only once the run has a folder
            environment.validate_settings(trainer.num_devices, trainer.num_nodes)
        except ValueError as error:
            raise UserError(str(error)) from None
    require(
        trainer.num_nodes == 1 or "NODE_RANK" in os.environ or not is_alone_in_allocation(),
        f"trainer.num_nodes is {trainer.num_nodes}, and SLURM has started this process alone. "
        "Start it with srun, with one task for each device, as scripts/slurm.sh does",
    )


def check_world_size(trainer: Trainer) -> None:
    """For any Trainer, such as one of the user's own in a batch script without srun."""
    asked = trainer.num_devices * trainer.num_nodes
    require(
        trainer.world_size >= asked,
        f"the Trainer asks for {asked} devices, and its launcher has started {trainer.world_size}. "
        "Start one task for each device, as with srun --ntasks-per-node",
    )
