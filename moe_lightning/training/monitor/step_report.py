"""What is measured of a logged optimiser step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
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


class MicroBatch(NamedTuple):
    """What one micro-batch adds to the report. It stays on the device until its step has ended."""

    values: dict[str, Tensor]
    usage: Tensor
    scored: int  # tokens, of all processes: its weight in the step

    @classmethod
    def of(cls, values: dict[str, Tensor], routings: Sequence[Routing], scored: int) -> "MicroBatch":
        detached = {tag: value.detach() for tag, value in values.items()}
        return cls(detached, ExpertUsage.observe(routings), scored)


def report_step(step: int, seen: Sequence[MicroBatch], arch: Architecture, processes: int) -> StepReport:
    """All processes must call it."""
    tags = list(seen[0].values)
    sums = Sums(len(tags))
    usage = usage_metric(arch)
    # Everything comes back from the device in two reads, however many micro-batches there were.
    values = torch.stack([torch.stack(list(each.values.values())) for each in seen]).cpu().double()
    scored = torch.tensor([each.scored for each in seen], dtype=torch.float64, device="cpu")
    sums.update(scored @ values)
    usage.update(torch.stack([each.usage for each in seen]).cpu().double().sum(0))
    sum_metrics_over_processes(sums, usage)
    means = sums.compute() / (sum(micro_batch.scored for micro_batch in seen) * processes)
    scalars = dict(zip(tags, means.tolist(), strict=True))
    return StepReport(step, scalars, usage.compute() if arch.moe else None)
