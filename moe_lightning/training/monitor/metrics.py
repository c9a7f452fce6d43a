"""Metrics as sums over tokens, so that neither batch size nor process count changes them.

Their state is float64 on the CPU, whatever the model's device and precision.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from moe_lightning.model.routing import Routing, max_violation
from moe_lightning.parallel.collectives import sum_over_processes


class Sums(Metric):
    """A table of running sums."""

    full_state_update = False
    sums: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__(sync_on_compute=False, compute_with_cache=False)
        del self.compute  # torchmetrics' wrapper would squeeze the results of a model with one MoE layer
        self.add_state("sums", torch.zeros(shape, dtype=torch.float64, device="cpu"), dist_reduce_fx="sum")

    def update(self, values: Tensor) -> None:
        self.sums = self.sums + values.cpu()

    def compute(self) -> Any:
        return self.sums


def sum_metrics_over_processes(*metrics: Sums) -> None:
    """One collective for all of them; torchmetrics' own takes three for each."""
    summed = sum_over_processes(torch.cat([metric.sums.flatten() for metric in metrics]))
    for metric, part in zip(metrics, summed.split([metric.sums.numel() for metric in metrics]), strict=True):
        metric.sums = part.view_as(metric.sums)


class LanguageLoss(Sums):
    """Loss, perplexity and bits per byte, over all sources and for each."""

    def __init__(self, sources: Sequence[str]) -> None:
        super().__init__(len(sources), 3)  # nats, tokens, bytes
        self.sources = list(sources)

    def add(self, token_losses: Tensor, batch: dict[str, Tensor]) -> None:
        tokens = (batch["targets"] >= 0).sum(-1)
        nothing = torch.zeros_like(tokens)  # a loader of the user's own may give neither bytes nor sources
        columns = token_losses.sum(-1), tokens, batch.get("bytes", nothing)
        rows = torch.stack([column.cpu().double() for column in columns], dim=-1)
        self.update(torch.zeros_like(self.sums).index_add(0, batch.get("source", nothing).cpu(), rows))

    def compute(self) -> dict[str, Any]:
        nats, tokens, size = self.sums.sum(0)
        result = {
            "val_loss": float(nats / tokens),
            "val_perplexity": float((nats / tokens).exp()),
            "val_bits_per_byte": float(nats / size / math.log(2)) if size else None,
            "val_tokens": int(tokens),
        }
        if len(self.sources) < 2:
            return result
        losses = (self.sums[:, 0] / self.sums[:, 1]).tolist()
        return {**result, "val_loss_by_source": dict(zip(self.sources, losses, strict=True))}


class ExpertUsage(Sums):
    """How each MoE layer spread its tokens."""

    def __init__(self, experts: Sequence[int]) -> None:
        """`experts` has each layer's number of them."""
        super().__init__(len(experts), max(experts, default=0) + 5)  # counts, then the five sums of `observe`
        self.experts = list(experts)

    @staticmethod
    @torch.no_grad()
    def observe(routings: Sequence[Routing]) -> Tensor:
        """What `update` takes, still on the routings' device."""
        rows = []
        most = max((routing.num_experts for routing in routings), default=0)
        for routing in routings:
            tokens = routing.mask.sum()
            dropped = (routing.dropped & routing.mask[:, None]).sum()
            largest_logit = routing.token_mean(routing.logits.abs().amax(-1))
            counts = routing.without_zero_weights().counts()
            zeroed = routing.assigned().sum() - counts.sum()
            extras = [tokens, dropped, zeroed, routing.entropy() * tokens, largest_logit * tokens]
            rows.append(torch.cat([F.pad(counts, (0, most - len(counts))), torch.stack(extras)]))
        return torch.stack(rows) if rows else torch.zeros(0, 5)

    def compute(self) -> dict[str, Any]:
        """Each value is [layers], but `counts` and `shares` are lists with an [experts] for each layer."""
        counts = [row[:experts] for row, experts in zip(self.sums, self.experts, strict=True)]
        tokens, dropped, zeroed, entropy, largest_logit = self.sums[:, -5:].unbind(-1)
        assignments = self.sums[:, :-5].sum(-1)
        return {
            "counts": counts,
            "shares": [each / each.sum().clamp(min=1) for each in counts],
            "router_entropy": entropy / tokens.clamp(min=1),
            "largest_logit": largest_logit / tokens.clamp(min=1),
            "max_violation": torch.stack([max_violation(each) for each in counts]),
            "dead_experts": torch.stack([(each == 0).sum() for each in counts]),
            "dropped_tokens": dropped / assignments.clamp(min=1),
            "experts_per_token": assignments / tokens.clamp(min=1),
            "zeroed_weights": zeroed / (assignments + zeroed).clamp(min=1),
        }
