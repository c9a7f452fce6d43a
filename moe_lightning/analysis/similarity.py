"""How alike two experts' outputs are. Their weights cannot be compared: hidden units have no order."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.model.feedforward import Experts, feed_forward
from moe_lightning.parallel.collectives import sum_over_processes
from moe_lightning.shards import is_first_copy, is_sharded, local, local_rows


def cosines(outputs: Tensor) -> Tensor:
    """[experts, n] -> [experts, experts], with NaN on the diagonal."""
    directions = F.normalize(outputs, dim=1)
    return (directions @ directions.T).cpu().fill_diagonal_(torch.nan)


@torch.no_grad()
def expert_similarity(experts: Experts, inputs: Tensor) -> Tensor:
    """[i, j]: the cosine of two experts' outputs on the same `inputs`, [tokens, d_model]. NaN where i is j.

    With sharded experts every process must call this. Each runs its own, and only the outputs are exchanged.
    """
    stack = experts.w_in
    has_own_forward = type(experts).forward is not Experts.forward
    # `inputs` are the router's, and a layer of the user's may give its experts others.
    if inputs.shape[-1] != stack.shape[-1] or (has_own_forward and is_sharded(stack)):
        return torch.full((len(stack), len(stack)), torch.nan)
    if has_own_forward:
        return cosines(_called_one_by_one(experts, inputs.to(stack.dtype)))
    results = torch.zeros(len(stack), inputs.numel(), device=inputs.device, dtype=torch.float32)
    if not is_sharded(stack) or is_first_copy(stack):
        local_parts = [local(part) for part in (experts.w_in, experts.w_out, experts.b_in, experts.b_out)]
        for row, result in enumerate(results[local_rows(stack)]):
            parts = [None if part is None else part[row] for part in local_parts]
            network = FeedForwardWeights._make([*parts, experts.activation, 0.0, 0.0])  # without dropout
            result.copy_(feed_forward(inputs.float(), network.to(torch.float32)).flatten())
    if is_sharded(stack):
        sum_over_processes(results)
    return cosines(results)


def _called_one_by_one(experts: Experts, inputs: Tensor) -> Tensor:
    """[experts, n]: each expert's outputs, from the module's own `forward`."""
    was_training = experts.training
    experts.eval()
    weights = torch.ones(len(inputs), 1, device=inputs.device)
    outputs = []
    for expert in range(len(experts.w_in)):
        routes = torch.full_like(weights, expert, dtype=torch.long)
        outputs.append(experts.forward(inputs, routes, weights, experts.weights(), None).flatten())
    experts.train(was_training)
    return torch.stack(outputs).float()
