"""The LightningModule: the language-model loss plus the balancers' terms."""

import dataclasses
import os
import warnings
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from moe_lightning.balancers.ensemble import Balancing
from moe_lightning.balancers.specs import build_balancers
from moe_lightning.errors import SetupWarning, UserError
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.transformer import CausalLM, ModelOutput
from moe_lightning.parallel.collectives import is_distributed, sum_over_processes
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.seeding import derive_seed
from moe_lightning.shards import local
from moe_lightning.training.evaluation import Evaluation, usage_metric
from moe_lightning.training.gradients import clip_to_norm, gradient_norm
from moe_lightning.training.metrics import ExpertUsage, Sums, sum_metrics_over_processes
from moe_lightning.training.optim import OptimConfig, build_optimizer
from moe_lightning.training.strategies import Sharded

DEFAULT_BALANCERS = {"load": {"class_path": "SwitchLoss", "init_args": {"weight": 0.01}}}


class StepReport(NamedTuple):
    """One optimiser step, over all its micro-batches and processes."""

    step: int
    scalars: dict[str, float]  # by TensorBoard tag
    usage: dict[str, Tensor] | None  # see ExpertUsage.compute; None for a dense model


class LanguageModelModule(LightningModule):
    """Trains a causal language model, dense or MoE.

    Args:
        arch: All that decides the function the model computes.
        balancers: By a name of your choice, {class_path, init_args} or null. Built in: SwitchLoss, ZLoss,
            UsageMSE, RouterEntropy, SignBias, QuantileBias. Flags: --model.balancers.NAME=CLASS,
            --model.balancers.NAME.weight=0.1, --model.balancers.NAME=null.
        optim: The optimiser and its schedule.
        backend: The experts' path: auto, reference, sorted, grouped_mm or triton.
        compile: Run each block through torch.compile.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
    """

    model: CausalLM

    def __init__(
        self,
        arch: Architecture = Architecture(),  # noqa: B008
        balancers: dict[str, Any] | None = DEFAULT_BALANCERS,
        optim: OptimConfig = OptimConfig(),  # noqa: B008
        backend: str = "auto",
        compile: bool = False,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.arch = arch
        self.balancers = build_balancers(balancers, arch.moe)
        self.optim = optim
        self.backend = backend
        self.compiles = compile
        self.activation_checkpointing = activation_checkpointing
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self.start_from: Checkpoint | None = None  # weights that replace the initial ones
        self.report: StepReport | None = None  # of the latest logged step
        self.validation: dict[str, Any] = {}  # of the latest validation
        self._seen: list[tuple[dict[str, Tensor], Tensor]] = []
        if (
            arch.moe
            and arch.moe.top_k == 1
            and arch.moe.renormalizes
            and arch.moe.router.class_path == "Router"
        ):
            warnings.warn(
                "the router gets no gradient from the language loss: with top_k 1 a renormalised weight is "
                "always 1. To let it learn, set --model.arch.moe.router.renormalize=false",
                SetupWarning,
                stacklevel=2,
            )

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if self.arch.vocab_size is None and hasattr(data, "text_tokenizer"):
            self.arch = dataclasses.replace(self.arch, vocab_size=data.text_tokenizer.vocab_size)  # type: ignore[union-attr]

    def configure_model(self) -> None:
        """Builds the network, once: the vocabulary is known only after the data has been read."""
        if hasattr(self, "model"):
            return
        strategy = self._trainer.strategy if self._trainer else None
        # Lightning has set the run's dtype and device as defaults. Initial weights must depend on neither.
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            with torch.device("cpu"):
                if isinstance(strategy, Sharded):
                    from moe_lightning.parallel.sharding import build_sharded

                    where = strategy.root_device, dtype, strategy.expert_group
                    self.model = build_sharded(self.arch, self.backend, self.seed, *where)
                else:
                    self.model = CausalLM(self.arch, self.backend, self.seed).to(dtype)
        finally:
            torch.set_default_dtype(dtype)
        if self.start_from is not None:
            self.start_from.load_into(self.model)
        self.model.checkpoint_activations = self.activation_checkpointing
        if self.compiles:
            for block in self.model.blocks:
                block.compile()  # in place, so no name of a weight changes
        routers = [layer.router for layer in self.model.moe_layers()]
        self.balancing = Balancing(self.balancers, routers, sum_over_processes if is_distributed() else None)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.trainer.max_steps < 1:
            raise UserError(
                "trainer.max_steps must be at least 1: the schedule and the run's end depend on it"
            )
        return build_optimizer(self.model, self.optim)

    def forward(self, *args: Any, **kwargs: Any) -> ModelOutput:
        return self.model(*args, **kwargs)

    @property
    def is_logged_step(self) -> bool:
        """Whether the step under way is reported. The others spend nothing on statistics."""
        step, every = self.global_step + 1, self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return step == 1 or step == self.trainer.max_steps or (every > 0 and step % every == 0)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        micro_batch = batch_idx % self.trainer.accumulate_grad_batches
        seed = derive_seed(self.seed, "step", self.global_step, micro_batch, self.global_rank)
        if self.device.type == "cpu":  # torch.manual_seed visits every kind of device, and takes 0.2 ms
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

        masks = {key: batch[key] for key in ("attention_mask", "stats_mask") if key in batch}
        out = self.model(batch["input_ids"], targets=batch["targets"], **masks)
        objective = out.loss
        values = {"train/loss": out.loss}
        for name, term in self.balancing.terms(out.routings).items():
            weighted = self.balancers[name].weight * term
            objective = objective + weighted
            values |= {f"aux/{name}": term, f"aux/{name}_weighted": weighted}
        if self.is_logged_step:
            values = {tag: value.detach() for tag, value in {**values, "train/objective": objective}.items()}
            self._seen.append((values, ExpertUsage.observe(out.routings)))
        return objective

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if isinstance(self.trainer.strategy, Sharded):
            from moe_lightning.parallel.sharding import average_expert_gradients

            average_expert_gradients(self.model)

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if not gradient_clip_val and not self.is_logged_step:
            return
        gradients = [
            p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        self._gradient_norm = gradient_norm(gradients)
        if gradient_clip_val and gradient_clip_algorithm == "value":
            for gradient in gradients:
                local(gradient).clamp_(-gradient_clip_val, gradient_clip_val)
        elif gradient_clip_val:
            clip_to_norm(gradients, self._gradient_norm, gradient_clip_val)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        step = self.global_step
        factor = self.optim.lr_factor(step, self.trainer.max_steps)
        for group in optimizer.param_groups:
            group["lr"] = factor * group["peak_lr"]
        optimizer.step(closure=optimizer_closure)
        self.balancing.finish_step()
        if self._seen:
            self.report = self._report(step + 1, factor)
            self._seen = []
            self._log_scalars(self.report.scalars, step + 1)

    def _log_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Not `self.log`, which costs 0.4 ms a value, and whose x axis is one step behind."""
        for logger in self.loggers:
            logger.log_metrics(scalars, step=step)

    def _report(self, step: int, lr_factor: float) -> StepReport:
        tags = list(self._seen[0][0])
        sums, usage = Sums(len(tags)), usage_metric(self.arch)
        for values, observed in self._seen:
            sums.update(torch.stack(list(values.values())))
            usage.update(observed)
        sum_metrics_over_processes(sums, usage)
        means = sums.compute() / (len(self._seen) * self.trainer.world_size)
        scalars = dict(zip(tags, means.tolist(), strict=True))
        scalars |= {"optim/lr": lr_factor * self.optim.lr, "optim/grad_norm": float(self._gradient_norm)}
        if self.optim.name == "muon":
            scalars["optim/muon_lr"] = lr_factor * self.optim.muon_lr
        return StepReport(step, scalars, usage.compute() if self.arch.moe else None)

    def on_validation_start(self) -> None:
        sources = getattr(getattr(self.trainer, "datamodule", None), "val_names", ["validation"])
        self._evaluation = Evaluation(self.model, sources)

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        self._evaluation.add(batch)

    def on_validation_epoch_end(self) -> None:
        self.validation = self._evaluation.result()
        self.reshard()
        names = "loss", "perplexity", "bits_per_byte"
        scalars = {f"val/{name}": self.validation[f"val_{name}"] for name in names}
        fitting = self.trainer.state.fn == "fit"
        self.log_dict(scalars, logger=not fitting)  # for EarlyStopping and its like, and `Trainer.validate`
        if fitting and not self.trainer.sanity_checking:
            self._log_scalars(scalars, self.global_step)

    def reshard(self) -> None:
        """FSDP keeps the embeddings and the head whole after a forward pass, for a backward pass to come."""
        if isinstance(self.trainer.strategy, Sharded):
            self.model.reshard()  # type: ignore[operator]
