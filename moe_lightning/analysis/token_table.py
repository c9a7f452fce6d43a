"""The fixed table from a token to its route that agrees best with some recorded routes."""

from typing import NamedTuple

import torch
from torch import Tensor


class LayerRoutes(NamedTuple):
    """One layer's part of a Recording."""

    experts: Tensor  # [tokens, top_k]; -1 for an empty slot
    weights: Tensor  # [tokens, top_k]
    passthrough: Tensor  # [tokens]

    def at(self, index: Tensor | int) -> "LayerRoutes":
        return LayerRoutes._make(field[index] for field in self)


def table_routes(fitted_ids: Tensor, fitted: LayerRoutes, token_ids: Tensor, num_experts: int) -> LayerRoutes:
    """The routes of `token_ids` from the table that is fitted on the tokens `fitted_ids` and their routes.

    A token gets the experts that it chose most often, as many as it took in the mean. They share its mean
    total weight, in proportion to their own mean weights. A token that `fitted_ids` lacks gets no expert.
    """
    distinct, places = token_ids.unique(return_inverse=True)
    rows = torch.searchsorted(distinct, fitted_ids).clamp(max=len(distinct) - 1)
    is_needed = distinct[rows] == fitted_ids
    rows = rows[is_needed]
    fitted = fitted.at(is_needed)
    occurrences = rows.bincount(minlength=len(distinct)).clamp(min=1)
    is_filled = fitted.experts >= 0
    cells = (rows[:, None] * num_experts + fitted.experts)[is_filled]

    def sums(index: Tensor, values: Tensor, size: int) -> Tensor:
        # In float64, the mean of equal float32 weights is that very weight.
        return torch.zeros(size, dtype=torch.float64).index_add_(0, index, values.double())

    size = len(distinct) * num_experts
    counts = cells.bincount(minlength=size).view(-1, num_experts)  # [distinct tokens, experts]
    mean_weights = sums(cells, fitted.weights[is_filled], size).view(-1, num_experts) / occurrences[:, None]
    total_weight = mean_weights.abs().sum(1, keepdim=True)

    top_k = fitted.experts.shape[1]
    tie_breaker = (mean_weights.abs() / total_weight / 2).nan_to_num()  # less than one occurrence
    experts = (counts + tie_breaker).topk(top_k).indices
    wanted = (counts.sum(1) / occurrences + 0.5).floor()
    is_taken = (torch.arange(top_k) < wanted[:, None]) & (counts.gather(1, experts) > 0)
    weights = mean_weights.gather(1, experts).where(is_taken, 0)
    kept_weight = weights.abs().sum(1, keepdim=True)
    weights = weights * (total_weight / kept_weight).where(kept_weight > 0, 1)
    passthrough = sums(rows, fitted.passthrough, len(distinct)) / occurrences
    table = LayerRoutes(experts.where(is_taken, -1).int(), weights.float(), passthrough.float())
    return table.at(places)


def _matches(experts: Tensor, others: Tensor) -> Tensor:
    """[tokens, top_k, top_k]: whether a filled slot of `experts` holds the same as a slot of `others`."""
    return (experts[:, :, None] == others[:, None, :]) & (experts >= 0)[:, :, None]


def overlap(experts: Tensor, others: Tensor) -> float:
    """The share of choices that two sets of routes have in common. NaN if neither has any.

    Each token counts with the longer of its two routes, so that nothing is gained by taking more experts.
    """
    shared = _matches(experts, others).any(-1).sum()
    longer = torch.maximum((experts >= 0).sum(1), (others >= 0).sum(1))
    return float(shared.double() / longer.sum())


def in_order_of(routes: LayerRoutes, others: Tensor) -> LayerRoutes:
    """The same routes, with their slots ordered as in `others`, so that equal routes round alike."""
    top_k = others.shape[1]
    matches = _matches(routes.experts, others)
    keys = matches.int().argmax(-1).where(matches.any(-1), top_k).where(routes.experts >= 0, top_k + 1)
    order = keys.argsort(dim=1, stable=True)
    return routes._replace(experts=routes.experts.gather(1, order), weights=routes.weights.gather(1, order))
