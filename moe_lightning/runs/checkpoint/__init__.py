"""Checkpoints: their format, their reader and their writer."""

from moe_lightning.runs.checkpoint.format import checkpoint_contents
from moe_lightning.runs.checkpoint.read import Checkpoint
from moe_lightning.runs.checkpoint.write import write_file

__all__ = ["Checkpoint", "checkpoint_contents", "write_file"]
