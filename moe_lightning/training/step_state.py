"""The optimiser step that is under way. This is the one owner of what its micro-batches leave behind."""

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from moe_lightning.balancers.ensemble import Balancing
from moe_lightning.config.model import ModelConfig
from moe_lightning.model.transformer import CausalLM
from moe_lightning.training.monitor import logs
from moe_lightning.training.monitor.step_report import (
    CountsBetweenReports,
    MicroBatch,
    StepReport,
    report_step,
)
from moe_lightning.training.optim.gradients import clip_to_norm, gradient_norm, values_of
from moe_lightning.training.optim.schedule import RateSchedule
from moe_lightning.training.optim.state import parameters_of
from moe_lightning.training.step_mean import StepMean

MASKS = ("attention_mask", "stats_mask", "document_ids")


class StepState:
    schedule: RateSchedule  # from `begin` on

    def __init__(self) -> None:
        self.mean = StepMean()
        self.report: StepReport | None = None  # of the latest logged step
        self._micro_batches: list[MicroBatch] = []  # kept only in a step that is logged
        self._between = CountsBetweenReports()
        self._gradient_norm: Tensor | None = None

    def begin(self, trainer: Trainer, config: ModelConfig) -> None:
        """Training starts, so nothing is under way."""
        self.schedule = RateSchedule(trainer, config.optim)
        self.mean = StepMean(trainer.world_size)
        self.report = None
        self._micro_batches = []
        self._between = CountsBetweenReports()
        self._gradient_norm = None

    def is_logged(self, trainer: Trainer) -> bool:
        """Whether this step is reported. The others only count each expert's assignments."""
        step = trainer.global_step + 1
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        return step in (1, self.schedule.steps) or (every > 0 and step % every == 0)

    def objective(
        self, trainer: Trainer, model: CausalLM, balancing: Balancing, batch: dict[str, Tensor]
    ) -> Tensor:
        """The language loss of one micro-batch, plus each balancer's weighted term."""
        masks = {key: batch[key] for key in MASKS if key in batch}
        scored = self.mean.count(batch["targets"])
        weight = self.mean.add(scored)
        # A mean of nothing is NaN. Zeros still give the backward pass that the other processes wait for.
        reduction = "mean" if scored else "none"
        out = model(batch["input_ids"], targets=batch["targets"], reduction=reduction, **masks)
        objective = out.loss if weight == 1 else out.loss.sum() * weight
        values = {"train/loss": objective}
        for name, term in balancing.terms(out.routings).items():
            weighted = balancing.balancers[name].weight * term
            objective = objective + weighted
            values[f"aux/{name}"] = term
            values[f"aux/{name}_weighted"] = weighted
        values["train/objective"] = objective
        if self.is_logged(trainer):
            self._micro_batches.append(MicroBatch.of(values, out.routings, self.mean.tokens[-1]))
        elif logs.has_tensorboard(trainer):
            self._between.add(out.routings)
        if scored:
            trainer.callback_metrics["train/loss"] = out.loss.detach()  # fresh between logged steps too
        return objective

    def clip_gradients(
        self, trainer: Trainer, optimizer: Optimizer, limit: float | None, algorithm: str | None
    ) -> None:
        """This also measures the gradient's norm, for the log."""
        if not limit and not self.is_logged(trainer):
            return
        gradients = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
        if not gradients:  # a subclass's training_step has returned None
            return
        self._gradient_norm = gradient_norm(gradients)
        if limit and algorithm == "value":
            for gradient in gradients:
                values_of(gradient).clamp_(-limit, limit)
        elif limit:
            clip_to_norm(gradients, self._gradient_norm, limit)

    def finish(self, trainer: Trainer, config: ModelConfig, step: int) -> None:
        """Log the step if it is due, and set the next one's rates. `step` is the number of steps taken."""
        seen = self._micro_batches
        self._micro_batches = []
        if any(micro_batch.scored for micro_batch in seen):
            self.report = report_step(step, seen, self._between, config.arch, trainer.world_size)
            self._between = CountsBetweenReports()
            self.report.scalars.update(self.schedule.rates())
            if self._gradient_norm is not None:
                self.report.scalars["optim/grad_norm"] = float(self._gradient_norm)
            logs.log_step(trainer, self.report, config.arch.moe_layers)
        elif not seen:
            self._between.steps += 1
        self.schedule.prepare(step)
