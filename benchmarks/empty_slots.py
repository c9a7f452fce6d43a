"""The time of the experts' forward and backward pass with half of the slots empty, relative to none.

python benchmarks/empty_slots.py

It measures the process's CPU time on one thread, and the two variants take turns.
"""

import statistics
import time

import torch

from moe_lightning import Architecture
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.model.feedforward import Experts

TOKENS = 4096
TURNS = 11
SHAPES = [(64, 128, 8, 2), (64, 128, 8, 4), (256, 128, 32, 4)]  # width, expert hidden, experts, top_k


def ratio(backend: str, width: int, hidden: int, count: int, top_k: int) -> float:
    module = Experts(Architecture(d_model=width), hidden, count)
    module.backend = backend
    x = torch.randn(TOKENS, width, requires_grad=True)
    weights = torch.rand(TOKENS, top_k, requires_grad=True)
    experts = torch.rand(TOKENS, count).topk(top_k).indices
    half = torch.rand(TOKENS, top_k) < 0.5

    def seconds(empty: torch.Tensor | None) -> float:
        start = time.process_time()
        gates = weights if empty is None else weights.masked_fill(empty, 0.0)
        y = module(x, experts, gates, module.weights(), empty)
        torch.autograd.grad(y, [x, weights, *module.parameters()], x.detach())
        return time.process_time() - start

    return statistics.median(seconds(half) / seconds(None) for _ in range(TURNS))


if __name__ == "__main__":
    keep_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for shape in SHAPES:
        ratios = (
            f"{backend} {ratio(backend, *shape):.2f}" for backend in ("sorted", "grouped_mm", "reference")
        )
        print(",".join(map(str, shape)), *ratios, sep="  ", flush=True)
