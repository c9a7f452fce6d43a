"""`model.train_only`: which weights are trained."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from moe_lightning.balancers.base import Balancer
from moe_lightning.errors import UserError, warn
from moe_lightning.model.transformer import CausalLM


def matches(name: str, patterns: Sequence[str] | None) -> bool:
    return patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns)


def freeze_others(model: CausalLM, patterns: Sequence[str] | None) -> None:
    """Weights whose names match no pattern get no gradient."""
    if patterns is None:
        return
    parameters = dict(model.named_parameters())
    if isinstance(patterns, str) or not patterns:
        raise UserError('model.train_only must be a list of patterns, such as ["*.router.*"], or null')
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in model.state_dict()):
            last_block = f"blocks.{len(model.blocks) - 1}."
            names = [name for name in parameters if name.startswith(last_block) or "blocks." not in name]
            raise UserError(
                f"model.train_only: {pattern!r} matches no weight. Their names are like {', '.join(names)}"
            )
    for name, parameter in parameters.items():
        if not matches(name, patterns):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("model.train_only matches no weight that has a gradient. Add a pattern")


def frozen_biases(
    model: CausalLM, patterns: Sequence[str] | None, balancers: Mapping[str, Balancer]
) -> set[int]:
    """The MoE layers, counted from 0, whose selection bias no balancer may move."""
    names = [f"blocks.{layer}.ffn.router.selection_bias" for layer in model.arch.moe_layers]
    frozen = {index for index, name in enumerate(names) if not matches(name, patterns)}
    movers = [name for name, each in balancers.items() if type(each).next_bias is not Balancer.next_bias]
    if frozen and movers:
        warn(
            f"model.train_only leaves the selection bias of {len(frozen)} layer(s) as it is, so the balancer "
            f"{movers[0]!r} does not move it. To let it, add '*.selection_bias'"
        )
    return frozen
