"""What each parameter is for, judged by its shape and by the modules that hold it. Names play no part."""

from typing import Literal

from torch import nn

from moe_lightning.model.block import Block
from moe_lightning.model.feedforward import FeedForward
from moe_lightning.model.routers import Router

Role = Literal[
    "router",  # anything inside a router
    "embedding",
    "vector",  # gains and biases, also when they are stacked
    "hidden_matrix",  # a matrix inside a block, or a stack of them
    "other_weight",  # the head, any other matrix outside the blocks, and convolutions
]


def parameter_roles(model: nn.Module) -> dict[nn.Parameter, Role]:
    """The role of each parameter, in the order of `model.parameters()`."""
    roles = {}
    for name, parameter in model.named_parameters():
        path = name.split(".")
        holders = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        roles[parameter] = _role(parameter, holders)
    return roles


def _role(parameter: nn.Parameter, holders: list[nn.Module]) -> Role:
    """`holders` runs from the model down to the parameter's own module."""
    owner = holders[-1]
    if any(isinstance(holder, Router) for holder in holders):
        return "router"
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return "embedding"
    if parameter.ndim < 2 or isinstance(owner, nn.LayerNorm | nn.RMSNorm):
        return "vector"
    if isinstance(owner, FeedForward) and (parameter is owner.b_in or parameter is owner.b_out):
        return "vector"
    if isinstance(owner, nn.Conv1d | nn.ConvTranspose1d) or parameter.ndim > 3:
        return "other_weight"
    if min(parameter.shape[-2:]) == 1 and not isinstance(owner, nn.Linear | FeedForward):
        return "vector"  # such as a gain of [heads, 1, 1], shaped to broadcast
    is_in_block = any(isinstance(holder, Block | FeedForward) for holder in holders)
    return "hidden_matrix" if is_in_block else "other_weight"
