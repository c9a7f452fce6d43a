"""The LightningModule: the language-model loss plus the balancers' terms. It is whole under any Trainer."""

import dataclasses
import multiprocessing
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_lightning.analysis.health import CONSTANT_WEIGHT
from moe_lightning.balancers.ensemble import Balancing
from moe_lightning.balancers.specs import build_balancers, describe_balancers, with_implied
from moe_lightning.config.optim import OptimConfig
from moe_lightning.data.tokenize.tokenizers import Tokenizer, is_same_tokenizer
from moe_lightning.errors import SetupWarning, UserError, require
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.transformer import CausalLM, ModelOutput
from moe_lightning.parallel.collectives import is_distributed, sum_over_processes
from moe_lightning.runs.checkpoint import MODEL, Checkpoint
from moe_lightning.shards import local
from moe_lightning.training import checkpoint_contents
from moe_lightning.training.checkpoint_files import RunCheckpointIO
from moe_lightning.training.clock import Clock
from moe_lightning.training.hooks import ModuleHooks, check_batch
from moe_lightning.training.lightning.strategies import Sharded
from moe_lightning.training.lightning.support import check_support
from moe_lightning.training.monitor import logs
from moe_lightning.training.monitor.evaluation import Evaluation
from moe_lightning.training.monitor.step_report import MicroBatch, StepReport, report_step
from moe_lightning.training.optim.building import build_optimizer
from moe_lightning.training.optim.freezing import freeze_others, frozen_biases
from moe_lightning.training.optim.gradients import clip_to_norm, gradient_norm
from moe_lightning.training.optim.schedule import Schedule
from moe_lightning.training.optim.state import parameters_of
from moe_lightning.training.step_mean import StepMean

DEFAULT_BALANCERS = {"load": {"class_path": "SwitchLoss", "init_args": {"weight": 0.01}}}
NO_VOCABULARY = (
    "the model does not exist yet, because its vocabulary comes from the data. "
    "Set arch.vocab_size, or use it from a callback's setup on"
)


class LanguageModelModule(LightningModule):
    """Trains a causal language model, dense or MoE.

    Args:
        arch: All that decides the function the model computes.
        balancers: By a name of your choice, {class_path, init_args} or null. Built in: SwitchLoss, ZLoss,
            UsageMSE, RouterEntropy, AdaptiveL1, AdaptiveLift, SignBias, QuantileBias, TargetBias. Flags:
            --model.balancers.NAME=CLASS, --model.balancers.NAME.weight=0.1, --model.balancers.NAME=null.
        optim: The optimiser and its schedule.
        backend: The experts' path: auto, sorted, grouped_mm or triton. reference: plain torch everywhere.
        compile: Run each block through torch.compile.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        seed: Of the initial weights, the order of the data and each step's random draws.
            null: seed_everything's, or else one drawn from torch's generator.
        train_only: Train the weights whose names match these patterns, such as ["*.router.*"]. null: all.
        check_causality: Refuse a class of your own that sees later tokens. If false, every report says so.
    """

    model: CausalLM
    schedule: Schedule  # ModuleHooks makes these two as training and validation start
    evaluation: Evaluation

    def __init__(
        self,
        arch: Architecture = Architecture(),  # noqa: B008
        balancers: dict[str, Any] | None = DEFAULT_BALANCERS,
        optim: OptimConfig = OptimConfig(),  # noqa: B008
        backend: str = "auto",
        compile: bool = False,
        activation_checkpointing: bool = False,
        seed: int | None = None,
        train_only: list[str] | None = None,
        check_causality: bool = True,
    ) -> None:
        super().__init__()
        arch.check_attention()
        self.arch = arch
        balancers = with_implied(balancers, arch.moe)
        self.balancers = build_balancers(balancers, arch.moe)
        self.optim = optim
        self.backend = backend
        self.compiles = compile
        self.activation_checkpointing = activation_checkpointing
        self.train_only = train_only
        if train_only is not None:  # to refuse a pattern now, before any data is read
            freeze_others(skeleton(dataclasses.replace(arch, vocab_size=1)), train_only)
        self.check_causality = check_causality
        self.is_unchecked = False  # whether any of its training has skipped that check
        self.seed_is_given = seed is not None
        if seed is None:
            seed = int(os.environ.get("PL_GLOBAL_SEED") or torch.randint(2**32, (), device="cpu"))
        require(0 <= seed < 2**32, f"seed must be from 0 to 2**32 - 1, not {seed}")
        self.seed = seed
        self.tokenizer: Tokenizer | None = None  # from the data or a checkpoint
        self.fallback: str | None = None  # the experts' path, if the device got the chosen one wrong
        self.clock = Clock()
        self.step_mean = StepMean()
        self.report: StepReport | None = None  # of the latest logged step
        self.validation: dict[str, Any] = {}  # the latest, under the names of summary.json
        self.history: list[dict[str, Any]] = []  # step, tokens, seconds and loss of each validation
        self.optimizer_description: dict[str, Any] | None = None
        self._balancer_specs = describe_balancers(balancers)
        self.micro_batches: list[MicroBatch] = []  # of a logged step that is under way
        self.continued_from: Checkpoint | None = None  # until the optimiser has been restored from it
        self._initial_weights: Checkpoint | None = None
        self._gradient_norm: Tensor | None = None
        self._is_building = False
        self.save_hyperparameters(self.settings())
        moe = arch.moe
        if moe and moe.top_k == 1 and moe.renormalizes and moe.router.class_path == "Router":
            warnings.warn(CONSTANT_WEIGHT, SetupWarning, stacklevel=2)

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments as plain data, as under `model` in a config."""
        return {
            "arch": self.arch.to_dict(),
            "balancers": self._balancer_specs,
            "optim": {**dataclasses.asdict(self.optim), "betas": list(self.optim.betas)},
            "backend": self.backend,
            "compile": self.compiles,
            "activation_checkpointing": self.activation_checkpointing,
            "train_only": self.train_only,
            "check_causality": self.check_causality,
        }

    # The network. Its vocabulary is known only once the data has been read, so it is built on first use.

    @property
    def is_built(self) -> bool:
        return "model" in self._modules

    def start_from(self, checkpoint: Checkpoint) -> None:
        """Take this checkpoint's weights and tokenizer in place of initial ones."""
        self.tokenizer = checkpoint.open_tokenizer() if checkpoint.tokenizer else None
        self._initial_weights = checkpoint

    def configure_model(self) -> None:
        if self._strategy() is not None:
            self._join_trainer()  # here too, since a subclass's `setup` may not call ours
        if not self.is_built:
            self.model = self._build()
        if self._initial_weights is not None:
            self._initial_weights.load_into(self.model)
            self._initial_weights = None
        routers = [layer.router for layer in self.model.moe_layers()]
        self.balancing = Balancing(self.balancers, routers, sum_over_processes if is_distributed() else None)
        self.balancing.frozen = frozen_biases(self.model, self.train_only, self.balancers)

    def _build(self) -> CausalLM:
        require(self.arch.vocab_size, NO_VOCABULARY)
        strategy = self._strategy()
        # Lightning has set the run's dtype and device as defaults. Initial weights must depend on neither.
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            with torch.device("cpu"):
                if isinstance(strategy, Sharded):
                    model = strategy.build(self.arch, self.backend, self.seed, dtype)
                else:
                    model = CausalLM(self.arch, self.backend, self.seed).to(dtype)
        finally:
            torch.set_default_dtype(dtype)
        freeze_others(model, self.train_only)
        model.checkpoint_activations = self.activation_checkpointing
        for block in model.blocks if self.compiles else []:
            block.compile()  # in place, so no name of a weight changes
        return model

    def _strategy(self) -> Strategy | None:
        try:
            return self.trainer.strategy
        except RuntimeError:  # no Trainer has been given this module
            return None

    def _take_vocabulary(self) -> None:
        data = self.trainer.datamodule if self._strategy() else None  # type: ignore[attr-defined]
        tokenizer = getattr(data, "text_tokenizer", None)
        if tokenizer is None:
            return
        if self.tokenizer is not None and not is_same_tokenizer(self.tokenizer.to_dict(), tokenizer):
            raise UserError("the data's tokenizer is not the one that this model was trained with. Use that")
        self.tokenizer, size = tokenizer, self.arch.vocab_size or tokenizer.vocab_size
        require(
            size >= tokenizer.vocab_size,
            f"model.arch.vocab_size is {size}, but the tokenizer has {tokenizer.vocab_size} tokens. "
            "Set it to null",
        )
        self.arch = dataclasses.replace(self.arch, vocab_size=size)

    def _build_on_use(self) -> bool:
        """Whether the model exists now. A callback's `setup`, say, comes before Lightning builds it."""
        if not (self.is_built or self.__dict__.get("_is_building", True)):
            self._take_vocabulary()
            if self.arch.vocab_size is not None:
                self._is_building = True
                try:
                    self.configure_model()
                finally:
                    self._is_building = False
        return self.is_built

    def __getattr__(self, name: str) -> Any:
        if name == "model" and not self._build_on_use():
            raise AttributeError(NO_VOCABULARY)
        return super().__getattr__(name)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        # Not an error, since Lightning itself asks in a process that it has just spawned.
        if not self._build_on_use() and multiprocessing.parent_process() is None:
            warnings.warn(f"there are no parameters: {NO_VOCABULARY}", SetupWarning, stacklevel=2)
        return super().named_parameters(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """After training in spawned or forked processes, this is how the weights come back."""
        embedding = state_dict.get(f"{MODEL}token_embedding.weight")
        if self.arch.vocab_size is None and embedding is not None:
            self.arch = dataclasses.replace(self.arch, vocab_size=len(embedding))
        self._build_on_use()
        return super().load_state_dict(state_dict, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> ModelOutput:
        return self.model(*args, **kwargs)

    def reshard(self) -> None:
        """FSDP keeps the embeddings and the head whole after a forward pass, for a backward pass to come."""
        if isinstance(self.trainer.strategy, Sharded):
            self.model.reshard()  # type: ignore[operator]

    # Setting up

    def setup(self, stage: str) -> None:
        self._join_trainer()

    def _join_trainer(self) -> None:
        trainer = self.trainer
        check_support(trainer)
        # Lightning would point out our own hook to everyone who has a DataModule.
        warnings.filterwarnings("ignore", ".*overridden `transfer_batch_to_device` in `LightningModule` but")
        self._take_vocabulary()
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = RunCheckpointIO()
        if not any(isinstance(callback, ModuleHooks) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            trainer.callbacks = [ModuleHooks(), *trainer.callbacks]  # type: ignore[attr-defined]

    def configure_optimizers(self) -> Any:
        return build_optimizer(self, self.optim)

    # Training and validating

    @property
    def is_logged_step(self) -> bool:
        """Whether the step under way is reported. The others spend nothing on statistics."""
        step, every = self.global_step + 1, self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return step in (1, self.schedule.steps) or (every > 0 and step % every == 0)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        moved = super().transfer_batch_to_device(batch, device, dataloader_idx)
        if torch.is_grad_enabled() and isinstance(batch, Mapping) and torch.is_tensor(batch.get("targets")):
            self.step_mean.count_ahead(batch["targets"], moved["targets"])
        return moved

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        check_batch(batch)
        masks = {key: batch[key] for key in ("attention_mask", "stats_mask", "document_ids") if key in batch}
        scored = self.step_mean.count(batch["targets"])
        weight = self.step_mean.add(scored)
        # A mean of nothing is NaN. Zeros still give the backward pass that the other processes wait for.
        reduction = "mean" if scored else "none"
        out = self.model(batch["input_ids"], targets=batch["targets"], reduction=reduction, **masks)
        objective = out.loss if weight == 1 else out.loss.sum() * weight
        values = {"train/loss": objective}
        for name, term in self.balancing.terms(out.routings).items():
            weighted = self.balancers[name].weight * term
            objective = objective + weighted
            values |= {f"aux/{name}": term, f"aux/{name}_weighted": weighted}
        if self.is_logged_step:
            values["train/objective"] = objective
            self.micro_batches.append(MicroBatch.of(values, out.routings, self.step_mean.tokens[-1]))
        if scored:
            self.trainer.callback_metrics["train/loss"] = out.loss.detach()  # fresh between logged steps too
        return objective

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if not gradient_clip_val and not self.is_logged_step:
            return
        gradients = [p.grad for p in parameters_of(optimizer) if p.grad is not None]
        if not gradients:  # a subclass's training_step has returned None
            return
        self._gradient_norm = gradient_norm(gradients)
        if gradient_clip_val and gradient_clip_algorithm == "value":
            for gradient in gradients:
                local(gradient).clamp_(-gradient_clip_val, gradient_clip_val)
        elif gradient_clip_val:
            clip_to_norm(gradients, self._gradient_norm, gradient_clip_val)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.finish_step(self.global_step + 1)  # Lightning counts the step once this hook has returned

    def finish_step(self, step: int | None = None) -> None:
        """Move the selection biases, log, and set the next rates. `step` is the number of steps taken."""
        trainer, step = self.trainer, step or self.global_step
        self.balancing.finish_step()
        self.model.set_training_step(step)
        self.clock.finish_step()
        seen, self.micro_batches = self.micro_batches, []
        if any(micro_batch.scored for micro_batch in seen):
            self.report = report = report_step(step, seen, self.arch, trainer.world_size)
            report.scalars.update(self.schedule.rates())
            if self._gradient_norm is not None:
                report.scalars["optim/grad_norm"] = float(self._gradient_norm)
            logs.log_scalars(trainer, report.scalars, step)
            logs.log_glance(trainer, {"train_loss": report.scalars["train/loss"]}, step)
            trainer.progress_bar_metrics["train/loss"] = report.scalars["train/loss"]
            if report.usage is not None:
                logs.log_routing(trainer, report.usage, self.arch.moe_layers, step)
        self.schedule.prepare(step)

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        check_batch(batch)
        self.evaluation.add(batch)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.clock.pause()
        checkpoint_contents.add_to(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._strategy() is not None:
            self.continued_from = checkpoint_contents.restore_from(checkpoint, self)

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        *,
        allow: Sequence[str] = (),
        **kwargs: Any,
    ) -> Self:
        """The module of a Trainer's checkpoint or a run's. `kwargs` replace its stored arguments.

        `allow` lists the routers and balancers of your own, or their modules, that loading may import.
        """
        contents = checkpoint_contents.read(checkpoint_path, weights_only)
        if "format_version" not in contents:  # a Trainer's of release 0.1.0, which stores no settings
            load = super().load_from_checkpoint
            return load(checkpoint_path, map_location, hparams_file, strict, weights_only, **kwargs)
        require(hparams_file is None, "the checkpoint holds its settings. Pass changes as keyword arguments")
        module = checkpoint_contents.rebuild(cls, contents, checkpoint_path, strict, allow, kwargs)
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module
