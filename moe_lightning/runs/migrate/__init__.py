"""The door through which stored files come in. Nothing outside this package knows an old format.

Each function takes plain data of any version, and returns that of the current one. A setting that an old
file lacks gets its default, so a setting whose default changes needs a line in `runs._stored_config`.
"""

from moe_lightning.runs.migrate.forecasts import FORECAST_VERSION, forecast
from moe_lightning.runs.migrate.runs import (
    CHECKPOINT_VERSION,
    RUN_FOLDER_VERSION,
    LaterFormat,
    checkpoint,
    config_file,
    record_of_folder,
    summary,
    tokenizer,
)
from moe_lightning.runs.migrate.studies import (
    STUDY_MANIFEST_VERSION,
    STUDY_RESULTS_VERSION,
    study_folder,
    study_manifest,
    study_results,
)

__all__ = [
    "CHECKPOINT_VERSION",
    "FORECAST_VERSION",
    "RUN_FOLDER_VERSION",
    "STUDY_MANIFEST_VERSION",
    "STUDY_RESULTS_VERSION",
    "LaterFormat",
    "checkpoint",
    "config_file",
    "forecast",
    "record_of_folder",
    "study_folder",
    "study_manifest",
    "study_results",
    "summary",
    "tokenizer",
]
