"""Lets a kernel run in a method's place, but only while it computes what that method says."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import nn

from moe_lightning.errors import warn
from moe_lightning.kernels.autograd import is_transformed
from moe_lightning.kernels.backends import check_backend
from moe_lightning.kernels.fingerprint import fingerprint

Function = Callable[..., Any]
Method = TypeVar("Method", bound=Function)

# The `fingerprint` of the code that each kernel was written for. After an edit of that code, the method runs
# as it is written. Once the kernel computes the same again, enter the new value, which the warning gives.
WRITTEN_FOR = {
    "Attention.attend": "46e3b7c3",
    "Attention.forward": "cc6fe259",
    "CausalLM.cross_entropy": "6c20268b",
    "Experts.forward": "a9d70fe1",
    "FeedForward.forward": "85c1a303",
    "MuonWithAdamW.update_matrices": "91971370",
    "RMSNorm.forward": "16ad8a72",
}
# The `forward` methods that a kernel knows how to compute without calling them.
KNOWN_FORWARDS: set[Function] = {nn.Linear.forward}


@dataclass
class Usage:
    """What the marked methods of one object have done, by names such as "Experts.forward".

    Compiled code writes nothing here, because torch.compile refuses side effects inside a checkpoint.
    """

    called: set[str] = field(default_factory=set)
    bypassed: dict[str, str] = field(default_factory=dict)  # why the method ran without its kernel
    training_paths: dict[str, str] = field(default_factory=dict)  # what ran its latest call in training


class HasFastPaths:
    """The base of a module or an optimiser that has methods marked `@fast_path`."""

    fast_paths: ClassVar[dict[str, "FastPath"]] = {}  # by the method's bare name, inherited ones too
    backend: str
    training = True  # a module sets its own, and an optimiser always trains

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.fast_paths = dict(cls.fast_paths)
        for name, attribute in vars(cls).items():
            if hasattr(attribute, "fast_path"):
                cls.fast_paths[name] = attribute.fast_path

    @functools.cached_property
    def usage(self) -> Usage:
        return Usage()

    def record_bypass(self, method: str, reason: str) -> None:
        if not torch.compiler.is_compiling():
            self.usage.bypassed[method] = reason

    def record_path(self, method: str, path: str) -> None:
        if self.training and not torch.compiler.is_compiling():
            self.usage.training_paths[method] = path


class BackendModule(HasFastPaths, nn.Module):
    """A module with a `backend`. Setting it also sets that of every module inside."""

    _backend = "auto"

    @property
    def backend(self) -> str:
        return self._backend

    @backend.setter
    def backend(self, name: str) -> None:
        check_backend(name)
        for module in self.modules():
            if isinstance(module, BackendModule):
                module._backend = name


class FastPath:
    """The code that one kernel stands for: a method, and what it `covers`."""

    def __init__(self, method: Function, covers: Sequence[Function]) -> None:
        self.name = method.__qualname__
        self.method = method
        self.fingerprint = fingerprint([method, *covers])
        self.is_edited = self.fingerprint is None or self.fingerprint != WRITTEN_FOR.get(self.name)
        self.namespace = method.__globals__
        self.functions: dict[str, Function] = {}
        self.methods: dict[str, Function] = {}
        for covered in covers:
            if covered.__name__ == "forward":
                KNOWN_FORWARDS.add(covered)
            elif covered.__name__ == covered.__qualname__:
                self.functions[covered.__name__] = covered
            else:
                self.methods[covered.__name__] = covered

    def bypass_reason(self, owner: object) -> str | None:
        """Why the kernel may not run for `owner`, or None if it may."""
        if self.is_edited:
            return "edited"
        for name, method in self.methods.items():
            if name in owner.__dict__ or getattr(type(owner), name) is not method:
                return f"{name} is {describe_replacement(owner, name, method)}"
        for name, function in self.functions.items():
            if self.namespace[name] is not function:
                return f"{name} is patched"
        return None


def describe_replacement(owner: object, name: str, original: Function) -> str:
    """How the method `name` of `owner` came to be another than `original`."""
    if name not in owner.__dict__ and not torch.compiler.is_compiling():
        defining_class = next(cls for cls in type(owner).__mro__ if name in vars(cls))
        if original.__qualname__ != f"{defining_class.__qualname__}.{name}":
            return f"overridden by {defining_class.__module__}.{defining_class.__qualname__}"
    return "patched"


def reason_to_call(module: nn.Module) -> str | None:
    """Why a kernel must call this module, or None if it may read the module's weights instead."""
    if getattr(module.forward, "__func__", None) not in KNOWN_FORWARDS:
        return "has another forward"
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or nn.modules.module._has_any_global_hook()
    ):
        return "has a hook"
    return None


def fast_path(kernel: Function, covers: Sequence[Function] = ()) -> Callable[[Method], Method]:
    """Mark a method that `kernel` may compute. It gets the same arguments, and may return NotImplemented.

    `covers` lists what the method calls and the kernel does not: functions, methods of the same class, and
    the `forward` of submodules. For a submodule, the kernel must ask `reason_to_call`.

    The method runs as written under `backend="reference"`, under a transform that cannot see into a kernel,
    and once it or anything that it covers has been edited, overridden or patched.
    """

    def decorate(method: Method) -> Method:
        path = FastPath(method, covers)

        @functools.wraps(method)
        def choose(self: HasFastPaths, *args: object, **kwargs: object) -> object:
            if may_use_kernel(self, path):
                result = kernel(self, *args, **kwargs)
                if result is not NotImplemented:
                    return result
            self.record_path(path.name, "reference")
            return method(self, *args, **kwargs)

        vars(choose)["fast_path"] = path
        return cast(Method, choose)

    return decorate


def may_use_kernel(owner: HasFastPaths, path: FastPath) -> bool:
    is_eager = not torch.compiler.is_compiling()
    if is_eager:
        owner.usage.called.add(path.name)
    if owner.backend == "reference" or is_transformed():
        return False
    reason = path.bypass_reason(owner)
    if reason is None:
        return True
    owner.record_bypass(path.name, reason)
    if path.is_edited and is_eager:
        warn(
            f"{path.name} has been edited ({path.fingerprint}), so it runs as written, without its fast path"
        )
    return False
