"""Auxiliary losses and bias rules: functions of a Routing. docs/reference/routing.md has the formulas."""

from moe_lightning.balancers.base import Balancer
from moe_lightning.balancers.biases import QuantileBias, SignBias, TargetBias
from moe_lightning.balancers.losses import (
    AdaptiveL1,
    AdaptiveLift,
    RouterEntropy,
    SwitchLoss,
    UsageMSE,
    ZLoss,
)

__all__ = [
    "AdaptiveL1",
    "AdaptiveLift",
    "Balancer",
    "QuantileBias",
    "RouterEntropy",
    "SignBias",
    "SwitchLoss",
    "TargetBias",
    "UsageMSE",
    "ZLoss",
]

BUILT_IN_BALANCERS: dict[str, type[Balancer]] = {
    cls.__name__: cls
    for cls in (
        SwitchLoss,
        ZLoss,
        UsageMSE,
        RouterEntropy,
        AdaptiveL1,
        AdaptiveLift,
        SignBias,
        QuantileBias,
        TargetBias,
    )
}
