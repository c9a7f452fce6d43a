"""Keeps torch.compile out of functions whose control flow follows the routing."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def opaque(shapes: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make the function one operator for the compiler, with results shaped like those of `shapes`.

    Eager code calls it directly, and does not pay for the dispatcher.
    """

    def register(function: Function) -> Function:
        operator = torch.library.custom_op(f"moe_lightning::{function.__name__}", function, mutates_args=())
        operator.register_fake(shapes)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return operator(*args) if torch.compiler.is_compiling() else function(*args)

        return cast(Function, call)

    return register
