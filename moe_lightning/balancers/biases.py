"""Loss-free balancing: rules that move the router's selection bias once per optimiser step."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from moe_lightning.balancers.base import Balancer
from moe_lightning.errors import require
from moe_lightning.model.architecture import VARYING_ROUTERS, MoEConfig
from moe_lightning.model.routing import Routing


class SignBias(Balancer):
    """Move each bias by `rate` against its expert's excess load (Wang et al. 2024)."""

    def __init__(self, rate: float = 0.001) -> None:
        require(rate >= 0, f"SignBias's rate must be 0 or more, not {rate}")
        self.rate = rate

    def statistic(self, routing: Routing, bias: Tensor) -> Tensor:
        return routing.counts()

    def next_bias(self, bias: Tensor, total: Tensor) -> Tensor:
        shortfall = total.sum() - len(total) * total  # the mean less each load, scaled to whole numbers
        return bias + self.rate * shortfall.sign().to(bias.dtype)


class QuantileBias(Balancer):
    """Set each bias to where its expert would have had an even share of the last step's tokens."""

    def check(self, moe: MoEConfig) -> None:
        require(moe.top_k < moe.num_experts, "QuantileBias needs model.arch.moe.top_k below num_experts")
        require(
            not moe.zero_experts and moe.router.class_path != "ReLURouter",
            "QuantileBias needs real experts to compete for each slot, which they do not with zero_experts "
            "or ReLURouter. Remove it from model.balancers",
        )

    def statistic(self, routing: Routing, bias: Tensor) -> Tensor:
        # An expert wins a token when its biased score is above the best one that was left out.
        biased = routing.scores + bias
        slots = routing.assigned().sum(-1, keepdim=True)  # [tokens, 1]
        best_left_out = biased.topk(routing.top_k + 1).values.gather(-1, slots)
        bias_to_win = (best_left_out - routing.scores).masked_fill(slots == 0, torch.inf)
        even_share = slots.sum(0) // routing.num_experts
        quantile = _sorted_row(bias_to_win, even_share)
        # The last entry counts the batches, so that the sum can become their mean.
        return torch.where(slots.any(), torch.cat([quantile, quantile.new_ones(1)]), 0.0)

    def next_bias(self, bias: Tensor, total: Tensor) -> Tensor:
        quantile = total[:-1] / total[-1]
        return torch.where(total[-1] > 0, quantile - quantile.mean(), bias).to(bias.dtype)


class TargetBias(Balancer):
    """Move each real expert's bias in proportion to how far it is from its share of the target, so that
    zero-computation experts get the rest (LongCat-Flash, Meituan 2025).

    The experts' common error, which decides the mean, has a rate of its own: `rate` alone would either hold
    the mean too slowly for a short run, or swing tokens between experts. Equal rates give the paper's rule.
    """

    DEFAULT_COMMON_RATES: ClassVar = {"softmax": 0.3, "sigmoid": 1.5}  # sigmoid scores lie further apart

    def __init__(self, rate: float = 0.05, common_rate: float | None = None) -> None:
        require(
            rate >= 0 and (common_rate is None or common_rate >= 0), "TargetBias's rates must be 0 or more"
        )
        self.rate = rate
        self.common_rate = common_rate

    def check(self, moe: MoEConfig) -> None:
        require(
            moe.expected_experts < moe.top_k and moe.router.class_path not in VARYING_ROUTERS,
            "TargetBias needs model.arch.moe.zero_experts, and target_experts below top_k",
        )

    def statistic(self, routing: Routing, bias: Tensor) -> Tensor:
        return torch.cat([routing.counts(), routing.mask.sum()[None]])

    def next_bias(self, bias: Tensor, total: Tensor) -> Tensor:
        counts = total[:-1]
        tokens = total[-1]
        target = tokens * (self.moe.expected_experts / self.moe.num_experts)
        error = ((target - counts) / (self.moe.top_k * tokens.clamp(min=1))).to(bias.dtype)
        common_rate = self.common_rate
        if common_rate is None:
            common_rate = self.DEFAULT_COMMON_RATES[self.moe.router.score]
        return bias + self.rate * (error - error.mean()) + common_rate * error.mean()


def _sorted_row(values: Tensor, index: Tensor) -> Tensor:
    """The row at `index` once each column is sorted."""
    if values.device.type != "cpu":  # reading the index would wait for the device
        return values.sort(dim=0).values.index_select(0, index)[0]
    row = int(index)  # a full sort would add a tenth to a small model's step
    columns = values.detach().T.contiguous().numpy()
    return torch.from_numpy(np.partition(columns, row)[:, row])
