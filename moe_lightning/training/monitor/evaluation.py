"""One pass over validation batches, with or without a Trainer."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_lightning.model.architecture import Architecture
from moe_lightning.model.transformer import CausalLM
from moe_lightning.training.monitor.metrics import ExpertUsage, LanguageLoss, sum_metrics_over_processes


def usage_metric(arch: Architecture) -> ExpertUsage:
    return ExpertUsage([moe.num_experts for moe in arch.moe_settings])


class Evaluation:
    def __init__(self, model: CausalLM, sources: Sequence[str]) -> None:
        self.model = model
        self.loss = LanguageLoss(sources)
        self.usage = usage_metric(model.arch)

    def add(self, batch: dict[str, Tensor]) -> None:
        # Our own padding is at the right, where causality already hides it: only the statistics need a mask.
        targets = batch["targets"]
        counted = batch.get("stats_mask", targets >= 0)
        out = self.model(
            batch["input_ids"],
            batch.get("attention_mask"),
            stats_mask=counted,
            document_ids=batch.get("document_ids"),
            targets=targets,
            reduction="none",
        )
        self.loss.add(out.loss, batch)
        self.usage.update(self.usage.observe(out.routings))

    def result(self) -> dict[str, Any]:
        """Over all processes, under the names of summary.json."""
        sum_metrics_over_processes(self.loss, self.usage)
        if self.model.arch.moe is None:
            return self.loss.compute()
        usage = self.usage.compute()
        return {
            **self.loss.compute(),
            "max_violation": float(usage["max_violation"].max()),
            "dead_experts": int(usage["dead_experts"].sum()),
            "expert_usage": [shares.tolist() for shares in usage["shares"]],
            "experts_per_token": float(usage["experts_per_token"].mean()),
            "experts_per_token_by_layer": usage["experts_per_token"].tolist(),
        }


@torch.no_grad()
def evaluate(model: CausalLM, batches: Iterable[dict[str, Tensor]], sources: Sequence[str]) -> dict[str, Any]:
    evaluation = Evaluation(model, sources)
    device = model.token_embedding.weight.device
    for batch in batches:
        evaluation.add({key: value.to(device) for key, value in batch.items()})
    return evaluation.result()
