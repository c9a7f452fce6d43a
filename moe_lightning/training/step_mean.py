"""Makes a step's gradient that of the mean over all its scored tokens.

Lightning takes the mean over micro-batches and processes, which is that only if each scores as many tokens.
If they do, every factor here is exactly 1.
"""

import torch
from torch import Tensor
from torch.optim import Optimizer

from moe_lightning.parallel.collectives import sum_over_processes
from moe_lightning.shards import local
from moe_lightning.training.optim.state import parameters_of


class StepMean:
    def __init__(self, processes: int = 1) -> None:
        self.processes = processes
        self.tokens: list[int] = []  # scored in each micro-batch so far, by all processes together
        self._counted: tuple[Tensor | None, int, int] = None, 0, 0  # targets, their version, their count

    def count_ahead(self, on_host: Tensor, moved: Tensor) -> None:
        """Counting on a GPU would make the host wait for it."""
        if on_host.is_cpu and not moved.is_cpu:
            self._counted = moved, moved._version, self.count(on_host)

    def count(self, targets: Tensor) -> int:
        counted, version, scored = self._counted
        return scored if targets is counted and targets._version == version else int((targets >= 0).sum())

    def add(self, scored: int) -> float:
        """Count a micro-batch, and return the weight of this process's mean loss. All must call it."""
        total = int(sum_over_processes(torch.tensor(scored, device="cpu")))
        self.tokens.append(total)
        return scored * self.processes / max(total, 1)

    @property
    def _unit(self) -> int:
        """The step's total is known only at its end, so until then tokens are counted in its first number."""
        return next(filter(None, self.tokens), 1)

    def weigh(self, objective: Tensor) -> None:
        """Weight the latest micro-batch's backward pass, with whatever a subclass has added to its loss."""
        if self.tokens and (weight := self.tokens[-1] / self._unit) != 1:
            objective.register_hook(lambda gradient: gradient * weight)

    def finish(self, optimizer: Optimizer) -> None:
        """Bring the gradients to scale. A step that scored nothing is left with none, and moves no weight."""
        if self.tokens and not any(self.tokens):
            optimizer.zero_grad(set_to_none=True)
        elif self.tokens and (factor := len(self.tokens) * self._unit / sum(self.tokens)) != 1:
            torch._foreach_mul_(
                [local(p.grad) for p in parameters_of(optimizer) if p.grad is not None], factor
            )
        self.tokens = []
