"""Turns what can stop a run into a message that names the cure."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.spike import TrainingSpikeException
from lightning.pytorch import Trainer

from moe_lightning import signals
from moe_lightning.devices.out_of_memory import SMALLER_STEP, explained_out_of_memory
from moe_lightning.errors import UserError
from moe_lightning.training.fitting.attempt import Attempt
from moe_lightning.training.lightning.strategies import NAME_THE_NETWORK

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def explained_failures(attempt: Attempt) -> Iterator[None]:
    try:
        with explained_out_of_memory(SMALLER_STEP):
            yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        where = error.filename or (attempt.folder.path if attempt.folder else "the disk")
        raise UserError(
            f"could not write to {where}: {error.strerror}. "
            "Any earlier checkpoint is as it was. Make room, then continue the run"
        ) from error
    except (MisconfigurationException, TrainingSpikeException, ModuleNotFoundError) as error:
        raise UserError(" ".join(str(error).split())) from error
    except RuntimeError as error:
        message = _explain(error, attempt.trainer)
        if message is None:
            raise
        raise UserError(message) from error


def _explain(error: RuntimeError, trainer: Trainer) -> str | None:
    """Lightning and gloo raise plain RuntimeErrors for these, so only their words tell them apart."""
    words = str(error)
    if words.startswith("Early stopping conditioned"):  # it lists the names that are logged
        return words
    if signals.received():  # that has ended the other processes too, and is the real cause
        return None
    if trainer.num_nodes > 1 and "connectFullMesh" in words:
        return f"gloo could not connect the machines. {NAME_THE_NETWORK}"
    if isinstance(error, torch.distributed.DistStoreError | torch.distributed.DistNetworkError):
        return (
            f"the processes of this run could not meet: {words.splitlines()[0]}\n"
            "Check that all have started, and that they can reach MASTER_ADDR and MASTER_PORT"
        )
    if trainer.world_size > 1 and ("by peer" in words or "Broken pipe" in words):
        return "another process of this run has died. Continue it from its last checkpoint"
    return None
