"""The Mixture-of-Experts layer: route, dispatch, compute, combine."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_lightning.kernels.backends import run_experts
from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.capacity import apply_capacity
from moe_lightning.model.feedforward import FeedForward
from moe_lightning.model.routers import build_router
from moe_lightning.model.routing import Routing


class Work(NamedTuple):
    """What this process's experts have to compute, and how the result gets back to its tokens."""

    rows: Tensor  # [rows, d_model]
    experts: Tensor  # [rows, k], indices into `networks`
    weights: Tensor  # [rows, k]
    networks: FeedForwardWeights
    combine: Callable[[Tensor], Tensor]  # [rows, d_model] -> [tokens, d_model]


def dispatch_locally(x: Tensor, routing: Routing, networks: FeedForwardWeights) -> Work:
    """With every expert in this process, no token has to travel. Expert parallelism replaces this."""
    return Work(x, routing.experts, routing.weights, networks, lambda computed: computed)


class MoELayer(nn.Module):
    """Sparsely gated experts (Shazeer et al. 2017), beside optional shared ones (Dai et al. 2024)."""

    def __init__(self, arch: Architecture, layer: int = 0, backend: str = "auto") -> None:
        super().__init__()
        assert arch.moe is not None
        self.backend = backend
        self.capacity_factor = arch.moe.capacity_factor
        self.dispatch: Callable[[Tensor, Routing, FeedForwardWeights], Work] = dispatch_locally
        self.router = build_router(arch, layer)
        self.experts = FeedForward(arch, arch.d_expert, arch.moe.num_experts)
        shared_width = arch.moe.shared_experts * arch.d_expert  # their sum is one wider network
        self.shared = FeedForward(arch, shared_width) if shared_width else None

    def forward(
        self,
        x: Tensor,
        token_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        stats_mask: Tensor | None = None,
    ) -> tuple[Tensor, Routing]:
        """`x` is [batch, time, d_model], the rest [batch, time]. See `CausalLM.forward` for the masks."""
        tokens = x.flatten(0, 1)
        if token_ids is None:
            token_ids = x.new_zeros(x.shape[:2], dtype=torch.long)
        real = (
            x.new_ones(len(tokens), dtype=torch.bool) if attention_mask is None else attention_mask.flatten()
        )

        routing = self.router(tokens, token_ids, real if stats_mask is None else stats_mask.flatten())
        if self.training and self.capacity_factor is not None:
            routing = apply_capacity(routing, self.capacity_factor, real)
        work = self.dispatch(tokens, routing, self.experts.weights())
        computed = run_experts(self.backend, work.rows, work.experts, work.weights, work.networks)
        y = work.combine(computed)

        if self.shared is not None:
            y = y + self.shared(tokens)
        return y.view_as(x), routing
