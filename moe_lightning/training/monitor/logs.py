"""Writes to a Trainer's loggers. The x axis is the optimiser step everywhere.

Scalars go to every logger, and to `callback_metrics`. All else goes to the TensorBoard loggers alone.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from moe_lightning.training.monitor.step_report import StepReport

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

LAYER_SCALARS = (
    "router_entropy",
    "max_violation",
    "dead_experts",
    "dropped_tokens",
    "largest_logit",
    "experts_per_token",
)
# TensorBoard opens on the tags that sort first, so these are numbered, in a group that comes before `aux`.
GLANCE = ("train_loss", "val_loss", "max_violation", "dead_experts", "churn", "diagnoses")


class RunLogger(TensorBoardLogger):
    """Writes into the run folder itself. Events that an earlier attempt wrote after `step` are dropped."""

    def __init__(self, folder: Path, step: int) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False, purge_step=step + 1)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The Dashboard logs them, from the whole config."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """One event holds all the numbers. With one for each, a card would idle for milliseconds."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        numbers = {tag: value for tag, value in metrics.items() if isinstance(value, float | int)}
        if numbers:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in numbers.items()]
            self.experiment.file_writer.add_summary(Summary(value=values), step)
        super().log_metrics({tag: value for tag, value in metrics.items() if tag not in numbers}, step)

    def save(self) -> None:
        self.experiment.flush()


def writers(trainer: Trainer) -> list["SummaryWriter"]:
    """The TensorBoard writers. Only the first process has any."""
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if isinstance(logger, TensorBoardLogger)]


def log_scalars(trainer: Trainer, scalars: dict[str, float], step: int) -> None:
    """Not `self.log`, which costs 0.4 ms a value, and whose x axis is one step behind."""
    trainer.callback_metrics.update({tag: torch.tensor(float(value)) for tag, value in scalars.items()})
    for logger in trainer.loggers:
        logger.log_metrics(scalars, step=step)


def log_glance(trainer: Trainer, values: Mapping[str, float], step: int) -> None:
    """Put figures of GLANCE on TensorBoard's first screen."""
    for writer in writers(trainer):
        for name, value in values.items():
            writer.add_scalar(f"at_a_glance/{GLANCE.index(name) + 1}_{name}", value, step)


def by_layer(name: str, layers: Sequence[int], values: Sequence[float]) -> dict[str, float]:
    return {f"{name}/layer_{layer}": value for layer, value in zip(layers, values, strict=True)}


def log_step(trainer: Trainer, report: StepReport, layers: Sequence[int]) -> None:
    loss = report.scalars["train/loss"]
    log_scalars(trainer, report.scalars, report.step)
    log_glance(trainer, {"train_loss": loss}, report.step)
    trainer.progress_bar_metrics["train/loss"] = loss
    if report.usage is not None:
        log_routing(trainer, report.usage, layers, report.step)


def log_validation(trainer: Trainer, result: Mapping[str, Any]) -> None:
    log_scalars(trainer, validation_scalars(result), trainer.global_step)
    log_glance(trainer, {"val_loss": result["val_loss"]}, trainer.global_step)
    trainer.progress_bar_metrics["val/loss"] = result["val_loss"]


def log_routing(trainer: Trainer, usage: Mapping[str, Tensor], layers: Sequence[int], step: int) -> None:
    """`usage` is what `ExpertUsage` computes."""
    scalars: dict[str, float] = {}
    for name in LAYER_SCALARS:
        scalars |= by_layer(name, layers, usage[name].tolist())
    log_scalars(trainer, scalars, step)
    worst = float(usage["max_violation"].max())
    dead = int(usage["dead_experts"].sum())
    log_glance(trainer, {"max_violation": worst, "dead_experts": dead}, step)
    for writer in writers(trainer):
        for layer, counts in zip(layers, usage["counts"], strict=True):
            write_usage_histogram(writer, f"expert_usage/layer_{layer}", counts, step)


def write_usage_histogram(writer: "SummaryWriter", tag: str, counts: Tensor, step: int) -> None:
    """One bucket for each expert, centred on its index.

    TensorBoard drops the empty buckets at either end, and stretches the outermost of the rest to `min` and
    `max`. So these must be the edges of the experts in use, or dead experts would look busy.
    """
    index = torch.arange(len(counts), dtype=counts.dtype)
    used = index[counts > 0].tolist() or index.tolist()
    writer.add_histogram_raw(
        tag,
        min=used[0] - 0.5,
        max=used[-1] + 0.5,
        num=float(counts.sum()),
        sum=float(counts @ index),
        sum_squares=float(counts @ index**2),
        bucket_limits=(index + 0.5).tolist(),
        bucket_counts=counts.tolist(),
        global_step=step,
    )


def validation_scalars(result: Mapping[str, Any]) -> dict[str, float]:
    """From the names of summary.json to tags."""
    names = {f"val/{name}": f"val_{name}" for name in ("loss", "perplexity", "bits_per_byte")}
    names |= {f"val/{name}": name for name in ("max_violation", "dead_experts", "experts_per_token")}
    scalars = {tag: float(result[name]) for tag, name in names.items() if result.get(name) is not None}
    for source, loss in result.get("val_loss_by_source", {}).items():
        scalars[f"val_by_source/{source}"] = loss
    return scalars


def verbatim(text: str) -> str:
    """Markdown that shows `text` as it is: a fenced block whose fence is longer than any inside it."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}\n{text}\n{fence}"
