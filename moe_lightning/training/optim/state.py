"""An optimiser's state in a checkpoint. It goes by the parameters' names, which no strategy changes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from moe_lightning.errors import UserError
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.checkpoint.format import MODEL_PREFIX
from moe_lightning.shards import local, local_rows

ANEW = "start anew from the weights with load_from_checkpoint or --init_from"


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def describe_optimizer(
    named_parameters: Iterable[tuple[str, Tensor]], optimizer: Optimizer
) -> dict[str, Any]:
    """The optimiser as it was configured, before any step or checkpoint has changed its groups."""
    names = {parameter: name.removeprefix(MODEL_PREFIX) for name, parameter in named_parameters}
    return {
        "class": type(optimizer).__name__,
        "parameters": [names.get(each, str(index)) for index, each in enumerate(parameters_of(optimizer))],
        "configured": [group | {"params": len(group["params"])} for group in optimizer.param_groups],
    }


@torch.no_grad()
def restore_optimizer(
    optimizer: Optimizer, now: dict[str, Any], saved: Checkpoint, is_scheduled: bool
) -> None:
    """Restore the moments, and the groups too unless they are now configured otherwise, as with a new rate.

    `now` is the optimiser's description, and `is_scheduled` says whether an LRScheduler moves its rates.
    """
    earlier = saved.contents["optimizer"] or {}
    if earlier.get("class", now["class"]) != now["class"]:
        raise UserError(
            f"{saved.path} was trained with {earlier['class']}, not {now['class']}. Restore it, or {ANEW}"
        )
    state = optimizer.state_dict()
    if earlier.get("configured") == now["configured"]:
        pairs = zip(earlier["groups"], state["param_groups"], strict=True)
        state["param_groups"] = [old | {"params": new["params"]} for old, new in pairs]
    elif earlier and is_scheduled:
        raise UserError(
            f"the optimiser's settings differ from those in {saved.path}, whose lr_scheduler goes on "
            f"from the old rates. Restore them, or {ANEW}"
        )

    indices = {name: index for index, name in enumerate(now["parameters"])}
    parameters = parameters_of(optimizer)
    shapes = saved.shapes("optimizer_state")
    not_tensors = earlier.get("other_state", {})
    for entry in (*shapes, *not_tensors):
        name, _, key = entry.rpartition("/")
        if name not in indices:  # it is no longer trained
            continue
        parameter = parameters[indices[name]]
        if entry in not_tensors:
            value = not_tensors[entry]
        elif key == "step" or shapes[entry] != tuple(parameter.shape):
            value = saved.tensor(entry, "optimizer_state").clone()
        else:  # a moment, which is sharded as its parameter is
            value = torch.zeros_like(parameter)
            rows = local_rows(parameter) if parameter.ndim else None
            local(value).copy_(saved.tensor(entry, "optimizer_state", rows))
        state["state"].setdefault(indices[name], {})[key] = value
    optimizer.load_state_dict(state)
