"""`--optimizer` and `--lr_scheduler`, which take the place of the module's own."""

from types import MethodType
from typing import Any

from lightning.pytorch.cli import instantiate_class
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from moe_lightning.config.run_config import ClassSpec
from moe_lightning.errors import UserError, require, warn
from moe_lightning.training.module import LanguageModelModule


def replace_optimizers(
    module: LanguageModelModule, optimizer_spec: ClassSpec | None, scheduler_spec: ClassSpec | None
) -> None:
    """As LightningCLI does, but when the Trainer asks: only then does the model exist, and in its shards."""
    configure_own = type(module).configure_optimizers
    if optimizer_spec and configure_own is not LanguageModelModule.configure_optimizers:
        warn(f"--optimizer takes the place of {type(module).__name__}.configure_optimizers")

    def configure_optimizers(self: LanguageModelModule) -> Any:
        optimizer = _build(self.parameters(), optimizer_spec) if optimizer_spec else configure_own(self)
        if not scheduler_spec:
            return optimizer
        require(
            isinstance(optimizer, Optimizer),
            "--lr_scheduler needs configure_optimizers to return an optimiser alone",
        )
        scheduler = _build(optimizer, scheduler_spec)
        timing = {"interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau):
            timing = {"monitor": getattr(scheduler, "monitor", "val/loss")}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **timing}}

    module.configure_optimizers = MethodType(configure_optimizers, module)  # type: ignore[method-assign]


def _build(first_argument: Any, spec: ClassSpec) -> Any:
    try:
        return instantiate_class(first_argument, dict(spec))
    except (TypeError, ValueError) as error:
        raise UserError(f"{spec['class_path']}: {error}") from error
