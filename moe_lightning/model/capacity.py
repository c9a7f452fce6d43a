"""Expert capacity (Lepikhin et al. 2020), handed out so that the model stays causal."""

import torch
from torch import Tensor

from moe_lightning.model.routing import Routing


def apply_capacity(routing: Routing, factor: float, real: Tensor, per_token: float | None = None) -> Routing:
    """Drop each expert's assignments past ceil(factor * per_token * tokens / experts).

    Slots go in order of position across the whole batch. Row by row, a late token in one row could take
    the slot of an early token in the next. Padding, where `real` [tokens] is false, takes no slot.
    `per_token` is the planned mean, top_k by default. The batch's own mean would depend on later tokens.
    """
    batch, time = routing.shape
    num_experts = routing.num_experts
    top_k = routing.top_k
    even_share = real.sum() * (factor * (per_token or top_k)) / num_experts
    capacity = torch.ceil(even_share - 1e-4)  # in float32, a whole number may come out just above itself

    # Padding and empty slots go to an extra expert, which drops nothing.
    takes_slot = routing._replace(mask=real).assigned()
    experts = routing.experts.masked_fill(~takes_slot, num_experts)
    by_position = experts.view(batch, time, top_k).transpose(0, 1).flatten()
    queue, order = by_position.sort(stable=True)
    place_in_queue = torch.arange(len(queue), device=queue.device) - torch.searchsorted(queue, queue)
    is_late = (place_in_queue >= capacity) & (queue < num_experts)
    dropped = torch.empty_like(is_late).scatter(0, order, is_late)
    dropped = dropped.view(time, batch, top_k).transpose(0, 1).reshape(-1, top_k)
    return routing._replace(dropped=dropped, weights=routing.weights.masked_fill(dropped, 0.0))
