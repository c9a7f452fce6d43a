"""Follows the routes of one fixed batch through training."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from moe_lightning.analysis.own_model import OwnModel
from moe_lightning.analysis.probes import ProbeRoutes, ProbeStore
from moe_lightning.analysis.recording import Recording, record
from moe_lightning.analysis.similarity import expert_similarity
from moe_lightning.analysis.spelling import Speller
from moe_lightning.analysis.statistics import agreement, co_activation, typical_tokens, usage
from moe_lightning.analysis.windows import Windows, padded
from moe_lightning.config.callbacks import MonitorConfig
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.model.architecture import Architecture
from moe_lightning.training.hooks import check_batch
from moe_lightning.training.lightning.strategies import between_steps, runs_the_model
from moe_lightning.training.module import LanguageModelModule
from moe_lightning.training.monitor import logs, pictures
from moe_lightning.training.monitor.events import EventWriter

TYPICAL_TOKENS = 8


def probe_windows(trainer: Trainer, tokens: int) -> Windows:
    """From all over our validation set, or from the start of a loader of the user's own."""
    data = trainer.datamodule
    if isinstance(data, CorpusDataModule):
        return Windows(Windows.spread_over(data.validation_windows(), tokens).input_ids)
    loader: Any = trainer.val_dataloaders
    if isinstance(loader, list | tuple) and not isinstance(loader[0], Mapping):  # several loaders
        loader = loader[0]
    rows = []
    for batch in loader:
        check_batch(batch)
        real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
        for row, kept in zip(batch["input_ids"], real, strict=True):
            rows.append(row[kept].tolist())
            if sum(map(len, rows)) >= tokens:
                return Windows(padded(rows))
    return Windows(padded(rows))


class Probe(Callback):
    """Routes `tokens` validation tokens before the first step and at each validation.

    With a `folder` it keeps the routes there, for `analyze` and for a continued run.
    """

    def __init__(
        self,
        folder: str | Path | None = None,
        tokens: int = MonitorConfig.probe_tokens,
        pictures: bool = MonitorConfig.pictures,
    ) -> None:
        self.store = None if folder is None else ProbeStore(Path(folder).expanduser())
        self.monitor = MonitorConfig(pictures=pictures, probe_tokens=tokens)
        self.windows: Windows | None = None  # None in a process that has no part in probing

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._previous: Tensor | None = None
        self._usage: dict[int, list[Tensor]] = {}  # by step, an [experts] for each layer
        self._store = self.store if trainer.is_global_zero and not trainer.fast_dev_run else None
        if self._store is not None:
            self._store.drop_after(trainer.global_step or -1)
        if module.arch.moe is None or not self.monitor.probe_tokens:
            return
        if not trainer.val_dataloaders or not runs_the_model(trainer):
            return
        self.windows = probe_windows(trainer, self.monitor.probe_tokens)
        self.speller = Speller(module.tokenizer) if module.tokenizer else None
        if trainer.global_step == 0:
            self._probe(trainer, module)
        elif self._store is not None:
            for routes in self._store.read(until=trainer.global_step):
                if torch.equal(routes.input_ids, self.windows.input_ids):  # probe_tokens may have changed
                    self._remember(routes, module.arch)

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if self.windows is None or trainer.sanity_checking or trainer.state.fn != "fit":
            return
        if not math.isfinite(module.run_state.validation.get("val_loss", 0)):
            return
        previous = self._previous
        step = trainer.global_step
        layers = module.arch.moe_layers
        recording = self._probe(trainer, module)
        pairs = zip(module.model.moe_layers(), recording.inputs, strict=True)
        similarity = [expert_similarity(layer.experts, inputs) for layer, inputs in pairs]
        scalars = logs.by_layer("expert_similarity", layers, [float(each.nanmean()) for each in similarity])
        if previous is not None:
            churn = [1 - agreement(*pair) for pair in zip(recording.experts, previous, strict=True)]
            scalars |= logs.by_layer("churn", layers, churn)
            logs.log_glance(trainer, {"churn": sum(churn) / len(churn)}, step)
        logs.log_scalars(trainer, scalars, step)
        for writer in logs.writers(trainer):
            self._write_tokens(writer, module.arch, recording.experts, step)
            if self.monitor.pictures:
                self._draw(writer, module.arch, recording.experts, similarity, step)

    def _probe(self, trainer: Trainer, module: LanguageModelModule) -> Recording:
        assert self.windows is not None and module.arch.moe is not None
        modes = {part: part.training for part in module.model.modules()}
        module.model.eval()
        with (
            torch.random.fork_rng([module.device] if module.device.type == "cuda" else []),
            between_steps(trainer, module.model, module.run_state.config.compile),
        ):
            recording = record(OwnModel(module.model), self.windows)
        for part, mode in modes.items():
            part.training = mode
        routes = ProbeRoutes(trainer.global_step, self.windows.input_ids, recording.experts)
        self._remember(routes, module.arch)
        if self._store is not None:
            self._store.write(routes)
        return recording

    def _remember(self, routes: ProbeRoutes, arch: Architecture) -> None:
        self._previous = routes.experts
        layers = zip(routes.experts, arch.moe_settings, strict=True)
        self._usage[routes.step] = [usage(experts, moe.num_experts) for experts, moe in layers]

    def _write_tokens(self, writer: EventWriter, arch: Architecture, routes: Tensor, step: int) -> None:
        assert self.windows is not None
        label = self.speller.label if self.speller else str
        for layer, moe, experts in zip(arch.moe_layers, arch.moe_settings, routes, strict=True):
            typical = typical_tokens(experts, self.windows.token_ids, moe.num_experts, TYPICAL_TOKENS)
            lines = [
                f"expert {expert:<3} " + "   ".join(f"{label(i)} {share:.0%}" for i, share, _ in tokens)
                for expert, tokens in enumerate(typical)
            ]
            writer.add_text(f"typical_tokens/layer_{layer}", "\n".join(lines), step)

    def _draw(
        self, writer: EventWriter, arch: Architecture, routes: Tensor, similarity: list[Tensor], step: int
    ) -> None:
        layers = arch.moe_layers
        history = [torch.stack(steps, dim=-1).numpy() for steps in zip(*self._usage.values(), strict=True)]
        drawn = {
            "usage_over_time": pictures.usage_over_time(history, layers, list(self._usage)),
            "similarity": pictures.similarity_map([each.numpy() for each in similarity], layers),
        }
        if routes.shape[-1] > 1:
            by_layer = zip(routes, arch.moe_settings, strict=True)
            pairs = [co_activation(experts, moe.num_experts).numpy() for experts, moe in by_layer]
            drawn["co_activation"] = pictures.co_activation_map(pairs, layers)
        for name, picture in drawn.items():
            writer.add_picture(f"probe/{name}", picture, step)
