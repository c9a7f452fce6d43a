"""Finds the class that a `class_path` names: one of ours by its bare name, or the user's own."""

import inspect
import os
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any, TypeVar

from moe_lightning.errors import UserError

T = TypeVar("T")


def find_class(class_path: str, base: type[T], built_in: Mapping[str, type[T]]) -> type[T]:
    if class_path in built_in:
        return built_in[class_path]
    module, _, name = class_path.rpartition(".")
    if not module:
        raise UserError(
            f"class_path {class_path!r} is not a {base.__name__}. "
            f"Choose from {', '.join(built_in)}, or name your own as my_file.MyClass"
        )
    if os.getcwd() not in sys.path:  # `python -m` looks in the working folder; the console script does not
        sys.path.append(os.getcwd())
    try:
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"class_path {class_path!r} cannot be imported ({error}). "
            "Put its file in the working folder or on PYTHONPATH"
        ) from error
    if not isinstance(found, type) or not issubclass(found, base):
        raise UserError(f"class_path {class_path!r} must name a subclass of {base.__name__}")
    return found


def construct(cls: type[T], *args: Any, init_args: Mapping[str, Any]) -> T:
    try:
        inspect.signature(cls).bind(*args, **init_args)
    except TypeError as error:
        raise UserError(f"init_args do not fit {cls.__name__}: {error}") from error
    return cls(*args, **init_args)
