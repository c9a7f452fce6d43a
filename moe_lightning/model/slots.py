"""Lets a router leave slots empty, while every later step still gets a valid index for each slot."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_lightning.model.architecture import MoEConfig

EMPTY = -1


class Slots(NamedTuple):
    """Each token's top_k slots, as `Router.select` filled them."""

    scores: Tensor  # [tokens, router outputs], for `Router.weigh`
    outputs: Tensor  # [tokens, top_k], indices into `scores`
    experts: Tensor  # [tokens, top_k], indices of real experts
    empty: Tensor | None = None  # [tokens, top_k], true where no real expert was chosen. None if all were
    is_zero_expert: Tensor | None = None  # [tokens, top_k]. None if the layer has no zero-computation experts

    def expert_weights(self, weights: Tensor) -> Tensor:
        return weights if self.empty is None else weights.masked_fill(self.empty, 0.0)

    def passthrough(self, weights: Tensor) -> Tensor | None:
        """[tokens]: the summed weight of the zero-computation experts."""
        return None if self.is_zero_expert is None else (weights * self.is_zero_expert).sum(-1)


def with_empty_slots(scores: Tensor, chosen: Tensor, moe: MoEConfig) -> Slots:
    """`chosen` may hold EMPTY, and the indices of zero-computation experts, which follow the real ones."""
    is_unused = chosen == EMPTY
    is_zero_expert = chosen >= moe.num_experts
    empty = is_unused | is_zero_expert
    experts = torch.where(empty, unchosen_experts(chosen, empty, moe.num_experts), chosen)
    outputs = torch.where(is_unused, experts, chosen)
    # `weigh` sees a score of 0 for an unused slot, so that renormalising leaves it out.
    is_placeholder = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, outputs, is_unused)
    scores = scores.masked_fill(is_placeholder, 0.0)
    return Slots(scores, outputs, experts, empty, is_zero_expert if moe.zero_experts else None)


def unchosen_experts(chosen: Tensor, empty: Tensor, num_experts: int) -> Tensor:
    """For each empty slot, another expert that its token did not choose, so that no index occurs twice."""
    tokens, top_k = chosen.shape
    # The chosen experts rank last, and the others by their index. An extra column takes the empty slots.
    penalty = torch.zeros(tokens, num_experts + 1, dtype=torch.float32, device=chosen.device)
    penalty = penalty.scatter(-1, chosen.masked_fill(empty, num_experts), num_experts)
    merit = -penalty[:, :num_experts] - torch.arange(num_experts, device=chosen.device)
    candidates = merit.topk(top_k).indices
    empty_slots_before = (empty.cumsum(-1) - 1).clamp(min=0)
    return candidates.gather(-1, empty_slots_before)
