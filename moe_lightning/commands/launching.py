"""Where planned runs train: the flags that choose it, and what each run's process does."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer

from moe_lightning.commands import fit
from moe_lightning.commands.output import hush_libraries
from moe_lightning.commands.parsing import Parser
from moe_lightning.commands.settings import Settings
from moe_lightning.errors import UserError, require
from moe_lightning.launch.planned import DIVERGED, MACHINES, read_machines
from moe_lightning.launch.processes import make_slots
from moe_lightning.launch.provenance import describe_machine
from moe_lightning.launch.runner import LocalLauncher
from moe_lightning.launch.slurm import SlurmConfig, SlurmLauncher, has_jobs
from moe_lightning.launch.turns import Timing
from moe_lightning.runs.atomic import write_text
from moe_lightning.runs.folder import RunFolder
from moe_lightning.training.callbacks.checkpoints import Diverged

ENTRY = f"{__name__}:train"


def add_launcher_flags(parser: Parser) -> None:
    parser.add_argument(
        "--launcher", type=Literal["local", "slurm"], default="local", help="slurm: each run is a job."
    )
    parser.add_class_arguments(SlurmConfig, "slurm", instantiate=False)
    parser.add_argument(
        "--timed_at_once",
        type=int,
        default=Timing.at_once,
        help="Models in memory together while their steps are timed in turns. 1: one after another.",
    )


def timing_of(base: Settings) -> Timing:
    require(base.config.timed_at_once >= 1, "timed_at_once must be at least 1")
    return Timing(at_once=base.config.timed_at_once)


def planning_trainer(settings: Settings) -> Trainer:
    """A Trainer that has the run's number of processes. A login node need not have its devices."""
    if settings.config.launcher == "local":
        return settings.build_trainer()
    trainer = settings.values["trainer"]
    require(
        str(trainer["devices"]).isdigit() or trainer["devices"] == trainer["strategy"] == "auto",
        "with --launcher=slurm, trainer.devices must be the number of devices of one run",
    )
    return settings.build_trainer(accelerator="cpu")


def make_launcher(
    base: Settings, trainers: Sequence[Trainer], parallel: int, folder: Path, scratch: Path
) -> LocalLauncher | SlurmLauncher:
    """`trainers` are from `planning_trainer`, one for each kind of run. `folder` is the study's."""
    flags = {word.partition("=")[0].partition(".")[0] for word in base.arguments.rest}
    per_run = max(trainer.num_devices for trainer in trainers)
    if base.config.launcher == "slurm":
        require("--parallel" not in flags, "--parallel is for one machine. Use --slurm.at_once")
        asked: dict[str, Any] = dict(base.config.slurm.items(nested=False))
        if asked["gpus"] is None and base.values["trainer"]["accelerator"] in ("cuda", "gpu"):
            asked["gpus"] = per_run
        return SlurmLauncher(ENTRY, SlurmConfig(**asked), folder / "slurm", per_run)
    require("--slurm" not in flags, "the --slurm.* flags need --launcher=slurm")
    require(
        not has_jobs(folder / "slurm"),
        f"{folder} has jobs in SLURM's queue. Add --launcher=slurm, or scancel them",
    )
    devices = {trainer.strategy.root_device.type for trainer in trainers}
    gpus: list[str] = []
    chosen = str(base.values["trainer"]["devices"])
    counted = all(each.device_ids == list(range(each.num_devices)) for each in trainers)
    if devices == {"cuda"} and counted and (chosen == "auto" or chosen.isdigit()):  # not named one by one
        count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    forks = devices == {"cpu"} and sys.platform == "linux"
    return LocalLauncher(ENTRY, make_slots(gpus, per_run, parallel), scratch, forks)


def train(argv: list[str], folder: Path) -> None:
    """One run, in a process of its own."""
    hush_libraries()
    machine, earlier = describe_machine(torch.get_num_threads()), read_machines(folder)
    if machine not in earlier:
        write_text(folder / MACHINES, json.dumps([*earlier, machine], indent=1) + "\n")
    try:
        fit.main(argv)
        run = RunFolder(folder)
        if reason := run.read_summary().get("stopped"):
            run.summary.unlink()  # so that the study does not count it
            raise UserError(f"it stopped early ({reason}), and a study needs every run's full steps")
    except Diverged as error:
        reason = str(error).partition(". ")[0]
        write_text(folder / DIVERGED, json.dumps({"reason": reason}) + "\n")
        print(f"error: {reason}")
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
