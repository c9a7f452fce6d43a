"""How alike two experts' outputs are. Their weights cannot be compared: hidden units have no order."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_lightning.kernels.feedforward import FeedForwardWeights
from moe_lightning.model.feedforward import FeedForward, feed_forward
from moe_lightning.parallel.collectives import sum_over_processes
from moe_lightning.shards import is_first_copy, is_sharded, local, local_rows


def cosines(outputs: Tensor) -> Tensor:
    """[experts, n] -> [experts, experts], with NaN on the diagonal."""
    directions = F.normalize(outputs, dim=1)
    return (directions @ directions.T).cpu().fill_diagonal_(torch.nan)


@torch.no_grad()
def expert_similarity(experts: FeedForward, inputs: Tensor) -> Tensor:
    """[i, j]: the cosine of two experts' outputs on the same `inputs`, [tokens, d_model]. NaN where i is j.

    With sharded experts every process must call this. Each runs its own, and only the outputs are exchanged.
    """
    stack = experts.w_in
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
