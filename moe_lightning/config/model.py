"""The `model` settings, which are the arguments of the LightningModule."""

import copy
from dataclasses import dataclass, fields
from typing import Any

from moe_lightning.config.optim import OptimConfig
from moe_lightning.model.architecture import Architecture
from moe_lightning.setting import Effect, section, setting

DEFAULT_BALANCERS = {"load": {"class_path": "SwitchLoss", "init_args": {"weight": 0.01}}}


@dataclass(frozen=True)
class ModelConfig:
    """A causal language model, dense or MoE, and how it is trained.

    Args:
        arch: All that decides the function the model computes.
        balancers: What keeps the experts evenly used. Each has a name of your choice, and is
            {class_path, init_args} or null. Built in: SwitchLoss, ZLoss, UsageMSE, RouterEntropy, AdaptiveL1,
            AdaptiveLift, SignBias, QuantileBias, TargetBias. As flags: --model.balancers.NAME=CLASS,
            --model.balancers.NAME.weight=0.1, --model.balancers.NAME=null.
        optim: The optimiser and its schedule.
        backend: How the experts are computed: auto, sorted, grouped_mm or triton. With reference, the whole
            model runs in plain torch.
        compile: Run each block through torch.compile.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        train_only: Train only the weights whose names match these patterns, such as ["*.router.*"].
            null trains all.
        check_causality: Refuse a class of your own that sees later tokens or other rows, or that computes
            something else with a cache. If false, every report says so.
    """

    arch: Architecture = section(Architecture, Effect.MODEL)
    balancers: dict[str, Any] = section(lambda: copy.deepcopy(DEFAULT_BALANCERS), Effect.ADJUSTABLE)
    optim: OptimConfig = section(OptimConfig, Effect.ADJUSTABLE)
    backend: str = setting("auto", Effect.NONE)
    compile: bool = setting(False, Effect.NONE)
    activation_checkpointing: bool = setting(False, Effect.NONE)
    train_only: list[str] | None = None
    check_causality: bool = setting(True, Effect.NONE)

    def arguments(self) -> dict[str, Any]:
        """The settings as the module's constructor takes them."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to_dict(self) -> dict[str, Any]:
        values = copy.deepcopy(self.arguments())
        return {**values, "arch": self.arch.to_dict(), "optim": self.optim.to_dict()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "ModelConfig":
        values = dict(values)
        values["arch"] = Architecture.from_dict(values.get("arch", {}))
        values["optim"] = OptimConfig.from_dict(values.get("optim", {}))
        return cls(**values)
