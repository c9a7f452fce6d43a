"""Saves and restores a run's state in a form that no strategy or process count shows in."""

import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from moe_lightning.errors import UserError
from moe_lightning.parallel.collectives import gather_from_processes
from moe_lightning.runs.atomic import relink
from moe_lightning.runs.checkpoint import INDEX, SECTIONS, Checkpoint, write_file
from moe_lightning.shards import is_first_copy, is_sharded, local, local_rows


def optimizer_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """By the parameter's name: Lightning's numbering depends on how parameters were grouped and wrapped."""
    states = ((name, optimizer.state.get(parameter, {})) for name, parameter in model.named_parameters())
    return {f"{name}/{key}": value for name, state in states for key, value in state.items()}


@torch.no_grad()
def restore_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer, checkpoint: Checkpoint) -> None:
    """Only the moments: rates and decays come from the config, so that a changed one is applied."""
    parameters = dict(model.named_parameters())
    for entry, shape in checkpoint.shapes("optimizer_state").items():
        name, _, key = entry.rpartition("/")
        parameter = parameters[name]
        if key == "step" or shape != tuple(parameter.shape):
            value = checkpoint.tensor(entry, "optimizer_state").to(parameter.device, copy=True)
        else:
            value = torch.zeros_like(parameter)
            rows = local_rows(parameter) if parameter.ndim else None
            local(value).copy_(checkpoint.tensor(entry, "optimizer_state", rows))
        optimizer.state[parameter][key] = value


def start_at_step(trainer: Trainer, step: int) -> None:
    """To Lightning a continued run is a fresh one whose counters start at `step`.

    Its own restart logic skips or shortens a validation, and ties a checkpoint to one accumulation.
    """
    loop = trainer.fit_loop.epoch_loop
    steps, batches = (
        loop.automatic_optimization.optim_progress.optimizer.step.total,
        loop.batch_progress.total,
    )
    steps.ready = steps.completed = loop._batches_that_stepped = step
    batches.ready = batches.completed = step * trainer.accumulate_grad_batches


def save(path: Path, contents: dict[str, Any], rank: int) -> None:
    """Write one file, or for a sharded model a folder that `path` then links to. All processes call it."""
    sharded = {section: {n: t for n, t in contents[section].items() if is_sharded(t)} for section in SECTIONS}
    index = contents | {
        section: {
            name: t.detach().cpu() for name, t in contents[section].items() if name not in sharded[section]
        }
        for section in SECTIONS
    }
    if not sharded["state_dict"]:
        _together(path, lambda: write_file(path, index), rank == 0)
    else:
        folder = path.with_name(gather_from_processes(f"{path.stem}-{secrets.token_hex(4)}.shards")[0])
        mine = {s: {n: t for n, t in tensors.items() if is_first_copy(t)} for s, tensors in sharded.items()}
        rows = gather_from_processes({(s, n): local_rows(t) for s in SECTIONS for n, t in mine[s].items()})
        index["sharded"] = {
            section: {
                name: {
                    "shape": list(tensor.shape),
                    "parts": [
                        [r, at.start, at.stop]
                        for r, held in enumerate(rows)
                        if (at := held.get((section, name)))
                    ],
                }
                for name, tensor in tensors.items()
            }
            for section, tensors in sharded.items()
        }

        def write_shard() -> None:
            folder.mkdir(exist_ok=True)
            shard: dict[str, Any] = {
                s: {n: local(t).detach().to("cpu", copy=True) for n, t in mine[s].items()} for s in SECTIONS
            }
            write_file(folder / f"shard-{rank}.pt", shard)

        def publish() -> None:
            write_file(folder / INDEX, index)
            relink(path, folder.name)

        _together(path, write_shard, True)
        _together(path, publish, rank == 0)
    _together(path, lambda: tidy(path.parent), rank == 0)


def tidy(checkpoints: Path) -> None:
    """Remove the folders of shards that no link names: earlier saves, and any that was cut short."""
    for path in checkpoints.glob("*.ckpt"):
        if path.is_dir() and not path.is_symlink():  # copying a run can turn its links into folders
            relink(path, path.rename(path.with_name(f"{path.stem}-{secrets.token_hex(4)}.shards")).name)
    linked = {path.resolve() for path in checkpoints.iterdir() if path.is_symlink()}
    for folder in checkpoints.glob("*.shards"):
        if folder.resolve() not in linked:
            shutil.rmtree(folder)


def _together(path: Path, write: Callable[[], None], mine: bool) -> None:
    """Wait for the writers. If one failed, all stop: otherwise the rest would wait for it for ever."""
    failure = None
    if mine:
        try:
            write()
        except OSError as error:
            failure = error.strerror or str(error)
    for reason in filter(None, gather_from_processes(failure)):
        raise UserError(
            f"could not write {path}: {reason}. Any earlier checkpoint is as it was. "
            "Make room, then continue the run"
        )
