"""Auxiliary losses. f is each expert's share of assignments, and P its mean router probability."""

from typing import Literal

from torch import Tensor

from moe_lightning.balancers.base import Balancer
from moe_lightning.model.architecture import require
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
        shares = (
            routing.shares() if total is None else (total / total.sum().clamp(min=1)).to(routing.probs.dtype)
        )
        return routing.num_experts * (shares * routing.token_mean(routing.probs)).sum()

    @staticmethod
    def _sequence_loss(routing: Routing) -> Tensor:
        mask = routing.mask.to(routing.probs.dtype)[:, None]
        chosen = routing.probs.new_zeros(routing.probs.shape).scatter(-1, routing.experts, 1.0)
        tokens, counts, mass = (  # each [batch, ...]
            values.unflatten(0, routing.shape).sum(1)
            for values in (mask, chosen * mask, routing.probs * mask)
        )
        per_sequence = (counts * mass / (routing.top_k * tokens.clamp(min=1) ** 2)).sum(-1)
        return routing.num_experts * per_sequence.sum() / (tokens > 0).sum().clamp(min=1)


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
