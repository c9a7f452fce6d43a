"""Runs a model over windows of text, to measure its loss, to overrule its routes, or to record them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moe_lightning.analysis.routed_model import RoutedModel, Routes
from moe_lightning.analysis.statistics import entropy
from moe_lightning.analysis.windows import Windows
from moe_lightning.progress import Progress, no_progress

KEPT_INPUTS = 64  # tokens whose inputs to the experts are kept, to measure how alike the experts are

# Like a Hook, but its routes hold no padding, and the slice says which of the windows' tokens they are for.
Overrule = Callable[[int, slice, Routes], Routes | None]


class Recording(NamedTuple):
    experts: Tensor  # [layers, tokens, top_k], int32; -1 where a slot is empty, or its weight is 0
    weights: Tensor  # [layers, tokens, top_k]
    passthrough: Tensor  # [layers, tokens]: the weight of zero-computation experts
    inputs: Tensor  # [layers, KEPT_INPUTS, d_model]: what the experts were given
    router_entropy: Tensor  # [layers]; NaN if the model gives no logits
    largest_logit: Tensor  # [layers]; NaN if the model gives no logits
    zeroed: Tensor  # [layers]: the share of filled slots whose weight is 0
    losses: Tensor  # [scored targets]

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def sorted_by_weight(self) -> "Recording":
        """The same routes, with each token's heaviest expert first and its empty slots last."""
        keys = self.weights.where(self.experts >= 0, -torch.inf)
        order = keys.argsort(dim=-1, descending=True, stable=True)
        return self._replace(experts=self.experts.gather(-1, order), weights=self.weights.gather(-1, order))


def _keep_routes(_layer: int, _tokens: slice, _routes: Routes) -> None:
    """The Overrule that changes nothing."""


def _without_padding(
    overrule: Overrule, tokens: slice, unpadded: Tensor, layer: int, routes: Routes
) -> Routes | None:
    """Call `overrule` with the rows `unpadded` of `routes`, and put its answer back into those rows."""
    unpadded = unpadded.to(routes.experts.device)
    shown = Routes._make(None if field is None else field[unpadded] for field in routes)
    wanted = overrule(layer, tokens, shown)
    if wanted is None:
        return None
    changed = {}
    for name in ("experts", "weights", "passthrough"):
        old = getattr(routes, name)
        if old is not None:
            changed[name] = old.index_put((unpadded,), getattr(wanted, name).to(old))
    return routes._replace(**changed)


@torch.no_grad()
def losses(
    model: RoutedModel, windows: Windows, overrule: Overrule = _keep_routes, progress: Progress = no_progress
) -> Tensor:
    """The loss on each scored target, in order."""
    scored = [torch.zeros(0)]
    start = 0
    for batch in progress(windows.batches(), "following the routes"):
        tokens = slice(start, start + batch.tokens)
        start = tokens.stop
        unpadded = batch.mask.flatten().nonzero()[:, 0]
        loss = model.token_losses(batch, partial(_without_padding, overrule, tokens, unpadded))
        if loss is not None and batch.targets is not None:
            scored.append(loss.cpu()[batch.targets >= 0])
    return torch.cat(scored).double()


def mean_loss(model: RoutedModel, windows: Windows, overrule: Overrule = _keep_routes) -> float:
    return float(losses(model, windows, overrule).mean())


def _tokens_to_keep(count: int) -> Tensor:
    """A mask over the tokens. It is random, since a fixed stride could pick one position in every window."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    mask = torch.zeros(count, dtype=torch.bool)
    mask[order[:KEPT_INPUTS]] = True
    return mask


def record(model: RoutedModel, windows: Windows, progress: Progress = no_progress) -> Recording:
    """The model's own routes. For a sharded model every process must call this, with the same windows."""
    shape = (len(model.layers), windows.tokens)
    experts = torch.empty(*shape, model.top_k, dtype=torch.int32)
    weights = torch.empty(*shape, model.top_k)
    passthrough = torch.zeros(shape)
    router_entropy = torch.full(shape, torch.nan)
    largest_logit = torch.full(shape, torch.nan)
    is_kept = _tokens_to_keep(windows.tokens)
    inputs: list[list[Tensor]] = [[] for _ in model.layers]

    def store(layer: int, tokens: slice, routes: Routes) -> None:
        experts[layer, tokens] = routes.experts.cpu()
        weights[layer, tokens] = routes.weights.cpu()
        inputs[layer].append(routes.inputs[is_kept[tokens].to(routes.inputs.device)])
        if routes.passthrough is not None:
            passthrough[layer, tokens] = routes.passthrough.cpu()
        if routes.logits is not None and routes.probs is not None:
            router_entropy[layer, tokens] = entropy(routes.probs.clamp(min=0)).cpu()
            largest_logit[layer, tokens] = routes.logits.abs().amax(-1).cpu()

    token_losses = losses(model, windows, store, progress)
    is_filled = experts >= 0
    has_no_weight = weights == 0
    zeroed = (is_filled & has_no_weight).sum((1, 2)) / is_filled.sum((1, 2)).clamp(min=1)
    return Recording(
        experts=experts.masked_fill_(has_no_weight, -1),
        weights=weights,
        passthrough=passthrough,
        inputs=torch.stack([torch.cat(parts) for parts in inputs]),
        router_entropy=router_entropy.mean(1, dtype=torch.float64),
        largest_logit=largest_logit.mean(1, dtype=torch.float64),
        zeroed=zeroed,
        losses=token_losses,
    )
