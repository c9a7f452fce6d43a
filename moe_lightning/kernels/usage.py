"""Tells which code really ran, so that a run can record it and a verdict on time can take it into account.

The answers come from what each object noted as it ran. A method that noted nothing, because it was compiled
or because an override never called it, is judged by the rules that choose its kernel.
"""

import inspect
from collections.abc import Iterator

from torch import nn

from moe_lightning.kernels.backends import decide
from moe_lightning.kernels.fast_path import FastPath, HasFastPaths, describe_replacement
from moe_lightning.kernels.interfaces import Experts, LanguageModel


def bypassed_fast_paths(*owners: object) -> dict[str, str]:
    """The methods of these models and optimisers that ran without their fast path, each with the reason.

    For example {"Experts.forward": "edited"}. It is empty for unchanged code and for the reference back end.
    """
    reasons: dict[str, str] = {}
    for owner in owners:
        for part in _parts_with_fast_paths(owner):
            reasons |= part.usage.bypassed
            for name, path in part.fast_paths.items():
                if part.backend == "reference" or path.name in part.usage.called:
                    continue
                reason = _standing_reason(part, name, path)
                if reason is not None:
                    reasons[path.name] = reason
    return dict(sorted(reasons.items()))


def expert_backend_used(model: LanguageModel) -> str | None:
    """The experts' path in the latest forward pass in training mode, or None for a dense model.

    It is "reference" if any layer's experts ran as plain torch. Different fast paths are joined with a "+".
    """
    used = {_backend_of(layer.experts, model) for layer in model.moe_layers()}
    if not used:
        return None
    if "reference" in used:
        return "reference"
    return "+".join(sorted(used))


def _parts_with_fast_paths(owner: object) -> Iterator[HasFastPaths]:
    parts = owner.modules() if isinstance(owner, nn.Module) else [owner]
    for part in parts:
        if isinstance(part, HasFastPaths):
            yield part


def _standing_reason(part: HasFastPaths, name: str, path: FastPath) -> str | None:
    """Why the kernel of the method `name` cannot run for `part` as it is now."""
    if name in vars(part) or inspect.unwrap(getattr(type(part), name)) is not path.method:
        return describe_replacement(part, name, path.method)
    return path.bypass_reason(part)


def _backend_of(experts: Experts, model: LanguageModel) -> str:
    if not isinstance(experts, HasFastPaths):
        return "reference"
    path = experts.fast_paths["forward"]
    if path.name in experts.usage.training_paths:
        return experts.usage.training_paths[path.name]
    if _standing_reason(experts, "forward", path) is not None:
        return "reference"
    networks = experts.weights()
    dtype = model.training_dtype or networks.w_in.dtype
    return decide(experts.backend, networks.w_in.device, dtype, networks)[0]
