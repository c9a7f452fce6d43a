"""Follows the routes of one fixed batch through training."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from moe_lightning.analysis.probes import ProbeRoutes, ProbeStore
from moe_lightning.analysis.recording import Recording, Windows, record
from moe_lightning.analysis.similarity import expert_similarity
from moe_lightning.analysis.spelling import Speller
from moe_lightning.analysis.statistics import agreement, co_activation, typical_tokens, usage
from moe_lightning.training import pictures
from moe_lightning.training.dashboard import Dashboard, verbatim
from moe_lightning.training.strategies import Sharded

TYPICAL_TOKENS = 8


class Probe(Callback):
    """Probes before the first step, and at each validation."""

    def __init__(self, run: Path, dashboard: Dashboard) -> None:
        self.store = ProbeStore(run)
        self.dashboard = dashboard
        self.windows: Windows | None = None  # None in a process that has no part in probing
        self._previous: Tensor | None = None
        self._usage: dict[int, Tensor] = {}  # [layers, experts] by step

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if trainer.is_global_zero:
            self.store.drop_after(trainer.global_step or -1)
        tokens = self.dashboard.monitor.probe_tokens
        takes_part = trainer.is_global_zero or isinstance(trainer.strategy, Sharded)
        if not (tokens and module.arch.moe and trainer.enable_validation and takes_part):
            return
        data = trainer.datamodule
        self.windows = Windows(Windows.spread_over(data.val_dataloader().dataset.windows, tokens).input_ids)
        self.speller = Speller(data.text_tokenizer)
        if trainer.global_step == 0:
            self._probe(trainer, module)
        elif trainer.is_global_zero:
            for routes in self.store.read(until=trainer.global_step):
                if torch.equal(routes.input_ids, self.windows.input_ids):  # probe_tokens may have changed
                    self._remember(routes, module.arch.moe.num_experts)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if self.windows is None or not torch.tensor(module.validation["val_loss"]).isfinite():
            return
        previous = self._previous
        recording = self._probe(trainer, module)
        layers = zip(module.model.moe_layers(), recording.inputs, strict=True)
        similarity = torch.stack([expert_similarity(layer.experts, inputs) for layer, inputs in layers])
        if not trainer.is_global_zero:
            return
        if previous is not None:
            churn = [1 - agreement(*pair) for pair in zip(recording.experts, previous, strict=True)]
            self.dashboard.log_layers(trainer, module, "churn", churn)
            self.dashboard.glance(trainer, {"churn": sum(churn) / len(churn)})
        self.dashboard.log_layers(trainer, module, "expert_similarity", similarity.nanmean((1, 2)).tolist())
        if writer := self.dashboard.writer(trainer):
            self._write_tokens(writer, module, recording.experts, trainer.global_step)
            if self.dashboard.monitor.pictures:
                self._draw(writer, module, recording.experts, similarity, trainer.global_step)

    def _probe(self, trainer: Trainer, module: Any) -> Recording:
        assert self.windows is not None
        modes = {part: part.training for part in module.model.modules()}
        module.model.eval()
        with (
            torch.random.fork_rng([module.device] if module.device.type == "cuda" else []),
            torch.compiler.set_stance("force_eager") if module.compiles else nullcontext(),
        ):
            recording = record(module.model, self.windows)
        module.reshard()
        for part, mode in modes.items():
            part.training = mode
        if trainer.is_global_zero:
            routes = ProbeRoutes(trainer.global_step, self.windows.input_ids, recording.experts)
            self.store.write(routes)
            self._remember(routes, module.arch.moe.num_experts)
        return recording

    def _remember(self, routes: ProbeRoutes, num_experts: int) -> None:
        self._previous = routes.experts
        self._usage[routes.step] = torch.stack([usage(experts, num_experts) for experts in routes.experts])

    def _write_tokens(self, writer: Any, module: Any, routes: Tensor, step: int) -> None:
        assert self.windows is not None
        for layer, experts in zip(module.arch.moe_layers, routes, strict=True):
            typical = typical_tokens(
                experts, self.windows.token_ids, module.arch.moe.num_experts, TYPICAL_TOKENS
            )
            lines = [
                f"expert {expert:<3} "
                + "   ".join(f"{self.speller.label(i)} {share:.0%}" for i, share, _ in tokens)
                for expert, tokens in enumerate(typical)
            ]
            writer.add_text(f"typical_tokens/layer_{layer}", verbatim("\n".join(lines)), step)

    def _draw(self, writer: Any, module: Any, routes: Tensor, similarity: Tensor, step: int) -> None:
        layers, moe = module.arch.moe_layers, module.arch.moe
        history = torch.stack(list(self._usage.values()), dim=-1)
        drawn = {
            "usage_over_time": pictures.usage_over_time(history.numpy(), layers, list(self._usage)),
            "similarity": pictures.similarity_map(similarity.numpy(), layers),
        }
        if moe.top_k > 1:
            pairs = torch.stack([co_activation(experts, moe.num_experts) for experts in routes])
            drawn["co_activation"] = pictures.co_activation_map(pairs.numpy(), layers)
        for name, picture in drawn.items():
            writer.add_image(f"probe/{name}", picture, step, dataformats="HWC")
