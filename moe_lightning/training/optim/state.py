"""An optimiser's state in a checkpoint. It goes by the parameters' names, which no strategy changes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_lightning.errors import UserError
from moe_lightning.runs.checkpoint import MODEL, Checkpoint
from moe_lightning.shards import local, local_rows
from moe_lightning.training.resuming import ANEW


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def describe_optimizer(module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """The optimiser as it was configured, before any step or checkpoint has changed its groups."""
    names = {parameter: name.removeprefix(MODEL) for name, parameter in module.named_parameters()}
    return {
        "class": type(optimizer).__name__,
        "parameters": [names.get(p, str(index)) for index, p in enumerate(parameters_of(optimizer))],  # type: ignore[call-overload]
        "configured": [group | {"params": len(group["params"])} for group in optimizer.param_groups],
    }


@torch.no_grad()
def restore_optimizer(optimizer: Optimizer, now: dict[str, Any], saved: Checkpoint, scheduled: bool) -> None:
    """The moments, and the groups too unless they are now configured otherwise: a changed rate is applied.

    `now` is the optimiser's description, and `scheduled` says whether an LRScheduler moves its rates.
    """
    earlier = saved.contents.get("optimizer", {})  # format version 1 has the moments alone
    if earlier.get("class", now["class"]) != now["class"]:
        raise UserError(
            f"{saved.path} was trained with {earlier['class']}, not {now['class']}. Restore it, or {ANEW}"
        )
    state = optimizer.state_dict()
    if earlier.get("configured") == now["configured"]:
        pairs = zip(earlier["groups"], state["param_groups"], strict=True)
        state["param_groups"] = [old | {"params": new["params"]} for old, new in pairs]
    elif earlier and scheduled:
        raise UserError(
            f"the optimiser's settings differ from those in {saved.path}, whose lr_scheduler goes on "
            f"from the old rates. Restore them, or {ANEW}"
        )

    indices, parameters = {name: i for i, name in enumerate(now["parameters"])}, parameters_of(optimizer)
    shapes, others = saved.shapes("optimizer_state"), earlier.get("other_state", {})
    for entry in (*shapes, *others):
        name, _, key = entry.rpartition("/")
        if name not in indices:  # it is no longer trained
            continue
        parameter = parameters[indices[name]]
        if entry in others:
            value = others[entry]
        elif key == "step" or shapes[entry] != tuple(parameter.shape):
            value = saved.tensor(entry, "optimizer_state").clone()
        else:
            value = torch.zeros_like(parameter)
            rows = local_rows(parameter) if parameter.ndim else None
            local(value).copy_(saved.tensor(entry, "optimizer_state", rows))
        state["state"].setdefault(indices[name], {})[key] = value
    optimizer.load_state_dict(state)
