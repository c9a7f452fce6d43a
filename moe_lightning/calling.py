"""What a function such as `fit` owes to a Python program that calls it."""

import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from moe_lightning.errors import UserError, describe_os_error
from moe_lightning.signals import Interrupted

# Lightning's seed_everything leaves these behind, and a module that is made later would take its seed.
SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")


@contextmanager
def called_from_python() -> Iterator[None]:
    """Never exit, and leave the caller's warning filters and environment as they were."""
    before = {name: os.environ.get(name) for name in SEED_VARIABLES}
    try:
        with warnings.catch_warnings():
            yield
    except Interrupted as stop:
        message = f"stopped by {stop.name}"
        if stop.step is not None:
            message += f", with a checkpoint at step {stop.step}. The run's folder as the config continues it"
        if stop.number == signal.SIGINT:
            raise KeyboardInterrupt(message) from None
        raise UserError(message) from None
    except OSError as error:
        raise UserError(describe_os_error(error)) from error
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
