"""Writes a checkpoint, whole or in shards, so that it is there in full or not at all."""

import io
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_lightning.errors import UserError
from moe_lightning.parallel.collectives import gather_from_processes
from moe_lightning.runs.atomic import relink, replacing
from moe_lightning.runs.checkpoint.format import SECTIONS, Section, shard_file
from moe_lightning.runs.folder import INDEX
from moe_lightning.shards import is_first_copy, is_sharded, local, local_rows

Tensors = dict[Section, dict[str, Tensor]]
# These are known to load, and too large to be tried.
NOT_TRIED = (*SECTIONS, "optimizer_states", "module_state", "current_model_state", "tokenizer", "callbacks")


def write_file(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # torch reports a failed write as a wrong position in its archive
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def leave_out_unloadable(contents: dict[str, Any]) -> list[str]:
    """Take out the user's state that only a pickle's code could restore, and say what that was."""
    callbacks = contents.get("callbacks", {})
    places = [(contents, key) for key in contents if key not in NOT_TRIED]
    places += [(callbacks, key) for key in callbacks]
    left_out = []
    for owner, key in places:
        trial = io.BytesIO()
        torch.save(owner[key], trial)
        trial.seek(0)
        objects = torch.serialization.get_unsafe_globals_in_checkpoint(trial)
        if objects:
            left_out.append(f"the state of {key} holds {objects[0]}")
            del owner[key]
    return left_out


def write_checkpoint(path: Path, contents: dict[str, Any], rank: int) -> None:
    """Write one file, or for a sharded model a folder that `path` then links to. All processes call it."""
    is_first = rank == 0
    if is_first and path.is_dir() and not path.is_symlink():  # copying a run can turn its links into folders
        renamed = path.rename(path.with_name(_new_folder_name(path)))
        relink(path, renamed.name)
    index = dict(contents)
    sharded: Tensors = {}
    for section in SECTIONS:
        tensors = contents[section]
        sharded[section] = {name: tensor for name, tensor in tensors.items() if is_sharded(tensor)}
        whole = [name for name in tensors if name not in sharded[section]]
        index[section] = {name: tensors[name].detach().cpu() for name in whole}
    if sharded["state_dict"]:
        _write_shards(path, index, sharded, rank)
    else:
        _together(path, lambda: write_file(path, index), writes=is_first)
    _together(path, lambda: _remove_unlinked_shards(path.parent), writes=is_first)


def _write_shards(path: Path, index: dict[str, Any], sharded: Tensors, rank: int) -> None:
    folder = path.with_name(gather_from_processes(_new_folder_name(path))[0])
    mine: Tensors = {
        section: {name: tensor for name, tensor in tensors.items() if is_first_copy(tensor)}
        for section, tensors in sharded.items()
    }
    my_rows = {(section, name): local_rows(mine[section][name]) for section in mine for name in mine[section]}
    rows_by_rank = gather_from_processes(my_rows)
    index["sharded"] = {section: _locate_rows(section, sharded[section], rows_by_rank) for section in sharded}

    def write_mine() -> None:
        folder.mkdir(exist_ok=True)
        shard: dict[str, Any] = {}
        for section, tensors in mine.items():
            shard[section] = {
                name: local(each).detach().to("cpu", copy=True) for name, each in tensors.items()
            }
        write_file(folder / shard_file(rank), shard)

    def publish() -> None:
        write_file(folder / INDEX, index)
        relink(path, folder.name)

    _together(path, write_mine, writes=True)
    _together(path, publish, writes=rank == 0)


def _locate_rows(
    section: Section, tensors: dict[str, Tensor], rows_by_rank: list[dict[tuple[Section, str], slice]]
) -> dict[str, Any]:
    located = {}
    for name, tensor in tensors.items():
        parts = []
        for rank, held in enumerate(rows_by_rank):
            if (section, name) in held:
                rows = held[section, name]
                parts.append([rank, rows.start, rows.stop])
        located[name] = {"shape": list(tensor.shape), "parts": parts}
    return located


def _new_folder_name(link: Path) -> str:
    return f"{link.stem}-{secrets.token_hex(4)}.shards"


def _remove_unlinked_shards(checkpoints: Path) -> None:
    """These are from earlier saves, or from one that was cut short."""
    linked = {path.resolve() for path in checkpoints.iterdir() if path.is_symlink()}
    for folder in checkpoints.glob("*.shards"):
        if folder.resolve() not in linked:
            shutil.rmtree(folder)


def _together(path: Path, write: Callable[[], None], writes: bool) -> None:
    """Wait for the processes that write. If one failed, all stop, or the rest would wait for it for ever."""
    failure = None
    if writes:
        try:
            write()
        except OSError as error:
            failure = error.strerror or str(error)
    failures = [each for each in gather_from_processes(failure) if each is not None]
    if failures:
        raise UserError(
            f"could not write {path}: {failures[0]}. Any earlier checkpoint is as it was. "
            "Make room, then continue the run"
        )
