from moe_lightning.commands.parsing import parse_with_data_flags
from moe_lightning.runs.run_data import ASSIGNED_FOR_OTHER_DATA, open_run_data

__all__ = ["ASSIGNED_FOR_OTHER_DATA", "open_run_data", "parse_with_data_flags"]
