"""Auxiliary losses. f is each expert's share of assignments, and P its mean router probability."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from moe_lightning.balancers.base import Balancer
from moe_lightning.errors import require
from moe_lightning.model.architecture import MoEConfig
from moe_lightning.model.routing import Routing


class SwitchLoss(Balancer):
    """experts * sum(f * P), which is 1 in balance for any top_k (Fedus et al. 2021).

    `scope` says over which tokens f is taken: each sequence (DeepSeek-V3), the micro-batch, or all
    processes and the step's micro-batches so far (Qiu et al. 2025).
    """

    def __init__(
        self, weight: float = 0.01, scope: Literal["sequence", "micro_batch", "global"] = "micro_batch"
    ) -> None:
        require(scope in ("sequence", "micro_batch", "global"), f"SwitchLoss has no scope {scope!r}")
        self.weight = weight
        self.scope = scope

    def statistic(self, routing: Routing, bias: Tensor) -> Tensor | None:
        return routing.counts() if self.scope == "global" else None

    def loss(self, routing: Routing, total: Tensor | None) -> Tensor:
        if self.scope == "sequence":
            return self._sequence_loss(routing)
        if total is None:
            shares = routing.shares()
        else:
            shares = (total / total.sum().clamp(min=1)).to(routing.probs.dtype)
        return routing.num_experts * (shares * routing.token_mean(routing.probs)).sum()

    @staticmethod
    def _sequence_loss(routing: Routing) -> Tensor:
        mask = routing.mask.to(routing.probs.dtype)[:, None]
        assigned = routing.assigned().to(mask.dtype)
        chosen = routing.probs.new_zeros(routing.probs.shape).scatter(-1, routing.experts, assigned)

        def sum_per_sequence(values: Tensor) -> Tensor:
            return values.unflatten(0, routing.shape).sum(1)

        tokens = sum_per_sequence(mask)  # [batch, 1]
        slots = sum_per_sequence(assigned.sum(-1, keepdim=True))  # [batch, 1]
        counts = sum_per_sequence(chosen)  # [batch, experts]
        summed_probs = sum_per_sequence(routing.probs * mask)  # [batch, experts]
        slots_per_token = slots.clamp(min=1) / tokens.clamp(min=1)
        per_sequence = (counts * summed_probs / (slots_per_token * tokens.clamp(min=1) ** 2)).sum(-1)
        sequences = (tokens > 0).sum().clamp(min=1)
        return routing.num_experts * per_sequence.sum() / sequences


class ZLoss(Balancer):
    """The mean of logsumexp(logits) squared, which keeps router logits small (Zoph et al. 2022)."""

    def __init__(self, weight: float = 0.001) -> None:
        self.weight = weight

    def loss(self, routing: Routing, total: Tensor | None) -> Tensor:
        return routing.token_mean(routing.logits.logsumexp(-1).square())


class UsageMSE(Balancer):
    """The mean over experts of (f - 1 / experts) squared. Counts have no gradient, so it goes through P."""

    def __init__(self, weight: float = 0.01) -> None:
        self.weight = weight

    def loss(self, routing: Routing, total: Tensor | None) -> Tensor:
        probs = routing.token_mean(routing.probs)
        shares = routing.shares() + (probs - probs.detach())
        return (shares - 1 / routing.num_experts).square().mean()


class RouterEntropy(Balancer):
    """The router's mean entropy. A negative weight rewards spreading out; a positive one sharpens."""

    def __init__(self, weight: float = -0.01) -> None:
        self.weight = weight

    def loss(self, routing: Routing, total: Tensor | None) -> Tensor:
        return routing.entropy()


class AdaptiveL1(Balancer):
    """ReMoE's L1 term on the scores, each weighted by its expert's load (Wang et al. 2025).

    After each step `weight` is multiplied by `factor` if tokens took more experts than the target, in the
    mean over layers, and divided by it if they took fewer.
    """

    # While the target is out of reach, the weight must not drift so far that it cannot come back.
    MIN_WEIGHT = 1e-8
    MAX_WEIGHT = 1e4

    def __init__(self, weight: float = 1e-8, factor: float = 1.2) -> None:
        require(
            weight > 0 and factor >= 1,
            f"{type(self).__name__} needs a weight above 0, and a factor of 1 or more",
        )
        self.weight = weight
        self.factor = factor

    def check(self, moe: MoEConfig) -> None:
        require(
            moe.expected_experts < moe.top_k and moe.router.class_path not in ("Router", "TopPRouter"),
            f"{type(self).__name__} needs a router that leaves out experts with a score of 0, such as "
            "ReLURouter, and model.arch.moe.target_experts below top_k",
        )

    def statistic(self, routing: Routing, bias: Tensor) -> Tensor:
        """How many tokens give each expert a score, even past top_k. Then the filled slots and the tokens."""
        scored = ((routing.scores > 0) & routing.mask[:, None]).sum(0)
        return torch.cat([scored, routing.assigned().sum()[None], routing.mask.sum()[None]])

    def loss(self, routing: Routing, total: Tensor | None) -> Tensor:
        return (self._load(total) * routing.token_mean(routing.scores)).sum()

    def _load(self, total: Tensor | None) -> Tensor:
        """[experts]: 1 for an even share of the target, over all processes and the step so far."""
        assert total is not None
        scored = total[:-2]
        tokens = total[-1]
        return scored / tokens.clamp(min=1) * (self.moe.num_experts / self.moe.expected_experts)

    def update(self, totals: Sequence[Tensor]) -> None:
        if not totals:
            return
        slots, tokens = torch.stack([total[-2:] for total in totals]).sum(0).tolist()
        if tokens == 0:
            return
        error = self._error(slots / tokens)
        if error == 0:
            return
        weight = self.weight * self.factor if error > 0 else self.weight / self.factor
        self.weight = min(max(weight, self.MIN_WEIGHT), self.MAX_WEIGHT)

    def _error(self, mean: float) -> float:
        """How far the mean number of experts is off. It is positive if the term should be stronger."""
        return mean - self.moe.expected_experts


class AdaptiveLift(AdaptiveL1):
    """Raises the mean number of experts, which `AdaptiveL1` can only lower. It is not part of ReMoE.

    It raises the negative logits of the experts that have less than their share of the target. Its weight
    grows only while the mean is more than 3% short.
    """

    MIN_WEIGHT = 1e-5

    def __init__(self, weight: float = 1e-5, factor: float = 1.2) -> None:
        super().__init__(weight, factor)

    def loss(self, routing: Routing, total: Tensor | None) -> Tensor:
        shortfall = (1 - self._load(total)).relu()
        return (shortfall * routing.token_mean((-routing.logits).relu())).mean()

    def _error(self, mean: float) -> float:
        return 0.97 * self.moe.expected_experts - mean
