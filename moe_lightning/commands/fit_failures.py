"""Turns what can stop a run into a message that names the cure."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.spike import TrainingSpikeException

from moe_lightning import signals
from moe_lightning.commands import fit_report
from moe_lightning.commands.fit_run import Run
from moe_lightning.devices.out_of_memory import SMALLER_STEP, explained_out_of_memory
from moe_lightning.errors import UserError
from moe_lightning.parallel.collectives import gather_from_processes
from moe_lightning.training.lightning.strategies import NAME_THE_NETWORK


@contextmanager
def explained_failures(run: Run) -> Iterator[None]:
    try:
        with explained_out_of_memory(SMALLER_STEP):
            yield
    except signals.Interrupted as stop:
        if stop.step is not None:
            with suppress(OSError):  # `| tee` has had the Ctrl-C too
                if run.trainer.is_global_zero:
                    fit_report.print_interruption(stop, run)
            gather_from_processes(None)  # a launcher kills the first process as soon as another exits
        raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"could not write to {error.filename or (run.folder and run.folder.path)}: {error.strerror}. "
            "Any earlier checkpoint is as it was. Make room, then continue the run"
        ) from error
    except (MisconfigurationException, TrainingSpikeException, ModuleNotFoundError) as error:
        raise UserError(" ".join(str(error).split())) from error
    except RuntimeError as error:
        if str(error).startswith("Early stopping conditioned"):  # it lists the names that are logged
            raise UserError(str(error)) from error
        if signals.received():  # which has ended the other processes too
            raise
        if run.trainer.num_nodes > 1 and "connectFullMesh" in str(error):
            raise UserError(f"gloo could not connect the machines. {NAME_THE_NETWORK}") from error
        if isinstance(error, torch.distributed.DistStoreError | torch.distributed.DistNetworkError):
            raise UserError(
                f"the processes of this run could not meet: {str(error).splitlines()[0]}\n"
                "Check that all have started, and that they can reach MASTER_ADDR and MASTER_PORT"
            ) from error
        if run.trainer.world_size > 1 and any(sign in str(error) for sign in ("by peer", "Broken pipe")):
            raise UserError(
                "another process of this run has died. Continue it from its last checkpoint"
            ) from error
        raise
