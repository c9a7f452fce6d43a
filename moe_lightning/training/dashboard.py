"""What a run writes to TensorBoard. The x axis is the optimiser step everywhere."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from moe_lightning.model.architecture import require
from moe_lightning.training.clock import Clock
from moe_lightning.training.pictures import usage_heat_map
from moe_lightning.training.sampling import PROMPT_TOKENS, sample_text
from moe_lightning.training.strategies import Sharded

LAYER_SCALARS = ("router_entropy", "max_violation", "dead_experts", "dropped_tokens", "largest_logit")
# TensorBoard opens on the tags that sort first, so these are numbered, in a group that comes before `aux`.
GLANCE = ("train_loss", "val_loss", "max_violation", "dead_experts", "churn", "diagnoses")


@dataclass(frozen=True)
class MonitorConfig:
    """What is looked at during each validation, besides the loss.

    Args:
        sample_tokens: The length of the text sample. 0: none.
        pictures: Draw the heat map of expert usage, and the probe's pictures.
        probe_tokens: Validation tokens whose routes are followed through training. 0: no probe.
        diagnose: Warn when routing is sick.
    """

    sample_tokens: int = 112
    pictures: bool = True
    probe_tokens: int = 4096
    diagnose: bool = True

    def __post_init__(self) -> None:
        require(self.sample_tokens >= 0, "monitor.sample_tokens must be 0 or more")
        require(self.probe_tokens >= 0, "monitor.probe_tokens must be 0 or more")


class RunLogger(TensorBoardLogger):
    """Writes into the run folder itself. Events that an earlier attempt wrote after `step` are dropped."""

    def __init__(self, folder: Path, step: int) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False, purge_step=step + 1)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The Dashboard logs them, from the whole config."""

    def save(self) -> None:
        if self._experiment is not None:
            self._experiment.flush()


def verbatim(text: str) -> str:
    """Markdown that shows `text` as it is: a fenced block whose fence is longer than any inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value if isinstance(value, bool | int | float) else str(value)


def by_layer(name: str, layers: Sequence[int], values: Sequence[float]) -> dict[str, float]:
    return {f"{name}/layer_{layer}": value for layer, value in zip(layers, values, strict=True)}


def write_usage_histogram(writer: Any, tag: str, counts: Tensor, step: int) -> None:
    """One bucket for each expert, centred on its index."""
    index = torch.arange(len(counts), dtype=counts.dtype)
    writer.add_histogram_raw(
        tag,
        min=-0.5,
        max=len(counts) - 0.5,
        num=float(counts.sum()),
        sum=float(counts @ index),
        sum_squares=float(counts @ index**2),
        bucket_limits=(index + 0.5).tolist(),
        bucket_counts=counts.tolist(),
        global_step=step,
    )


def layout(routed: bool) -> dict[str, dict[str, list[Any]]]:
    """The Custom Scalars tab: each chart draws every tag that its pattern matches."""
    learning = {
        "Loss": "(train|val)/loss$",
        "Validation bits per byte": "val/bits_per_byte",
        "Gradient norm": "optim/grad_norm",
    }
    routing = {
        "Maximum violation (0 is even)": "max_violation/",
        "Dead experts": "dead_experts/",
        "Churn since the last probe": "churn/",
        "Router entropy": "router_entropy/",
        "Largest router logit": "largest_logit/",
        "Router gradient norm": "router_grad_norm/",
        "Share of assignments dropped": "dropped_tokens/",
        "Similarity between experts": "expert_similarity/",
        "Weighted auxiliary terms": "aux/.*_weighted$",
    }
    pace = {"Tokens per second": "perf/tokens_per_second", "Learning rate": "optim/.*lr$"}
    groups = {"Is it learning?": learning, "Is routing healthy?": routing if routed else {}, "Pace": pace}
    return {
        group: {title: ["Multiline", [f"^{pattern}"]] for title, pattern in charts.items()}
        for group, charts in groups.items()
        if charts
    }


class Dashboard(Callback):
    """All but the losses, which the module logs. Scalars go to every logger; the rest to `logger` alone."""

    def __init__(
        self, logger: RunLogger | None, monitor: MonitorConfig, clock: Clock, config: dict[str, Any]
    ) -> None:
        self.logger = logger
        self.monitor = monitor
        self.clock = clock
        self.config = config
        self.sample: str | None = None
        self._prompt: list[int] = []

    def writer(self, trainer: Trainer) -> Any:
        """The SummaryWriter, in the one process that logs."""
        return self.logger.experiment if self.logger is not None and trainer.is_global_zero else None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._last = trainer.global_step, self.clock.seconds
        if writer := self.writer(trainer):
            from torch.utils.tensorboard.summary import hparams

            metrics = dict.fromkeys(["val/loss", "val/bits_per_byte", "perf/tokens_per_second"], 0.0)
            for summary in hparams(dict(flatten(self.config)), metrics):
                writer.file_writer.add_summary(summary, trainer.global_step)
            writer.add_custom_scalars(layout(routed=module.arch.moe is not None))

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        report, (last_step, last_seconds) = module.report, self._last
        if report is None or report.step == last_step:
            return
        self._last = report.step, self.clock.seconds
        speed = (report.step - last_step) * self.clock.tokens_per_step / (self._last[1] - last_seconds)
        scalars = {"perf/tokens_per_second": speed}
        self.glance(trainer, {"train_loss": report.scalars["train/loss"]})
        if (usage := report.usage) is not None:
            for name in LAYER_SCALARS:
                scalars |= by_layer(name, module.arch.moe_layers, usage[name].tolist())
            worst, dead = usage["max_violation"].max(), usage["dead_experts"].sum()
            self.glance(trainer, {"max_violation": float(worst), "dead_experts": int(dead)})
            if writer := self.writer(trainer):
                for layer, counts in zip(module.arch.moe_layers, usage["counts"], strict=True):
                    write_usage_histogram(writer, f"expert_usage/layer_{layer}", counts, report.step)
        self._log(trainer, scalars)

    def on_validation_batch_start(self, trainer: Trainer, module: Any, batch: Any, *_: Any) -> None:
        if not self._prompt:
            self._prompt = batch["input_ids"][0, :PROMPT_TOKENS].tolist()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.sanity_checking:
            return
        result, step, writer = module.validation, trainer.global_step, self.writer(trainer)
        scalars = {
            f"val_by_source/{name}": loss for name, loss in result.get("val_loss_by_source", {}).items()
        }
        scalars |= {
            f"val/{name}": result[name] for name in ("max_violation", "dead_experts") if name in result
        }
        self._log(trainer, scalars)
        self.glance(trainer, {"val_loss": result["val_loss"]})
        if not torch.tensor(result["val_loss"]).isfinite():
            return
        if self.monitor.sample_tokens and (trainer.is_global_zero or isinstance(trainer.strategy, Sharded)):
            tokenizer = trainer.datamodule.text_tokenizer
            self.sample = sample_text(module, tokenizer, self._prompt, self.monitor.sample_tokens)
            if writer:
                writer.add_text("sample", verbatim(self.sample), step)
        if writer and self.monitor.pictures and "expert_usage" in result:
            picture = usage_heat_map(result["expert_usage"], module.arch.moe_layers)
            writer.add_image("expert_usage/heat_map", picture, step, dataformats="HWC")

    def glance(self, trainer: Trainer, values: Mapping[str, float]) -> None:
        """Put figures of GLANCE on TensorBoard's first screen."""
        if writer := self.writer(trainer):
            for name, value in values.items():
                writer.add_scalar(f"at_a_glance/{GLANCE.index(name) + 1}_{name}", value, trainer.global_step)

    def log_layers(self, trainer: Trainer, module: Any, name: str, values: Sequence[float]) -> None:
        self._log(trainer, by_layer(name, module.arch.moe_layers, values))

    @staticmethod
    def _log(trainer: Trainer, scalars: dict[str, float]) -> None:
        for logger in trainer.loggers:
            logger.log_metrics(scalars, step=trainer.global_step)
