"""Lets a study that has begun keep the config that it began from, although the quickstart has changed."""

import glob
import json
from functools import partial
from pathlib import Path

from moe_lightning.config.arguments import Arguments
from moe_lightning.errors import warn
from moe_lightning.runs import migrate
from moe_lightning.runs.quickstart import began_before_subwords, earlier_config, with_quickstart
from moe_lightning.runs.record import RunRecord


def study_with_quickstart(arguments: Arguments, folder_prefix: str) -> Arguments:
    """`folder_prefix` begins the name of the folder under runs/ that the command, as it was typed, gave."""
    return with_quickstart(arguments, partial(_continued, folder_prefix))


def _continued(folder_prefix: str, arguments: Arguments) -> RunRecord | None:
    """Only --run_dir shows that the user means an earlier study, and not one of today's quickstart."""
    run_dir = arguments.flagged("run_dir")
    if run_dir is not None:
        return _first_record(Path(run_dir).expanduser())
    for folder in sorted(Path("runs").glob(f"{glob.escape(folder_prefix)}-*")):
        has_report = any(folder.glob("*.html"))
        record = None if has_report else _first_record(folder)
        if record is not None and began_before_subwords(record, arguments):
            warn(
                f"{folder} is unfinished, and began from the config `{earlier_config(arguments)}`. "
                f"This command is now another study. To continue that one, add --run_dir {folder}"
            )
    return None


def _first_record(folder: Path) -> RunRecord | None:
    """None also where the folder is damaged, which is explained when the study opens it."""
    path = folder / "study.json"
    try:
        first, *_ = migrate.study_manifest(json.loads(path.read_bytes()), path)["arms"].values()
        return RunRecord.from_dict(first["record"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
