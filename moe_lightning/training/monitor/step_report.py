"""What is measured of a logged optimiser step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_lightning.model.architecture import Architecture
from moe_lightning.model.routing import Routing
from moe_lightning.training.monitor.evaluation import usage_metric
from moe_lightning.training.monitor.metrics import ExpertUsage, Sums, sum_metrics_over_processes


class StepReport(NamedTuple):
    """One optimiser step, over all its micro-batches and processes."""

    step: int
    scalars: dict[str, float]  # by TensorBoard tag
    usage: dict[str, Tensor] | None  # see ExpertUsage.compute; None for a dense model
    mean_counts: list[Tensor]  # an [experts] for each layer: the mean of the steps since the last report


class MicroBatch(NamedTuple):
    """What one micro-batch adds to the report. It stays on the device until its step has ended."""

    values: dict[str, Tensor]
    usage: Tensor
    scored: int  # tokens, of all processes: its weight in the step

    @classmethod
    def of(cls, values: dict[str, Tensor], routings: Sequence[Routing], scored: int) -> "MicroBatch":
        detached = {tag: value.detach() for tag, value in values.items()}
        return cls(detached, ExpertUsage.observe(routings), scored)


class CountsBetweenReports:
    """The assignments in the steps that are not logged. They stay on the device, so no step waits for it."""

    def __init__(self) -> None:
        self.steps = 0
        self.counts: Tensor | None = None  # [layers, experts]

    @torch.no_grad()
    def add(self, routings: Sequence[Routing]) -> None:
        """This counts as `ExpertUsage.observe` does, with half the operations."""
        if not routings:
            return
        if self.counts is None:
            most = max(routing.num_experts for routing in routings)
            self.counts = routings[0].experts.new_zeros(len(routings), most)
        for counts, routing in zip(self.counts, routings, strict=True):
            counted = torch.logical_or(routing.weights, routing.dropped) & routing.mask[:, None]
            counts.scatter_add_(0, routing.experts.flatten(), counted.flatten().long())

    def as_observed(self, like: Tensor) -> Tensor:
        """The counts, padded to the shape of what `ExpertUsage.observe` gives."""
        if self.counts is None:
            return torch.zeros_like(like)
        return F.pad(self.counts.to(like), (0, like.shape[1] - self.counts.shape[1]))


def report_step(
    step: int, seen: Sequence[MicroBatch], between: CountsBetweenReports, arch: Architecture, processes: int
) -> StepReport:
    """All processes must call it."""
    tags = list(seen[0].values)
    sums = Sums(len(tags))
    usage = usage_metric(arch)
    # Everything comes back from the device in two reads, however many micro-batches there were.
    values = torch.stack([torch.stack(list(each.values.values())) for each in seen]).cpu().double()
    scored = torch.tensor([each.scored for each in seen], dtype=torch.float64, device="cpu")
    sums.update(scored @ values)
    observed = [each.usage for each in seen]
    observed.append(between.as_observed(like=observed[0]))
    tables = torch.stack(observed).cpu().double()
    usage.update(tables[:-1].sum(0))
    earlier = Sums(*tables.shape[1:])
    earlier.update(tables[-1])
    sum_metrics_over_processes(sums, usage, earlier)
    means = sums.compute() / (sum(micro_batch.scored for micro_batch in seen) * processes)
    scalars = dict(zip(tags, means.tolist(), strict=True))
    if arch.moe is None:
        return StepReport(step, scalars, None, [])
    figures = usage.compute()
    layers = zip(figures["counts"], earlier.compute(), strict=True)
    mean_counts = [(now + before[: len(now)]) / (between.steps + 1) for now, before in layers]
    return StepReport(step, scalars, figures, mean_counts)
