"""Finds the runs under a folder, says what state each is in, and ranks those whose losses compare."""

import math
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from moe_lightning.data.held_out.leaks import describe_leak
from moe_lightning.errors import UserError, describe_os_error, require, warn
from moe_lightning.runs.checkpoint_header import archive_of, read_header
from moe_lightning.runs.comparing import Unit, comparable_groups, loss_in, unit_of
from moe_lightning.runs.flat_settings import differing_settings, shown_settings, without_credentials
from moe_lightning.runs.folder import OUT_OF_TIME, RunFolder
from moe_lightning.runs.migrate import LaterFormat
from moe_lightning.runs.moving import moved_record
from moe_lightning.runs.record import RunRecord

PARTS_OF_A_RUN = ("checkpoints", "model_checkpoints", "finished", "probe")


class State(StrEnum):
    FINISHED = "finished"
    UNDER_WAY = "under way"
    STOPPED = "stopped"
    DIVERGED = "diverged"
    DERIVED = "derived"  # by import, upcycle, prune or save, and not trained since
    OWN_TRAINER = "own Trainer"  # a user's own Trainer left checkpoints, and no word of how it ended
    DAMAGED = "damaged"
    UNREADABLE = "unreadable"  # nothing need be wrong with it, as when a later release wrote it


@dataclass
class ListedRun:
    folder: Path
    state: State
    record: RunRecord | None = None
    figures: dict[str, Any] = field(default_factory=dict)  # its summary, or how far its checkpoint has got
    notes: list[str] = field(default_factory=list)
    differs: dict[str, Any] = field(default_factory=dict)  # its values of the settings in which runs differ
    group: int | None = None  # the same number for all runs whose losses compare, from 1
    unit: Unit | None = None
    rank: int | None = None  # within its group; None if nothing compares with it


def list_runs(roots: Sequence[Path]) -> list[ListedRun]:
    """Each group in the order of its ranks, the largest group first, and then the runs without a rank."""
    for root in roots:
        require(root.is_dir(), f"there is no folder {root}. Name the one that holds your runs")
    visited: set[Path] = set()
    folders = [folder for root in roots for folder in _run_folders(root, visited)]
    runs = [run for folder in folders if (run := _read_or_explain(RunFolder(folder)))]
    _add_differences([run for run in runs if run.record])
    _add_ranks([run for run in runs if run.state is State.FINISHED])
    return sorted(runs, key=lambda run: (run.group or 0, run.rank) if run.rank else (math.inf, 0))


def _run_folders(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Links are followed, but a folder is listed once. Hidden folders hold what is still being written."""
    if path.resolve() in visited:
        return
    visited.add(path.resolve())
    try:
        with os.scandir(path) as found:
            entries = {entry.name: os.path.isdir(entry) for entry in found}
    except OSError as error:
        warn(f"{describe_os_error(error)}, so any runs in it are not listed")
        return
    is_run = _looks_like_a_run(RunFolder(path), set(entries))
    if is_run:
        yield path
    for name in sorted(entries, key=_in_order_of_numbers):
        if entries[name] and not name.startswith(".") and not (is_run and name in PARTS_OF_A_RUN):
            yield from _run_folders(path / name, visited)


def _looks_like_a_run(folder: RunFolder, names: set[str]) -> bool:
    papers = names & {folder.record.name, folder.config.name, folder.summary.name}
    if folder.checkpoints.name in names:
        return bool(papers) or os.path.lexists(folder.last)
    return len(papers) > 1  # its checkpoints may have been deleted to make room


def _in_order_of_numbers(name: str) -> str:
    """So that tiny-2 comes before tiny-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def _read_or_explain(folder: RunFolder) -> ListedRun | None:
    try:
        return _read(folder)
    except LaterFormat as error:
        return ListedRun(folder.path, State.UNREADABLE, notes=[str(error)])
    except UserError as error:
        is_ours = folder.record.exists()  # another program's checkpoint is not damaged
        return ListedRun(folder.path, State.DAMAGED if is_ours else State.UNREADABLE, notes=[str(error)])
    except PermissionError as error:
        return ListedRun(folder.path, State.UNREADABLE, notes=[describe_os_error(error)])
    except Exception as error:  # a damaged file can hold anything, and must not hide the other runs
        return ListedRun(folder.path, State.DAMAGED, notes=[f"its files cannot be read ({error!r})"])


def _read(folder: RunFolder) -> ListedRun | None:
    """None if the folder only looks like a run."""
    is_under_way = folder.is_locked  # first, so that a run that ends meanwhile is not called stopped
    record = folder.read_record() if folder.stored_record() else None
    if record is None:
        require(not folder.record.exists(), f"{folder.record} is not a run's record")
        if not folder.has_checkpoint and not is_under_way:
            return None
    run = ListedRun(folder.path, State.UNDER_WAY if is_under_way else State.STOPPED, record)
    if folder.has_checkpoint and not zipfile.is_zipfile(archive_of(folder.last)):
        archive_of(folder.last).open("rb").close()  # is_zipfile hides a want of permission
        run.state = State.DAMAGED
        run.notes.append(f"{folder.last} is cut short, or is no checkpoint")
    elif record is not None and folder.summary.exists():
        _add_summary(run, folder.read_summary())
    elif folder.has_checkpoint:
        _add_checkpoint(run, folder)
    elif not is_under_way:
        run.notes.append("it has no checkpoint")
    if run.state is State.STOPPED and (divergence := folder.read_divergence()):
        run.state = State.DIVERGED
        run.notes = [divergence]
    if run.record is not None:
        changes = [change for change in run.record.training.changes if change.decides_result]
        run.notes += [without_credentials(f"after step {each.step}, {each}") for each in changes]
        if leak := describe_leak(run.record.scoring.val_overlap):
            run.notes.append(leak)
    return run


def _add_summary(run: ListedRun, summary: dict[str, Any]) -> None:
    run.figures = {name: value for name, value in summary.items() if name != "format_version"}
    losses = [summary["val_loss"], summary.get("val_bits_per_byte")]
    has_numbers = isinstance(summary["steps"], int) and all(isinstance(each, float | None) for each in losses)
    require(has_numbers, "its summary.json holds something else in place of a number")
    if summary["stopped"] != OUT_OF_TIME and run.state is not State.UNDER_WAY:
        run.state = State.FINISHED
    if summary["stopped"]:
        run.notes.append(f"it stopped early: {summary['stopped']}")
    if summary["causality_unchecked"]:
        run.notes.append("it was not checked for seeing later tokens, which would make its loss void")


def _add_checkpoint(run: ListedRun, folder: RunFolder) -> None:
    header = read_header(folder)
    if run.record is None:
        run.record = RunRecord.from_dict(moved_record(header["record"], folder.path))
    progress = header["training"]
    if progress is not None:
        run.figures = {name: progress[name] for name in ("tokens", "train_seconds", "history")}
        run.figures["steps"] = header["global_step"]
    if run.state is State.UNDER_WAY or run.record.config.run_dir is not None:
        return
    run.state = State.DERIVED if progress is None else State.OWN_TRAINER
    origin = run.record.origin
    if progress is None and origin is not None:
        source = f" from {origin.source}" if origin.source else ""
        run.notes.append(f"{origin.verb} made it{source}")


def _add_differences(runs: list[ListedRun]) -> None:
    records = [run.record for run in runs if run.record]
    settings = [shown_settings(record) for record in records]
    first_by_data: dict[str, tuple[ListedRun, str]] = {}
    for run, record, differs in zip(runs, records, differing_settings(settings), strict=True):
        run.differs = differs
        text = record.training.data_sha256
        if text is not None:
            first, its_text = first_by_data.setdefault(repr(record.config.data), (run, text))
            if text != its_text:
                run.notes.append(f"it has the data settings of {first.folder}, but trained on other text")


def _add_ranks(finished: list[ListedRun]) -> None:
    scored = [run for run in finished if _is_number(run.figures["val_loss"])]
    records = [run.record for run in scored if run.record]
    groups = sorted(comparable_groups(records), key=len, reverse=True)
    for number, positions in enumerate(groups, start=1):
        unit = unit_of(records[position] for position in positions)
        members = [scored[position] for position in positions]
        losses = [loss_in(unit, run.figures) for run in members]
        known = [loss for loss in losses if loss is not None]
        for run, loss in zip(members, losses, strict=True):
            run.group = number
            run.unit = unit
            if loss is not None and len(known) > 1:
                run.rank = 1 + sum(other < loss for other in known)


def _is_number(loss: float | None) -> bool:
    return loss is not None and math.isfinite(loss)
