"""Warns, once for each kind of trouble, when routing stays sick."""

import warnings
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

PATIENCE = 20  # steps


def balance_patience(steps: float) -> int:
    """A longer run warms up for longer, and its routers are young for longer."""
    return int(min(max(50, steps / 10), 1000))


def router_gradient_norms(model: CausalLM) -> Tensor:
    """[layers]; NaN for a router with no weight to train. Every process of a sharded model must call this."""
    device = model.token_embedding.weight.device
    squares = torch.zeros(len(model.moe_layers()), dtype=torch.float32, device=device)
    for index, layer in enumerate(model.moe_layers()):
        trained = [weight for weight in layer.router.parameters() if weight.requires_grad]
        gradients = [local(weight.grad).float() for weight in trained if weight.grad is not None]
        squares[index] = sum(gradient.square().sum() for gradient in gradients) if trained else torch.nan
    return (sum_over_processes(squares) if is_sharded(model.token_embedding.weight) else squares).sqrt().cpu()


class Diagnosis(Callback):
    """Looks at the logged steps alone, whose statistics are paid for already."""

    def __init__(self) -> None:
        self.findings: dict[str, dict[str, Any]] = {}  # by rule: the step and the message
        self._recent: dict[int, Observation] = {}  # by step
        self._norms: Tensor | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"findings": self.findings}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.findings = dict(state_dict["findings"])

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        moe = module.arch.moe
        if moe is None or moe.top_k > 1 or not moe.renormalizes or "no_router_gradient" in self.findings:
            return
        # A balancer's gradient would hide this one from the rule.
        if type(module.model.moe_layers()[0].router).weigh is Router.weigh:
            said_at_setup = moe.router.class_path == "Router"
            self._report(trainer, "no_router_gradient", CONSTANT_WEIGHT, warn=not said_at_setup)

    def on_before_optimizer_step(self, trainer: Trainer, module: LanguageModelModule, optimizer: Any) -> None:
        if module.arch.moe and module.is_logged_step:
            self._norms = router_gradient_norms(module.model)

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        norms, self._norms = self._norms, None
        if norms is None or module.report is None or module.report.usage is None:
            return
        step, scalars, usage = module.report.step, module.report.scalars, module.report.usage
        terms = {
            name: scalars[tag] for name in module.balancers if (tag := f"aux/{name}_weighted") in scalars
        }
        seen = usage["counts"], usage["largest_logit"], usage["dropped_tokens"]
        # Logging every step would tell the rules little more than a few steps in each span do.
        if step - max(self._recent, default=-PATIENCE) >= PATIENCE // 4:
            slots = usage["experts_per_token"], usage["zeroed_weights"]
            self._recent[step] = Observation(*seen, norms, scalars["train/loss"], terms, *slots)
            self._examine(trainer, module, step)
        if norms.isfinite().any():
            by_layer = logs.by_layer("router_grad_norm", module.arch.moe_layers, norms.tolist())
            logs.log_scalars(trainer, by_layer, step)
        logs.log_glance(trainer, {"diagnoses": len(self.findings)}, step)

    def _examine(self, trainer: Trainer, module: LanguageModelModule, step: int) -> None:
        longest = balance_patience(module.schedule.steps)
        for rule in RULES:
            span = self._span(step - (longest if rule in BALANCE_RULES else PATIENCE))
            if (
                span
                and rule.__name__ not in self.findings
                and (message := rule([*span.values()], module.arch))
            ):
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
            writer.add_text(f"diagnosis/{name}", logs.verbatim(message.replace(". ", ".\n", 1)), step)
        if warn and trainer.is_global_zero:
            warnings.warn(f"at step {step}, {message}", SetupWarning, stacklevel=1)
