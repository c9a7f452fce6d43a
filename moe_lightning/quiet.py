"""Keeps libraries from printing what a user of the command line has no use for."""

import logging
import os
import re
import sys
import sysconfig
import threading
import warnings
from typing import Any

from moe_lightning.errors import NOTES, SetupWarning

# What Lightning says of every run, and its advice on matters that the run has settled.
CHATTER = re.compile(
    r"[GT]PU available|💡|(\[rank: \d+\] )?Seed set to|LOCAL_RANK:|Initializing distributed|-{20}"
    r"|Using .* Automatic Mixed|Restor(ing|ed all) states|`Trainer\.fit` stopped|Time limit reached"
    r"|`Trainer\(.*\)` was configured|SLURM auto-requeueing|You are using a CUDA device"
    r"|Running in `fast_dev_run`|The `srun` command is available|Be aware that when using `ckpt_path`"
    r"|You're using the WeightAveraging callback with|Found current_model_state"
    r"|The number of training batches|The '.*' does not have many workers"
)
CHATTERING_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.fabric.utilities.seed",
    "lightning.fabric.utilities.distributed",
    "lightning.pytorch.accelerators.cuda",
    "lightning.pytorch.trainer.connectors.signal_connector",
)


def _is_first_process() -> bool:
    """The others of a run have the same to say about its settings."""
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"


def hush_libraries() -> None:
    """Show each warning once, as one line, and leave out Lightning's chatter and the libraries' notes to
    each other about deprecations. With MOE_LIGHTNING_DEBUG set, nothing is changed."""
    if os.environ.get("MOE_LIGHTNING_DEBUG"):
        return
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for name in CHATTERING_LOGGERS:
        logging.getLogger(name).addFilter(lambda record: not CHATTER.match(record.getMessage()))
    NOTES.addFilter(lambda _: _is_first_process())
    libraries = sysconfig.get_path("stdlib"), *(path for path in sys.path if path.endswith("-packages"))
    shown: set[str] = set()

    def show(message: Warning | str, category: type[Warning], filename: str, *_: Any, **__: Any) -> None:
        if issubclass(category, DeprecationWarning | FutureWarning) and filename.startswith(libraries):
            return
        if issubclass(category, SetupWarning) and not _is_first_process():
            return
        if str(message) in shown or CHATTER.match(str(message)):
            return
        shown.add(str(message))
        print(f"warning: {message}", file=sys.stderr)

    def report_thread_failure(failure: threading.ExceptHookArgs) -> None:
        # TensorBoard's writer raises its error again in the main thread, which makes a message of it.
        if not type(failure.thread).__module__.startswith("tensorboard"):
            threading.__excepthook__(failure)

    warnings.showwarning = show
    threading.excepthook = report_thread_failure
