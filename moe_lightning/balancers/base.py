"""What a balancer can do."""

from collections.abc import Sequence

from torch import Tensor

from moe_lightning.errors import UserError
from moe_lightning.model.architecture import MoEConfig
from moe_lightning.model.routing import Routing


class Balancer:
    """Steers routing by an auxiliary loss, by the router's selection bias, or both.

    Override what you need. All but `update` see one MoE layer, and all are called in training only.
    Attributes that change in training are its state, which is checkpointed. Change them only in
    `update`, so that they do not depend on gradient accumulation or on the number of processes.
    """

    weight: float = 1.0  # multiplies `loss` in the objective
    moe: MoEConfig  # the settings of the layer at hand, once training has been set up

    def check(self, moe: MoEConfig) -> None:
        """Raise a UserError if this balancer cannot work with `moe`. Where layers differ, it skips those."""

    def statistic(self, routing: Routing, bias: Tensor) -> Tensor | None:
        """Something to add up over all processes and over the optimiser step's micro-batches."""
        return None

    def loss(self, routing: Routing, total: Tensor | None) -> Tensor | None:
        """This layer's unweighted term. `total` is the sum of `statistic` so far in this step."""
        return None

    def next_bias(self, bias: Tensor, total: Tensor) -> Tensor | None:
        """The selection bias, [experts], after an optimiser step whose statistics came to `total`."""
        return None

    def update(self, totals: Sequence[Tensor]) -> None:
        """Change the state after an optimiser step. `totals` has each layer's summed `statistic`, if any."""


def suitable_layers(balancer: Balancer, layers: Sequence[MoEConfig]) -> list[int]:
    """The indices of the `layers` that pass the balancer's check."""
    suitable = []
    for index, moe in enumerate(layers):
        try:
            balancer.check(moe)
        except UserError:
            continue
        suitable.append(index)
    return suitable
