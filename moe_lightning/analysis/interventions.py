"""What routing is worth: the loss when the routers are overruled in all layers."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_lightning.analysis.recording import Overrule, Recording, losses, mean_loss
from moe_lightning.analysis.routed_model import RoutedModel, Routes
from moe_lightning.analysis.windows import Windows
from moe_lightning.errors import UserError
from moe_lightning.progress import Progress, no_progress

INTERVENTIONS = ("by_token", "random", "shuffled", "top_k")  # the first is in by_token.py


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed % 2**64)


def random_experts(shape: torch.Size, expert_counts: Sequence[int], generator: torch.Generator) -> Tensor:
    """[layers, tokens, top_k]: for each token, distinct experts drawn with equal chances."""
    _, tokens, top_k = shape
    layers = []
    for count in expert_counts:
        drawn = torch.rand(tokens, count, generator=generator).topk(min(top_k, count)).indices
        layers.append(F.pad(drawn.int(), (0, top_k - drawn.shape[1]), value=-1))
    return torch.stack(layers)


def randomised(learned: Recording, expert_counts: Sequence[int], seed: int) -> Recording:
    """The same weights, for experts drawn at random."""
    # Sorted, so that the result does not depend on the order in which a router fills its slots.
    learned = learned.sorted_by_weight()
    experts = random_experts(learned.experts.shape, expert_counts, _generator(seed))
    return learned._replace(experts=experts.where(learned.experts >= 0, -1))


def shuffled(learned: Recording, seed: int) -> Recording:
    """Each layer's routes, shuffled among the tokens. Loads, pairings and weights all stay as they were."""
    layers, tokens, _ = learned.experts.shape
    generator = _generator(seed)
    rows = torch.arange(layers)[:, None]
    order = torch.stack([torch.randperm(tokens, generator=generator) for _ in range(layers)])
    return learned._replace(
        experts=learned.experts[rows, order],
        weights=learned.weights[rows, order],
        passthrough=learned.passthrough[rows, order],
    )


def replaying(forced: Recording) -> Overrule:
    """Makes the model follow the routes of `forced`."""

    def overrule(layer: int, tokens: slice, routes: Routes) -> Routes:
        return routes._replace(
            experts=forced.experts[layer, tokens],
            weights=forced.weights[layer, tokens],
            passthrough=forced.passthrough[layer, tokens],
        )

    return overrule


def other_top_ks(model: RoutedModel) -> list[int]:
    """The values of top_k that are worth trying: 1, half, one less, one more, and double."""
    near = {1, model.top_k // 2, model.top_k - 1, model.top_k + 1, 2 * model.top_k} - {model.top_k}
    return sorted(top_k for top_k in near if 1 <= top_k <= model.reachable_experts)


def follows_top_k(model: RoutedModel, top_k: int) -> bool:
    """Whether the routers take `top_k` experts when asked to. A router may have its number built in."""
    slots: set[int] = set()

    def count_slots(_layer: int, _tokens: slice, routes: Routes) -> None:
        slots.add(routes.experts.shape[1])

    one_token = Windows(torch.zeros(1, 1, dtype=torch.long))
    try:
        with model.with_top_k(top_k):
            losses(model, one_token, count_slots)
    except (UserError, RuntimeError, ValueError, IndexError, AssertionError):
        return False
    return slots == {top_k}


def _loss_with_top_k(model: RoutedModel, windows: Windows, top_k: int) -> float:
    with model.with_top_k(top_k):
        return mean_loss(model, windows)


def intervene(
    model: RoutedModel,
    windows: Windows,
    learned: Recording,
    seed: int,
    wanted: Collection[str] = INTERVENTIONS,
    progress: Progress = no_progress,
) -> dict[str, float]:
    """The loss on `windows` under each intervention, by its name. `learned` is their recording."""
    measures: dict[str, Callable[[], float]] = {}
    if "random" in wanted:
        at_random = randomised(learned, model.expert_counts, seed)
        measures["random"] = partial(mean_loss, model, windows, replaying(at_random))
    if "shuffled" in wanted:
        measures["shuffled"] = partial(mean_loss, model, windows, replaying(shuffled(learned, seed)))
    for top_k in other_top_ks(model):
        if "top_k" in wanted and follows_top_k(model, top_k):
            measures[f"top_{top_k}"] = partial(_loss_with_top_k, model, windows, top_k)

    found = {"learned": learned.loss}
    for name, measure in progress(measures.items(), "overruling the routers"):
        found[name] = measure()
    return found
