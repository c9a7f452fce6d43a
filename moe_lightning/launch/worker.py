"""What the process of a planned run does: it trains as `fit` does, and leaves word of how that ended."""

import json
import sys
from pathlib import Path
from typing import Any

import torch

from moe_lightning.errors import UserError, describe_os_error
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.launch.planned import MACHINES, read_machines
from moe_lightning.launch.provenance import describe_machine
from moe_lightning.quiet import hush_libraries
from moe_lightning.runs.atomic import write_text
from moe_lightning.runs.folder import RunFolder
from moe_lightning.signals import Interrupted
from moe_lightning.training.callbacks.checkpoints import Diverged
from moe_lightning.training.fitting.attempt import Attempt
from moe_lightning.training.fitting.fit import run_attempt
from moe_lightning.training.fitting.setup import RunSetup


class RunLog:
    """The lines of fit.log that say where each attempt began and ended."""

    def starting(self, attempt: Attempt) -> None:
        print(f"training from step {attempt.first_step} to step {attempt.trainer.max_steps}")

    def trained(self, attempt: Attempt, summary: dict[str, Any]) -> None:
        print(f"trained to step {summary['steps']}, with a validation loss of {summary['val_loss']}")

    def already_finished(self, attempt: Attempt, summary: dict[str, Any]) -> None:
        print(f"it had finished at step {summary['steps']}")

    def interrupted(self, attempt: Attempt, stop: Interrupted) -> None:
        print(f"stopped by {stop.name}, with a checkpoint at step {stop.step}")


def train(argv: list[str], folder: Path) -> None:
    """Train the run that `fit`'s arguments `argv` describe. It lies in `folder`."""
    hush_libraries()
    keep_freed_memory()
    try:
        note_machine(folder)
        run = run_attempt(Attempt(RunSetup.from_argv(argv)), RunLog())
        if reason := run.summary.get("stopped"):
            RunFolder(folder).summary.unlink()  # so that the study does not count it
            raise UserError(f"it stopped early ({reason}), and a study needs every run's full steps")
    except Diverged as error:
        print(f"error: {error.reason}")  # the advice is for a single run
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {describe_os_error(error)}")


def note_machine(folder: Path) -> None:
    machine = describe_machine(torch.get_num_threads())
    earlier = read_machines(folder)
    if machine not in earlier:
        write_text(folder / MACHINES, json.dumps([*earlier, machine], indent=1) + "\n")
