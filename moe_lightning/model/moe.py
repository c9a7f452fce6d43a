"""The Mixture-of-Experts layer: route, dispatch, compute, combine."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_lightning.errors import UserError
from moe_lightning.kernels.fast_path import BackendModule
from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.capacity import apply_capacity
from moe_lightning.model.context import BatchContext, TokenHistory
from moe_lightning.model.feedforward import Experts, FeedForward
from moe_lightning.model.parts import build_part
from moe_lightning.model.routers import build_router
from moe_lightning.model.routing import Routing


class ExpertInputs(NamedTuple):
    """What this process's experts have to compute, and how the result gets back to its tokens."""

    rows: Tensor  # [rows, d_model]
    experts: Tensor  # [rows, k], indices into `networks`
    weights: Tensor  # [rows, k]
    networks: FeedForwardWeights
    empty: Tensor | None  # [rows, k], or None if no slot is empty
    combine: Callable[[Tensor], Tensor]  # [rows, d_model] -> [tokens, d_model]


def dispatch_locally(x: Tensor, routing: Routing, networks: FeedForwardWeights) -> ExpertInputs:
    """With every expert in this process, no token has to travel. Expert parallelism replaces this."""
    return ExpertInputs(
        x, routing.experts, routing.weights, networks, routing.empty, lambda computed: computed
    )


class MoELayer(BackendModule):
    """Sparsely gated experts (Shazeer et al. 2017), beside optional shared ones (Dai et al. 2024)."""

    def __init__(self, arch: Architecture, layer: int = 0, backend: str = "auto") -> None:
        super().__init__()
        arch = arch.at_layer(layer)
        if arch.moe is None:
            raise UserError("an MoELayer needs experts, but arch.moe is None. Give it an MoEConfig")
        self.capacity_factor = arch.moe.capacity_factor
        self.dispatch: Callable[[Tensor, Routing, FeedForwardWeights], ExpertInputs] = dispatch_locally
        self.router = build_router(arch, layer)
        self.experts = build_part(arch.parts.experts, Experts, arch, arch.d_expert, arch.moe.num_experts)
        shared_width = arch.moe.shared_experts * arch.d_expert  # their sum is one wider network
        self.shared = FeedForward(arch, shared_width) if shared_width else None
        self.backend = backend

    def forward(
        self,
        x: Tensor,
        token_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        stats_mask: Tensor | None = None,
        previous: Routing | None = None,
        context: BatchContext | None = None,
    ) -> tuple[Tensor, Routing]:
        """`x` is [batch, time, d_model], or [tokens, d_model] for one sequence.

        The ids and masks lack its last dimension, and `CausalLM.forward` explains the masks. `previous` is
        the routing of the previous MoE layer. With the batch's `context`, a router's `earlier_ids` knows
        of the cache and of documents.
        """
        check_shapes(x, token_ids, attention_mask, stats_mask)
        tokens = x.flatten(0, -2)  # [tokens, d_model]
        shape = (math.prod(x.shape[:-2]), x.shape[-2])  # batch, time
        real, counted = token_masks(tokens, attention_mask, stats_mask)
        history = None if context is None else context.history
        if history is None and token_ids is not None:
            history = TokenHistory(token_ids.reshape(shape), shape[1], real.view(shape))

        routing = self._route(tokens, token_ids, counted, shape, previous, history)
        if self.training and self.capacity_factor is not None:
            routing = apply_capacity(routing, self.capacity_factor, real, self.router.moe.expected_experts)
        routes = routing._replace(empty=None) if self.router.fills_every_slot else routing
        inputs = self.dispatch(tokens, routes, self.experts.weights())
        computed = self.experts(inputs.rows, inputs.experts, inputs.weights, inputs.networks, inputs.empty)
        y = inputs.combine(computed)

        if routing.passthrough is not None:
            y = y + (routing.passthrough[:, None] * tokens).to(y.dtype)
        if self.shared is not None:
            y = y + self.shared(tokens)
        return y.view_as(x), routing

    def _route(
        self,
        x: Tensor,
        ids: Tensor | None,
        mask: Tensor,
        shape: tuple[int, int],
        previous: Routing | None,
        history: TokenHistory | None,
    ) -> Routing:
        if ids is not None:
            ids = ids.reshape(shape)
        routing = self.router.call_in_context(x, ids, mask, previous, history)
        if routing.empty is None:  # a router's own `forward` may leave it out
            routing = routing._replace(empty=torch.zeros_like(routing.dropped))
        if ids is None:  # a router learns the batch's shape from the ids
            routing = routing._replace(shape=shape)
        return routing


def check_shapes(x: Tensor, *ids_and_masks: Tensor | None) -> None:
    for given in ids_and_masks:
        if given is not None and given.shape != x.shape[:-1]:
            raise UserError(f"ids and masks must be {list(x.shape[:-1])}, not {list(given.shape)}")


def token_masks(
    tokens: Tensor, attention_mask: Tensor | None, stats_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Two masks of [tokens]: the tokens that are not padding, and those that count in statistics."""
    if attention_mask is None:
        real = torch.ones(tokens.shape[0], dtype=torch.bool, device=tokens.device)
    else:
        real = attention_mask.flatten().bool()
    counted = real if stats_mask is None else stats_mask.flatten().bool()
    return real, counted
