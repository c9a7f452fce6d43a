"""Runs a set of balancers over a model's layers, through an optimiser step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_lightning.balancers import state
from moe_lightning.balancers.base import Balancer, suitable_layers
from moe_lightning.errors import UserError
from moe_lightning.model.routers import Router
from moe_lightning.model.routing import Routing


class Balancing:
    """Call `loss` or `terms` once for each training micro-batch, and `finish_step` after each step.

    `routers` may be a function that gives them, so that it follows a model whose layers are replaced.
    `sum_over_processes` is called at most once per micro-batch, on all statistics together.
    """

    def __init__(
        self,
        balancers: Mapping[str, Balancer],
        routers: Sequence[Router] | Callable[[], Sequence[Router]],
        sum_over_processes: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._routers = routers
        self.balancers = dict(balancers) if self.routers else {}
        self.sum_over_processes = sum_over_processes
        self.totals: dict[tuple[str, int], Tensor] = {}
        self.frozen: set[int] = set()  # layers whose selection bias stays as it is
        self._skipped: set[tuple[str, int]] = set()  # balancers, each with a layer that it cannot work with
        settings = [router.moe for router in self.routers]
        for name, balancer in self.balancers.items():
            suitable = suitable_layers(balancer, settings) or range(len(settings))
            self._skipped |= {(name, layer) for layer in range(len(settings)) if layer not in suitable}
            balancer.moe = settings[suitable[0]]
            state.remember_initial(balancer)

    @property
    def routers(self) -> Sequence[Router]:
        return self._routers() if callable(self._routers) else self._routers

    def _layers_of(self, name: str, routers: Sequence[Router]) -> Iterator[int]:
        """The layers that this balancer acts on. During each, its `moe` holds that layer's settings."""
        for layer, router in enumerate(routers):
            if (name, layer) not in self._skipped:
                self.balancers[name].moe = router.moe
                yield layer

    def loss(self, routings: Sequence[Routing]) -> Tensor | float:
        """The weighted sum of the `terms`, to add to the task's loss."""
        total: Tensor | float = 0.0
        for name, term in self.terms(routings).items():
            total = total + self.balancers[name].weight * term
        return total

    def terms(self, routings: Sequence[Routing]) -> dict[str, Tensor]:
        """Each auxiliary loss by name, unweighted and averaged over layers."""
        routers = self.routers
        if self.balancers and len(routings) != len(routers):
            raise UserError(
                f"there are {len(routings)} routings for {len(routers)} routers. Give one for each"
            )
        self._observe(routings, routers)
        terms = {}
        for name, balancer in self.balancers.items():
            losses = []
            for layer in self._layers_of(name, routers):
                loss = balancer.loss(routings[layer], self.totals.get((name, layer)))
                if loss is not None:
                    losses.append(loss)
            if losses:
                terms[name] = torch.stack(losses).mean()
        return terms

    @torch.no_grad()
    def finish_step(self) -> None:
        routers = self.routers
        for (name, layer), total in self.totals.items():
            if layer in self.frozen:
                continue
            bias = routers[layer].selection_bias
            self.balancers[name].moe = routers[layer].moe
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
    def _observe(self, routings: Sequence[Routing], routers: Sequence[Router]) -> None:
        statistics = {}
        for name, balancer in self.balancers.items():
            for layer in self._layers_of(name, routers):
                value = balancer.statistic(routings[layer], routers[layer].selection_bias)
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
