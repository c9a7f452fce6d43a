"""Makes a step's gradient that of the mean over all its scored tokens.

Lightning takes the mean over micro-batches and processes, which is that only if each scores as many tokens.
If they do, every factor here is exactly 1.
"""

import torch
from torch import Tensor
from torch.optim import Optimizer

from moe_lightning.parallel.collectives import sum_over_processes
from moe_lightning.training.optim.gradients import values_of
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
        if targets is counted and targets._version == version:
            return scored
        return int((targets >= 0).sum())

    def add(self, scored: int) -> float:
        """Count a micro-batch, and return the weight of this process's mean loss. All must call it."""
        total = int(sum_over_processes(torch.tensor(scored, device="cpu")))
        self.tokens.append(total)
        return scored * self.processes / max(total, 1)

    @property
    def _unit(self) -> int:
        """The step's total is known only at its end. Until then, a micro-batch is weighted by its tokens
        over those of the first micro-batch that scored any."""
        return next((tokens for tokens in self.tokens if tokens), 1)

    def weigh(self, objective: Tensor) -> None:
        """Weight the latest micro-batch's backward pass, with whatever a subclass has added to its loss."""
        if not self.tokens:
            return
        weight = self.tokens[-1] / self._unit
        if weight != 1:
            objective.register_hook(lambda gradient: gradient * weight)

    def finish(self, optimizer: Optimizer) -> None:
        """Bring the gradients to scale. A step that scored nothing is left with none, and moves no weight."""
        if any(self.tokens):
            factor = len(self.tokens) * self._unit / sum(self.tokens)
            if factor != 1:
                gradients = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
                torch._foreach_mul_([values_of(gradient) for gradient in gradients], factor)
        elif self.tokens:
            optimizer.zero_grad(set_to_none=True)
        self.tokens = []
