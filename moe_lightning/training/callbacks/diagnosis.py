"""Warns, once for each kind of trouble, when routing stays unhealthy."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from moe_lightning.analysis.health import BALANCE_RULES, CONSTANT_WEIGHT, RULES, Observation
from moe_lightning.errors import SetupWarning
from moe_lightning.model.routers import Router
from moe_lightning.model.transformer import CausalLM
from moe_lightning.parallel.collectives import sum_over_processes
from moe_lightning.shards import is_sharded, local
from moe_lightning.training.module import LanguageModelModule
from moe_lightning.training.monitor import logs
from moe_lightning.training.monitor.step_report import StepReport

PATIENCE = 20  # steps


def balance_patience(steps: float) -> int:
    """The steps for which uneven routing is let pass. A longer run takes longer to warm up."""
    return int(min(max(50, steps / 10), 1000))


def router_gradient_norms(model: CausalLM) -> Tensor:
    """[layers]; NaN for a router with no weight to train. Every process of a sharded model must call this."""
    device = model.token_embedding.weight.device
    squares = torch.zeros(len(model.moe_layers()), dtype=torch.float32, device=device)
    for index, layer in enumerate(model.moe_layers()):
        trained = [weight for weight in layer.router.parameters() if weight.requires_grad]
        if not trained:
            squares[index] = torch.nan
        for weight in trained:
            if weight.grad is not None:
                squares[index] += local(weight.grad).float().square().sum()
    if is_sharded(model.token_embedding.weight):
        squares = sum_over_processes(squares)
    return squares.sqrt().cpu()


def has_constant_weight(router: Router) -> bool:
    return router.moe.top_k == 1 and router.moe.renormalizes and type(router).weigh is Router.weigh


def observe(report: StepReport, router_gradient_norms: Tensor, balancers: Iterable[str]) -> Observation:
    usage = report.usage
    assert usage is not None
    tags = {name: f"aux/{name}_weighted" for name in balancers}
    weighted_terms = {name: report.scalars[tag] for name, tag in tags.items() if tag in report.scalars}
    return Observation(
        list(usage["counts"]),
        usage["largest_logit"],
        usage["dropped_tokens"],
        router_gradient_norms,
        report.scalars["train/loss"],
        weighted_terms,
        usage["experts_per_token"],
        usage["zeroed_weights"],
    )


class Diagnosis(Callback):
    """Looks only at the logged steps, whose statistics have been computed anyway."""

    def __init__(self) -> None:
        self.findings: dict[str, dict[str, Any]] = {}  # by rule: the step and the message
        self._recent: dict[int, Observation] = {}  # by step
        self._norms: Tensor | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"findings": self.findings}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.findings = dict(state_dict["findings"])

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        # A balancer's gradient would hide this fault from the rule.
        if "no_router_gradient" in self.findings or not any(map(has_constant_weight, module.model.routers())):
            return
        moe = module.arch.moe
        said_at_setup = moe and moe.top_k == 1 and moe.renormalizes and moe.router.class_path == "Router"
        self._report(trainer, "no_router_gradient", CONSTANT_WEIGHT, warn=not said_at_setup)

    def on_before_optimizer_step(self, trainer: Trainer, module: LanguageModelModule, optimizer: Any) -> None:
        if module.arch.moe and module.step_state.is_logged(trainer):
            self._norms = router_gradient_norms(module.model)

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        norms = self._norms
        self._norms = None
        report = module.step_state.report
        if norms is None or report is None or report.usage is None:
            return
        step = report.step
        # Looking at every step would tell the rules little more than a few steps in each span do.
        if step - max(self._recent, default=-PATIENCE) >= PATIENCE // 4:
            self._recent[step] = observe(report, norms, module.balancers)
            self._examine(trainer, module, step)
        if norms.isfinite().any():
            by_layer = logs.by_layer("router_grad_norm", module.arch.moe_layers, norms.tolist())
            logs.log_scalars(trainer, by_layer, step)
        logs.log_glance(trainer, {"diagnoses": len(self.findings)}, step)

    def _examine(self, trainer: Trainer, module: LanguageModelModule, step: int) -> None:
        longest = balance_patience(module.step_state.schedule.steps)
        for rule in RULES:
            span = self._span(step - (longest if rule in BALANCE_RULES else PATIENCE))
            if not span or rule.__name__ in self.findings:
                continue
            message = rule(list(span.values()), module.arch)
            if message:
                self._report(trainer, rule.__name__, message)
        self._recent = self._span(step - longest) or self._recent

    def _span(self, since: int) -> dict[int, Observation]:
        """The fewest recent observations that reach back to `since`; none if the watch began later."""
        first = max((step for step in self._recent if step <= since), default=None)
        return {} if first is None else {step: seen for step, seen in self._recent.items() if step >= first}

    def _report(self, trainer: Trainer, name: str, message: str, warn: bool = True) -> None:
        step = trainer.global_step
        self.findings[name] = {"step": step, "message": message}
        for writer in logs.writers(trainer):
            writer.add_text(f"diagnosis/{name}", message.replace(". ", ".\n", 1), step)
        if warn and trainer.is_global_zero:
            warnings.warn(f"at step {step}, {message}", SetupWarning, stacklevel=1)
