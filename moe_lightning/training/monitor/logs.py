"""Writes to a Trainer's loggers. The x axis is the optimiser step everywhere.

Scalars go to every logger, and to `callback_metrics`. All else goes to the TensorBoard loggers alone.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from moe_lightning.training.monitor.events import EventWriter
from moe_lightning.training.monitor.step_report import StepReport
from moe_lightning.training.monitor.tags import glance_tag

LAYER_SCALARS = (
    "router_entropy",
    "max_violation",
    "dead_experts",
    "dropped_tokens",
    "largest_logit",
    "experts_per_token",
)


def has_tensorboard(trainer: Trainer) -> bool:
    return any(isinstance(logger, TensorBoardLogger) for logger in trainer.loggers)


def writers(trainer: Trainer) -> list[EventWriter]:
    """One for each TensorBoard logger. Only the first process has any."""
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [EventWriter(logger) for logger in loggers if isinstance(logger, TensorBoardLogger)]


def log_scalars(trainer: Trainer, scalars: dict[str, float], step: int) -> None:
    """Not `self.log`, which costs 0.4 ms a value, and whose x axis is one step behind."""
    trainer.callback_metrics.update({tag: torch.tensor(float(value)) for tag, value in scalars.items()})
    for logger in trainer.loggers:
        if not isinstance(logger, TensorBoardLogger) or _logs_in_its_own_way(logger):
            logger.log_metrics(scalars, step=step)
        elif trainer.is_global_zero:
            EventWriter(logger).add_scalars(scalars, step)


def _logs_in_its_own_way(logger: Logger) -> bool:
    return type(logger).log_metrics is not TensorBoardLogger.log_metrics


def log_glance(trainer: Trainer, values: Mapping[str, float], step: int) -> None:
    """Put figures on TensorBoard's first screen."""
    for writer in writers(trainer):
        writer.add_scalars({glance_tag(name): value for name, value in values.items()}, step)


def by_layer(name: str, layers: Sequence[int], values: Sequence[float]) -> dict[str, float]:
    return {f"{name}/layer_{layer}": value for layer, value in zip(layers, values, strict=True)}


def log_step(trainer: Trainer, report: StepReport, layers: Sequence[int]) -> None:
    loss = report.scalars["train/loss"]
    log_scalars(trainer, report.scalars, report.step)
    log_glance(trainer, {"train_loss": loss}, report.step)
    trainer.progress_bar_metrics["train/loss"] = loss
    if report.usage is not None:
        log_routing(trainer, report, layers)


def log_validation(trainer: Trainer, result: Mapping[str, Any]) -> None:
    log_scalars(trainer, validation_scalars(result), trainer.global_step)
    log_glance(trainer, {"val_loss": result["val_loss"]}, trainer.global_step)
    trainer.progress_bar_metrics["val/loss"] = result["val_loss"]


def log_routing(trainer: Trainer, report: StepReport, layers: Sequence[int]) -> None:
    usage = report.usage
    step = report.step
    assert usage is not None
    scalars: dict[str, float] = {}
    for name in LAYER_SCALARS:
        scalars |= by_layer(name, layers, usage[name].tolist())
    log_scalars(trainer, scalars, step)
    worst = float(usage["max_violation"].max())
    dead = int(usage["dead_experts"].sum())
    log_glance(trainer, {"max_violation": worst, "dead_experts": dead}, step)
    for writer in writers(trainer):
        for layer, counts in zip(layers, report.mean_counts, strict=True):
            writer.add_usage_histogram(f"expert_usage/layer_{layer}", counts, step)


def validation_scalars(result: Mapping[str, Any]) -> dict[str, float]:
    """From the names of summary.json to tags."""
    names = {f"val/{name}": f"val_{name}" for name in ("loss", "perplexity", "bits_per_byte")}
    names |= {f"val/{name}": name for name in ("max_violation", "dead_experts", "experts_per_token")}
    scalars = {tag: float(result[name]) for tag, name in names.items() if result.get(name) is not None}
    for source, loss in result.get("val_loss_by_source", {}).items():
        scalars[f"val_by_source/{source}"] = loss
    return scalars
