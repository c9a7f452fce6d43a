"""What one expert is worth: the rise in loss without it, and how much of that rise may be chance."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_lightning.analysis.noise import standard_error
from moe_lightning.analysis.recording import Overrule, Recording, losses, record
from moe_lightning.analysis.routed_model import RoutedModel, Routes
from moe_lightning.analysis.windows import Windows
from moe_lightning.progress import Progress, no_progress

CLEAR_STANDARD_ERRORS = 2  # an increase that is further from 0 counts as clear


class Knockouts(NamedTuple):
    loss: float  # with every expert
    increase: Tensor  # [layers, experts]; NaN where not measured
    standard_error: Tensor  # [layers, experts]
    chosen: int  # the number of experts that some token chose

    @property
    def measured(self) -> int:
        return int(self.increase.isfinite().sum())

    @property
    def clear(self) -> int:
        return int((self.increase.abs() > CLEAR_STANDARD_ERRORS * self.standard_error).sum())

    @property
    def too_noisy(self) -> bool:
        return self.clear == 0 or self.clear < self.measured / 2


def knocked_out(layer: int, expert: int) -> Overrule:
    """One expert of the `layer`-th MoE layer outputs zero, and its tokens are not rerouted."""

    def silence(index: int, _tokens: slice, routes: Routes) -> Routes | None:
        if index != layer:
            return None
        return routes._replace(weights=routes.weights.masked_fill(routes.experts == expert, 0.0))

    return silence


def heaviest_first(learned: Recording, num_experts: int) -> list[tuple[int, int]]:
    """Pairs of layer and expert: first each layer's most heavily weighted, then each one's second, and so on.

    An expert that no token chose is left out.
    """
    experts = learned.experts.flatten(1).long().clamp(min=0)  # an empty slot adds a weight of 0 to expert 0
    weights = learned.weights.flatten(1).abs().double()
    sums = torch.zeros(len(experts), num_experts, dtype=torch.float64)
    sums.scatter_add_(1, experts, weights)
    ranks = sums.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    chosen = [(layer, expert) for layer, expert in sums.nonzero().tolist()]
    return sorted(chosen, key=lambda pair: (int(ranks[pair]), -float(sums[pair])))


def knock_out(
    model: RoutedModel, windows: Windows, budget: int | None = None, progress: Progress = no_progress
) -> Knockouts:
    """Each knock-out is a pass over `windows`. There are as many as a `budget` of tokens allows."""
    learned = record(model, windows)
    most_experts = max(model.expert_counts)
    chosen = heaviest_first(learned, most_experts)
    affordable = chosen if budget is None else chosen[: budget // windows.tokens]
    increase = torch.full((len(model.layers), most_experts), torch.nan, dtype=torch.float64)
    error = increase.clone()
    for layer, expert in progress(affordable, "knocking out experts"):
        rises = losses(model, windows, knocked_out(layer, expert)) - learned.losses
        increase[layer, expert] = rises.mean()
        error[layer, expert] = standard_error(rises)
    return Knockouts(learned.loss, increase, error, len(chosen))
