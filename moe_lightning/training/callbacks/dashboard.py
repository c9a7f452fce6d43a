"""What makes a run's TensorBoard page a dashboard: charts, settings, speed, a sample and a heat map."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Callback, Trainer

from moe_lightning.errors import require
from moe_lightning.training.lightning.strategies import Sharded
from moe_lightning.training.module import LanguageModelModule
from moe_lightning.training.monitor import logs
from moe_lightning.training.monitor.pictures import usage_heat_map
from moe_lightning.training.sampling import PROMPT_TOKENS, sample_text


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


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value if isinstance(value, bool | int | float) else str(value)


def hparams_summary(config: Mapping[str, Any]) -> Any:
    """The run's values alone. With a list of columns too, TensorBoard would take one run's list for all.

    It then opens on the settings that differ among the runs that have them. So a dense model has 0 experts.
    """
    from torch.utils.tensorboard.summary import hparams

    values = {"model.arch.moe.num_experts": 0} | dict(flatten(config))
    values.pop("run_dir", None)  # the row's name says that
    _columns, own_values, _end = hparams(values, {})
    return own_values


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
        "Experts per token": "experts_per_token/",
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
    """The first two arguments are `monitor.*` settings. `config` goes to the HParams tab."""

    def __init__(
        self,
        sample_tokens: int = MonitorConfig.sample_tokens,
        pictures: bool = MonitorConfig.pictures,
        config: dict[str, Any] | None = None,
    ) -> None:
        self.monitor = MonitorConfig(sample_tokens, pictures)
        self.config = config
        self.sample: str | None = None
        self._prompt: list[int] = []

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._last = trainer.global_step, module.clock.tokens, module.clock.seconds
        for writer in logs.writers(trainer):
            if self.config is not None and trainer.enable_autolog_hparams:
                writer.file_writer.add_summary(hparams_summary(self.config), trainer.global_step)
            writer.add_custom_scalars(layout(routed=module.arch.moe is not None))

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        step, tokens, seconds = self._last
        if module.report is None or module.report.step <= step:
            return
        self._last = module.report.step, module.clock.tokens, module.clock.seconds
        speed = (module.clock.tokens - tokens) / (self._last[2] - seconds)
        logs.log_scalars(trainer, {"perf/tokens_per_second": speed}, trainer.global_step)

    def on_validation_batch_start(self, trainer: Trainer, module: Any, batch: Any, *_: Any) -> None:
        if not self._prompt and isinstance(batch, Mapping) and "input_ids" in batch:
            self._prompt = batch["input_ids"][0, :PROMPT_TOKENS].tolist()

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if trainer.sanity_checking or not math.isfinite(module.validation.get("val_loss", 0)):
            return
        step, takes_part = (
            trainer.global_step,
            trainer.is_global_zero or isinstance(trainer.strategy, Sharded),
        )
        if self.monitor.sample_tokens and module.tokenizer is not None and self._prompt and takes_part:
            self.sample = sample_text(module, module.tokenizer, self._prompt, self.monitor.sample_tokens)
        for writer in logs.writers(trainer):
            if self.sample is not None:
                writer.add_text("sample", logs.verbatim(self.sample), step)
            if self.monitor.pictures and "expert_usage" in module.validation:
                picture = usage_heat_map(module.validation["expert_usage"], module.arch.moe_layers)
                writer.add_image("expert_usage/heat_map", picture, step, dataformats="HWC")
