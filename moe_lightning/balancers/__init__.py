"""Auxiliary losses and bias rules: functions of a Routing. docs/routing.md has the formulas."""

from moe_lightning.balancers.base import Balancer
from moe_lightning.balancers.biases import QuantileBias, SignBias
from moe_lightning.balancers.losses import RouterEntropy, SwitchLoss, UsageMSE, ZLoss

__all__ = ["Balancer", "QuantileBias", "RouterEntropy", "SignBias", "SwitchLoss", "UsageMSE", "ZLoss"]

BUILT_IN_BALANCERS: dict[str, type[Balancer]] = {
    cls.__name__: cls for cls in (SwitchLoss, ZLoss, UsageMSE, RouterEntropy, SignBias, QuantileBias)
}
