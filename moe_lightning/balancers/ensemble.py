"""Runs a set of balancers over a model's layers, through an optimiser step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_lightning.balancers import state
from moe_lightning.balancers.base import Balancer
from moe_lightning.model.routers import Router
from moe_lightning.model.routing import Routing


class Balancing:
    """Call `loss` or `terms` once for each training micro-batch, and `finish_step` after each step.

    `sum_over_processes` is called at most once per micro-batch, on all statistics together.
    """

    def __init__(
        self,
        balancers: Mapping[str, Balancer],
        routers: Sequence[Router],
        sum_over_processes: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.balancers = dict(balancers) if routers else {}
        self.routers = routers
        self.sum_over_processes = sum_over_processes
        self.totals: dict[tuple[str, int], Tensor] = {}
        self.frozen: set[int] = set()  # layers whose selection bias stays as it is
        for balancer in self.balancers.values():
            balancer.moe = routers[0].moe
            state.remember_initial(balancer)

    def loss(self, routings: Sequence[Routing]) -> Tensor | float:
        """The weighted sum of the `terms`, to add to the task's loss."""
        total: Tensor | float = 0.0
        for name, term in self.terms(routings).items():
            total = total + self.balancers[name].weight * term
        return total

    def terms(self, routings: Sequence[Routing]) -> dict[str, Tensor]:
        """Each auxiliary loss by name, unweighted and averaged over layers."""
        self._observe(routings)
        terms = {}
        for name, balancer in self.balancers.items():
            losses = []
            for layer, routing in enumerate(routings):
                loss = balancer.loss(routing, self.totals.get((name, layer)))
                if loss is not None:
                    losses.append(loss)
            if losses:
                terms[name] = torch.stack(losses).mean()
        return terms

    @torch.no_grad()
    def finish_step(self) -> None:
        for (name, layer), total in self.totals.items():
            if layer in self.frozen:
                continue
            bias = self.routers[layer].selection_bias
            next_bias = self.balancers[name].next_bias(bias, total)
            if next_bias is not None:
                bias.copy_(next_bias)
        for name, balancer in self.balancers.items():
            balancer.update([total for (owner, _), total in self.totals.items() if owner == name])
        self.totals = {}

    def state_dict(self) -> dict[str, Any]:
        """The state of each balancer that has any. The selection biases belong to the routers."""
        states = {name: state.state_of(balancer) for name, balancer in self.balancers.items()}
        return {name: kept for name, kept in states.items() if kept}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name in states.keys() & self.balancers.keys():
            state.restore(self.balancers[name], states[name], self.routers[0].selection_bias.device)

    @torch.no_grad()
    def _observe(self, routings: Sequence[Routing]) -> None:
        statistics = {}
        for name, balancer in self.balancers.items():
            for layer, (routing, router) in enumerate(zip(routings, self.routers, strict=True)):
                value = balancer.statistic(routing, router.selection_bias)
                if value is not None:
                    statistics[name, layer] = value if value.dtype == torch.int64 else value.float()
        for key, value in zip(statistics, self._summed(list(statistics.values())), strict=True):
            self.totals[key] = self.totals[key] + value if key in self.totals else value

    def _summed(self, values: list[Tensor]) -> list[Tensor]:
        """Each tensor's sum over the processes, from a single collective call."""
        if not values or self.sum_over_processes is None:
            return values
        joined = torch.cat([value.double().flatten() for value in values])  # float64 holds any count exactly
        parts = self.sum_over_processes(joined).split([value.numel() for value in values])
        return [part.view_as(value).to(value.dtype) for part, value in zip(parts, values, strict=True)]
