"""What makes a run's TensorBoard page a dashboard: charts, speed, a sample and a heat map."""

import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer

from moe_lightning.config.callbacks import MonitorConfig
from moe_lightning.training.callbacks.sampling import prompt_in, sample_text
from moe_lightning.training.lightning.strategies import runs_the_model
from moe_lightning.training.module import LanguageModelModule
from moe_lightning.training.monitor import logs
from moe_lightning.training.monitor.pictures import usage_heat_map
from moe_lightning.training.monitor.speed import Speedometer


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
    pace = {
        "Tokens per second": "perf/tokens_per_second",
        "Share of the device's matrix rate": "perf/utilization",
        "Learning rate": "optim/.*lr$",
    }
    groups = {"Is it learning?": learning, "Is routing healthy?": routing if routed else {}, "Pace": pace}
    return {
        group: {title: ["Multiline", [f"^{pattern}"]] for title, pattern in charts.items()}
        for group, charts in groups.items()
        if charts
    }


class Dashboard(Callback):
    """The arguments are `monitor.*` settings."""

    def __init__(
        self,
        sample_tokens: int = MonitorConfig.sample_tokens,
        pictures: bool = MonitorConfig.pictures,
    ) -> None:
        self.monitor = MonitorConfig(sample_tokens, pictures)
        self.sample: str | None = None
        self._prompt: list[int] = []

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._speedometer = Speedometer(trainer, module.model, module.run_state.clock)
        for writer in logs.writers(trainer):
            writer.summary_writer.add_custom_scalars(layout(routed=module.arch.moe is not None))

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        report = module.step_state.report
        if report is not None and report.step > self._speedometer.step:
            logs.log_scalars(trainer, self._speedometer.read(report), trainer.global_step)

    def on_validation_batch_start(self, trainer: Trainer, module: Any, batch: Any, *_: Any) -> None:
        if not self._prompt and isinstance(batch, Mapping) and "input_ids" in batch:
            self._prompt = prompt_in(batch)

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        validation = module.run_state.validation
        if trainer.sanity_checking or not math.isfinite(validation.get("val_loss", 0)):
            return
        step = trainer.global_step
        has_prompt = module.tokenizer is not None and self._prompt
        if self.monitor.sample_tokens and has_prompt and runs_the_model(trainer):
            self.sample = sample_text(module, self._prompt, self.monitor.sample_tokens)
        for writer in logs.writers(trainer):
            if self.sample is not None:
                writer.add_text("sample", self.sample, step)
            if self.monitor.pictures and "expert_usage" in validation:
                picture = usage_heat_map(validation["expert_usage"], module.arch.moe_layers)
                writer.add_picture("expert_usage/heat_map", picture, step)
