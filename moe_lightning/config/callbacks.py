"""The `checkpoint` and `monitor` settings, which go to the callbacks of a run."""

from dataclasses import dataclass

from moe_lightning.errors import require


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are written. One is always written at the end, and on SIGTERM or Ctrl-C.

    Args:
        every_n_train_steps: Optimiser steps between writes of last.ckpt. 0 or null writes none in between.
        keep_best: Keep the checkpoint with the lowest validation loss as best.ckpt.
        keep_every_n_steps: Also keep step-00000100.ckpt and so on, this many optimiser steps apart.
    """

    every_n_train_steps: int | None = 200
    keep_best: bool = True
    keep_every_n_steps: int | None = None

    def __post_init__(self) -> None:
        require((self.every_n_train_steps or 0) >= 0, "checkpoint.every_n_train_steps must be 0 or more")
        require((self.keep_every_n_steps or 0) >= 0, "checkpoint.keep_every_n_steps must be 0 or more")


@dataclass(frozen=True)
class MonitorConfig:
    """What is looked at during each validation, besides the loss.

    Args:
        sample_tokens: The length of the text sample. 0 writes none.
        pictures: Draw the heat map of expert usage, and the probe's pictures.
        probe_tokens: Validation tokens whose routes are followed through training. 0 follows none.
        diagnose: Warn when routing is unhealthy.
    """

    sample_tokens: int = 112
    pictures: bool = True
    probe_tokens: int = 4096
    diagnose: bool = True

    def __post_init__(self) -> None:
        require(self.sample_tokens >= 0, "monitor.sample_tokens must be 0 or more")
        require(self.probe_tokens >= 0, "monitor.probe_tokens must be 0 or more")
