"""Keeps what a finished run ended with, before the run goes on in the same folder."""

import shutil
from pathlib import Path

from moe_lightning.runs.atomic import new_folder, replacing
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.folder import RunFolder


def keep_finished(folder: RunFolder) -> Path | None:
    """Copy the last checkpoint, the summary and the config, if the run has ended. Returns the first copy."""
    if not folder.has_checkpoint:
        return None
    last = Checkpoint(folder.last)
    if not last.has_ended:
        return None
    kept = folder.at_step(last.step)
    if not kept.exists():
        _copy_checkpoint(folder.last, kept)
    papers = folder.finished_at(last.step)
    if not papers.exists():
        with new_folder(papers) as staging:
            for path in (folder.summary, folder.config):
                if path.exists():
                    shutil.copy2(path, staging)
    return kept


def _copy_checkpoint(source: Path, target: Path) -> None:
    if source.is_dir():
        with new_folder(target) as staging:
            shutil.copytree(source, staging, dirs_exist_ok=True)
    else:
        with source.open("rb") as old, replacing(target) as new:
            shutil.copyfileobj(old, new)
