"""What a user's code has added to a model. That shows in 16 bits, where a small change of logits does not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from moe_lightning.model.parts import own_classes_in

LIBRARIES = ("moe_lightning", "torch", "lightning")


@contextmanager
def additions_to(model: nn.Module) -> Iterator[set[object]]:
    """The user's classes, patched methods and hooks, as a set that the forward pass inside completes.

    A hook counts only if it returns a value, since others merely watch.
    """
    found: set[object] = set(own_classes_in(model))
    hooks = []
    for module in model.modules():
        for name, value in vars(module).items():
            if callable(getattr(type(module), name, None)) and _is_users(value):
                found.add((module, name))
        for table in (module._forward_pre_hooks, module._forward_hooks):
            hooks += [(table, key, hook) for key, hook in table.items() if _is_users(hook)]

    def watched(key: int, hook: Callable[..., Any], *arguments: Any) -> Any:
        result = hook(*arguments)
        if result is not None:
            found.add(key)
        return result

    for table, key, hook in hooks:
        table[key] = partial(watched, key, hook)
    try:
        yield found
    finally:
        for table, key, hook in hooks:
            if key in table:  # a hook may have removed itself
                table[key] = hook


def _is_users(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return callable(function) and package not in LIBRARIES
