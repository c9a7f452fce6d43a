"""What a balancer can do."""

from torch import Tensor

from moe_lightning.model.architecture import MoEConfig
from moe_lightning.model.routing import Routing


class Balancer:
    """Steers routing by an auxiliary loss, by the router's selection bias, or both.

    Override what you need. Each method sees one MoE layer, and is called in training only. A balancer
    keeps no state: that is what makes it exact across resumes, accumulation and processes.
    """

    weight: float = 1.0  # multiplies `loss` in the objective

    def check(self, moe: MoEConfig) -> None:
        """Raise a UserError if this balancer cannot work with `moe`."""

    def statistic(self, routing: Routing, bias: Tensor) -> Tensor | None:
        """Something to add up over all processes and over the optimiser step's micro-batches."""
        return None

    def loss(self, routing: Routing, total: Tensor | None) -> Tensor | None:
        """This layer's unweighted term. `total` is the sum of `statistic` so far in this step."""
        return None

    def next_bias(self, bias: Tensor, total: Tensor) -> Tensor | None:
        """The selection bias, [experts], after an optimiser step whose statistics came to `total`."""
        return None
