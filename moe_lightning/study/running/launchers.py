"""Chooses the launcher of a study's runs, and the devices that it shares out."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from lightning.pytorch import Trainer

from moe_lightning.devices.cards import is_exclusive
from moe_lightning.errors import require
from moe_lightning.launch.launcher import LocalLauncher
from moe_lightning.launch.processes import make_slots
from moe_lightning.launch.slurm.launcher import SlurmLauncher
from moe_lightning.launch.slurm.queue import has_jobs
from moe_lightning.launch.worker import train
from moe_lightning.study.design.resolving import StudyResolver


def make_launcher(
    resolver: StudyResolver, parallel: int, folder: Path, scratch: Path
) -> LocalLauncher | SlurmLauncher:
    """`folder` is the study's."""
    settings = resolver.request.setup.config.trainer
    slurm = resolver.request.slurm
    jobs_folder = folder / "slurm"
    devices_per_run = max(trainer.num_devices for trainer in resolver.trainers)
    if slurm is not None:
        slurm = slurm.sized_for(resolver.configs, devices_per_run)
        return SlurmLauncher(train, slurm, jobs_folder, devices_per_run)

    require(
        not has_jobs(jobs_folder),
        f"{folder} has jobs in SLURM's queue. Add --launcher=slurm, or scancel them",
    )
    device_types = {trainer.strategy.root_device.type for trainer in resolver.trainers}
    require(
        parallel == 1 or "cuda" not in device_types or not is_exclusive(),
        "the GPU is in exclusive mode and admits one process, so runs cannot share it. Leave out --parallel",
    )
    gpus = []
    if device_types == {"cuda"} and not names_its_devices(settings.devices, resolver.trainers):
        gpus = visible_gpus()
    forks = device_types == {"cpu"} and sys.platform == "linux"
    return LocalLauncher(train, make_slots(gpus, devices_per_run, parallel), scratch, forks)


def names_its_devices(devices: object, trainers: Sequence[Trainer]) -> bool:
    """Whether the user chose particular GPUs, and not just their number. Those are not shared out."""
    if devices != "auto" and not str(devices).isdigit():
        return True
    return any(trainer.device_ids != list(range(trainer.num_devices)) for trainer in trainers)


def visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]
