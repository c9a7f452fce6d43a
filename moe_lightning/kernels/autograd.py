"""What a hand-written kernel must know of autograd and of torch's other transforms."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad

Backward = TypeVar("Backward", bound=Callable[..., Any])

TRACING_MODES = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)


class Context(Protocol):
    """What a Function's forward pass leaves for its backward pass."""

    saved_tensors: tuple[Any, ...]  # each a Tensor or None, as it was saved
    needs_input_grad: tuple[bool, ...]
    settings: Any  # whatever else that Function keeps
    layouts: list[tuple[torch.Size, torch.dtype] | None]  # see native.saving.save

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


def first_order(backward: Backward) -> Backward:
    """Mark a backward pass that autograd cannot differentiate, so that trying to is an error.

    torch's `once_differentiable` is not enough: `autograd.grad` never meets its error, and leaves terms out.
    """

    @functools.wraps(backward)
    def checked(ctx: Context, *grads: Tensor) -> object:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the fast paths have no second derivatives, so they refuse create_graph=True. "
                'Set model.backend = "reference"'
            )
        return backward(ctx, *grads)

    return cast(Backward, checked)


def is_transformed() -> bool:
    """Whether torch.func, forward-mode derivatives or a tracer must see every operation."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    if torch.compiler.is_dynamo_compiling():  # the kernels have variants that torch.compile can trace
        return False
    return torch._C._is_tracing() or _in_tracing_mode()


def _in_tracing_mode() -> bool:
    if not torch._C._len_torch_dispatch_stack():
        return False
    return any(torch._C._get_dispatch_mode(mode) for mode in TRACING_MODES)


def has_values(tensor: Tensor) -> bool:
    """Whether Python may read the values. It may not for a meta or fake tensor, or under vmap or make_fx."""
    if torch.compiler.is_compiling():
        return True
    if tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor) or _in_tracing_mode():
        return False
    transforms = get_interpreter_stack() or ()
    return not any(transform.key() == TransformType.Vmap for transform in transforms)
