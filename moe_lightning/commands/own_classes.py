"""The user's own module, DataModule, optimiser and scheduler under `fit`."""

import warnings
from collections.abc import Collection
from types import MethodType
from typing import Any, TypeVar

from lightning.pytorch.cli import instantiate_class
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from moe_lightning.class_paths import find_class
from moe_lightning.commands.config import Arguments, Layer, lookup, merged
from moe_lightning.commands.parsing import Parser
from moe_lightning.errors import SetupWarning, UserError, require
from moe_lightning.training.module import LanguageModelModule

T = TypeVar("T")
SCHEDULE_KEYS = ("schedule", "warmup_steps", "warmup_fraction", "decay_fraction", "final_lr_fraction")


def chosen_class(config: Layer, section: str, base: type[T], default: type[T]) -> type[T]:
    require(isinstance(config.setdefault(section, {}), dict), f"{section} must hold `key: value` settings")
    class_path = config[section].get("class_path") or default.__name__
    return find_class(str(class_path), base, {default.__name__: default})


def parameter_names(cls: type) -> list[str]:
    """With those that its **kwargs hand on."""
    return list(
        dict.fromkeys(n.partition(".")[0] for n in Parser().add_class_arguments(cls, fail_untyped=False))
    )


def settings_for_other_class(arguments: Arguments, section: str, names: Collection[str]) -> list[str]:
    """What config files set before the class was named, and it does not take. As in any LightningCLI,
    those settings go with the class that they were for."""
    layers = arguments.layers
    named = max((i for i, layer in enumerate(layers) if lookup(layer, f"{section}.class_path")), default=0)
    first_kept = min(named, len(arguments.files))
    before, since = (merged(part).get(section) or {} for part in (layers[:first_kept], layers[first_kept:]))
    return [key for key in before if key not in (*names, *since, "class_path")]


def check_optimizer_flags(arguments: Arguments, config: Layer) -> None:
    for key in arguments.flagged("model.optim") or {}:
        if config.get("optimizer") or (config.get("lr_scheduler") and key in SCHEDULE_KEYS):
            name = "optimizer" if config.get("optimizer") else "lr_scheduler"
            raise UserError(f"--model.optim.{key} would do nothing, since --{name} takes its place. Drop one")


def replace_optimizers(module: LanguageModelModule, optimizer: Layer | None, scheduler: Layer | None) -> None:
    """As LightningCLI does, but when the Trainer asks: only then does the model exist, and in its shards."""
    configure = type(module).configure_optimizers
    if optimizer and configure is not LanguageModelModule.configure_optimizers:
        message = f"--optimizer takes the place of {type(module).__name__}.configure_optimizers"
        warnings.warn(message, SetupWarning, stacklevel=1)

    def configure_optimizers(self: LanguageModelModule) -> Any:
        try:
            made = instantiate_class(self.parameters(), optimizer) if optimizer else configure(self)
            if not scheduler:
                return made
            require(isinstance(made, Optimizer), "it needs configure_optimizers to return an optimiser alone")
            steps = instantiate_class(made, scheduler)
        except (TypeError, ValueError) as error:
            raise UserError(f"optimizer or lr_scheduler: {error}") from error
        if isinstance(steps, ReduceLROnPlateau):
            timing = {"monitor": getattr(steps, "monitor", "val/loss")}
        else:
            timing = {"interval": "step"}
        return {"optimizer": made, "lr_scheduler": {"scheduler": steps, **timing}}

    module.configure_optimizers = MethodType(configure_optimizers, module)  # type: ignore[method-assign]
