"""What a checkpoint holds. docs/reference/formats.md describes the fields.

A Trainer lays out weights and optimiser state as its module and its strategy hold them. A run lays them out
by the model's own names, so that no strategy shows. The reader takes both.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import torch

from moe_lightning.config.model import ModelConfig
from moe_lightning.config.run_config import RunConfig
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.checkpoint.outputs import Outputs, record_outputs
from moe_lightning.runs.migrate import CHECKPOINT_VERSION
from moe_lightning.runs.record import ModelIdentity, RunRecord

MODEL_PREFIX = "model."  # where the LightningModule holds the CausalLM
OVERFIT = 0.01  # of the loss: a smaller rise is within the noise of training at a high rate

Section = Literal["state_dict", "optimizer_state"]
SECTIONS: tuple[Section, ...] = ("state_dict", "optimizer_state")
OPTIMIZER_KEYS = ("optimizer_state", "optimizer_states")  # in a run's checkpoint, and in a Trainer's


class HistoryEntry(TypedDict):
    """One validation."""

    step: int
    tokens: int
    train_seconds: float
    val_loss: float


def overfits(last_loss: float, best_loss: float) -> bool:
    return last_loss > best_loss * (1 + OVERFIT)


def better_than_last(history: list[HistoryEntry]) -> HistoryEntry | None:
    """The best validation, if the last is clearly worse."""
    if not history:
        return None
    best = min(history, key=lambda entry: entry["val_loss"])
    return best if overfits(history[-1]["val_loss"], best["val_loss"]) else None


@dataclass(frozen=True)
class Progress:
    """How far training has come. A checkpoint holds it under `training`."""

    tokens: int
    train_seconds: float
    history: list[HistoryEntry]
    validation: dict[str, Any]  # the latest, under the names of summary.json
    data_cursor: dict[str, Any]  # the DataModule's state
    stopped: str | None  # why training ended before its last step
    causality_unchecked: bool  # whether a class of the user's trained without the check for leaks
    val_loss_before: float | None = None  # of the weights that it started from, if those were validated


def shard_file(rank: int) -> str:
    return f"shard-{rank:d}.pt"


def header(
    record: RunRecord,
    arch: Architecture,
    tokenizer: dict[str, Any] | None,
    training_step: int,
    progress: Progress | None,
    outputs: Outputs | None,
) -> dict[str, Any]:
    """What every checkpoint holds beside its tensors. It is plain data, so loading it runs nothing."""
    return {
        "format_version": CHECKPOINT_VERSION,
        "arch": arch.to_dict(),  # the config of an imported model may train on shorter windows
        "tokenizer": tokenizer,
        "record": record.to_dict(),
        "training_step": training_step,
        "training": None if progress is None else dict(vars(progress)),
        "outputs": None if outputs is None else outputs._asdict(),
    }


def checkpoint_contents(
    model: CausalLM, tokenizer: dict[str, Any] | None, record: RunRecord | None = None
) -> dict[str, Any]:
    """The checkpoint of a model that has taken no step here."""
    if record is None:
        config = RunConfig(model=ModelConfig(arch=model.arch))
        record = RunRecord(config, ModelIdentity.of_tokenizer(tokenizer), known=("model.arch",))
    return {
        **header(record, model.arch, tokenizer, model.training_step, None, record_outputs(model)),
        "global_step": 0,
        "state_dict": {name: tensor.cpu() for name, tensor in model.state_dict().items()},
        "optimizer_state": {},
    }


def in_run_layout(contents: dict[str, Any]) -> dict[str, Any]:
    """A Trainer's checkpoint with its tensors under the model's names. They are not copied."""
    if "optimizer_state" in contents:
        return contents
    weights = {}
    others = {}
    for name, tensor in contents["state_dict"].items():
        if name.startswith(MODEL_PREFIX):
            weights[name.removeprefix(MODEL_PREFIX)] = tensor
        else:
            others[name] = tensor
    contents = {**contents, "state_dict": weights, "module_state": others, "optimizer_state": {}}
    # Without a description, as with several optimisers, their state stays in Lightning's layout.
    if contents.get("optimizer_states") and contents["optimizer"] is not None:
        (saved,) = contents.pop("optimizer_states")
        contents["optimizer"], contents["optimizer_state"] = _by_parameter_name(contents["optimizer"], saved)
    return contents


def _by_parameter_name(
    description: dict[str, Any], saved: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """An optimiser's `state_dict` as its description, with all that is no tensor, and its tensors."""
    tensors = {}
    others = {}
    for index, state in saved["state"].items():
        for key, value in state.items():
            name = f"{description['parameters'][index]}/{key}"
            if torch.is_tensor(value):
                tensors[name] = value
            else:
                others[name] = value
    groups = [group | {"params": None} for group in saved["param_groups"]]
    return {**description, "groups": groups, "other_state": others}, tensors
