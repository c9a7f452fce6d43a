"""Builds one part of the model: the built-in class, or the subclass that `arch.parts` names."""

from typing import TypeVar

from torch import nn

from moe_lightning.class_paths import construct, find_class
from moe_lightning.model.part_settings import PartConfig

Part = TypeVar("Part", bound=nn.Module)


def build_part(own: PartConfig | None, built_in: type[Part], *args: object) -> Part:
    if own is None:
        return built_in(*args)
    return construct(find_class(own.class_path, built_in, {}), *args, init_args=own.init_args)


def own_classes_in(module: nn.Module) -> set[type]:
    """The classes of its modules that come neither from this package nor from torch."""
    found = set()
    for cls in {type(each) for each in module.modules()}:
        for base in cls.__mro__:  # FSDP puts a class of torch's in front of a module's own
            is_module = issubclass(base, nn.Module)
            if is_module and base.__module__.partition(".")[0] not in ("moe_lightning", "torch"):
                found.add(base)
                break
    return found
