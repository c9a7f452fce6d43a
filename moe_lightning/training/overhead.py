"""Trims Lightning's own cost per step, which a small model on a CPU would notice."""

from contextlib import nullcontext
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.profilers import PassThroughProfiler

STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)
NOTHING = nullcontext()


class NoProfiler(PassThroughProfiler):
    """Lightning's default makes a generator for each hook that it calls."""

    def profile(self, action_name: str) -> Any:
        return NOTHING


def drop_idle_hooks(callback: Callback) -> None:
    """Lightning skips a hook that is None, but not one that does nothing."""
    for name in STEP_HOOKS:
        if getattr(type(callback), name) is getattr(Callback, name):
            setattr(callback, name, None)
