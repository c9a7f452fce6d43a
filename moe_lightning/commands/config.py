"""To be deleted."""

from moe_lightning.config.arguments import Arguments
from moe_lightning.config.layers import lookup
from moe_lightning.runs.command_line import read_arguments, read_config

__all__ = ["Arguments", "lookup", "read_arguments", "read_config"]
