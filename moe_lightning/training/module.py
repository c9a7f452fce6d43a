"""The LightningModule: the language-model loss plus the balancers' terms. It is whole under any Trainer."""

import dataclasses
import multiprocessing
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
from moe_lightning.config.model import DEFAULT_BALANCERS, ModelConfig
from moe_lightning.config.optim import OptimConfig
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import require, warn
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.routers import Router
from moe_lightning.model.transformer import CausalLM, ModelOutput
from moe_lightning.parallel.collectives import is_distributed, sum_over_processes
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.checkpoint.format import MODEL_PREFIX
from moe_lightning.runs.checkpoint.read import OTHER_OUTPUTS
from moe_lightning.training import rebuilding, resume
from moe_lightning.training.hooks import check_batch, hooks_of
from moe_lightning.training.lightning.checkpoint_io import RunCheckpointIO
from moe_lightning.training.lightning.strategies import Sharded
from moe_lightning.training.lightning.support import check_support
from moe_lightning.training.monitor.loggers import name_loggers
from moe_lightning.training.optim.building import build_optimizer
from moe_lightning.training.optim.freezing import freeze_others, frozen_biases
from moe_lightning.training.optim.rows import keep_from_ddp
from moe_lightning.training.run_state import RunState
from moe_lightning.training.step_state import StepState

NO_VOCABULARY = (
    "the model does not exist yet, because its vocabulary comes from the data. "
    "Set arch.vocab_size, or use it from a callback's setup on"
)


class LanguageModelModule(LightningModule):
    # Its arguments are the `model` settings, which ModelConfig declares and explains, and `seed`.
    __doc__ = ModelConfig.__doc__

    model: CausalLM

    def __init__(
        self,
        arch: Architecture = Architecture(),  # noqa: B008
        balancers: dict[str, Any] | None = DEFAULT_BALANCERS,
        optim: OptimConfig = OptimConfig(),  # noqa: B008
        backend: str = "auto",
        compile: bool = False,
        activation_checkpointing: bool = False,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        """`seed` decides the initial weights, the order of the data and each step's random draws. By default
        it is seed_everything's, or else drawn from torch's generator."""
        super().__init__()
        arch.check_attention()
        balancers = with_implied(balancers, arch)
        self.balancers = build_balancers(balancers, arch)
        config = ModelConfig(
            arch=arch,
            balancers=describe_balancers(balancers),
            optim=optim,
            backend=backend,
            compile=compile,
            activation_checkpointing=activation_checkpointing,
            **settings,
        )
        if config.train_only is not None:  # to refuse a pattern now, before any data is read
            freeze_others(skeleton(dataclasses.replace(arch, vocab_size=1)), config.train_only)
        self.run_state = RunState(config, seed)
        self.step_state = StepState()
        self._initial_weights: Checkpoint | None = None
        self._is_building = False
        self.save_hyperparameters(config.to_dict(), logger=False)  # `log_settings` logs them
        moe = arch.moe
        if moe and moe.top_k == 1 and moe.renormalizes and moe.router.class_path == "Router":
            warn(CONSTANT_WEIGHT)

    @property
    def arch(self) -> Architecture:
        return self.run_state.config.arch

    @property
    def seed(self) -> int:
        return self.run_state.seed

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.run_state.tokenizer

    # The network. Its vocabulary is known only once the data has been read, so it is built on first use.

    @property
    def is_built(self) -> bool:
        return "model" in self._modules

    def start_from(self, checkpoint: Checkpoint) -> None:
        """Take this checkpoint's weights and tokenizer in place of initial ones."""
        self.run_state.tokenizer = checkpoint.open_tokenizer() if checkpoint.tokenizer else None
        self._initial_weights = checkpoint

    def configure_model(self) -> None:
        if self._strategy() is not None:
            self._join_trainer()  # here too, since a subclass's `setup` may not call ours
        if not self.is_built:
            self.model = self._build()
        if self._initial_weights is not None:
            self._initial_weights.load_into(self.model)
            self._initial_weights = None
        summing = sum_over_processes if is_distributed() else None
        self.balancing = Balancing(self.balancers, self._routers, summing)
        self.balancing.frozen = frozen_biases(self.model, self.run_state.config.train_only, self.balancers)

    def _routers(self) -> list[Router]:
        """Those that are in the model now. A subclass or a callback may have replaced the first ones."""
        return self.model.routers()

    def _build(self) -> CausalLM:
        require(self.arch.vocab_size, NO_VOCABULARY)
        config = self.run_state.config
        strategy = self._strategy()
        # Lightning has set the run's dtype and device as defaults. Initial weights must depend on neither.
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            with torch.device("cpu"):
                if isinstance(strategy, Sharded):
                    model = strategy.build(config.arch, config.backend, self.run_state.seed, dtype)
                else:
                    model = CausalLM(config.arch, config.backend, self.run_state.seed).to(dtype)
        finally:
            torch.set_default_dtype(dtype)
        freeze_others(model, config.train_only)
        model.checkpoint_activations = config.activation_checkpointing
        if config.compile:
            for block in model.blocks:
                block.compile()  # in place, so no name of a weight changes
        return model

    def _strategy(self) -> Strategy | None:
        try:
            return self.trainer.strategy
        except RuntimeError:  # no Trainer has been given this module
            return None

    def _take_vocabulary(self) -> None:
        if self._strategy() is None:
            return
        tokenizer = getattr(self.trainer.datamodule, "text_tokenizer", None)  # type: ignore[attr-defined]
        if tokenizer is not None:
            self.run_state.adopt_tokenizer(tokenizer)

    def _build_on_use(self) -> bool:
        """Whether the model exists now. A callback's `setup`, say, comes before Lightning builds it."""
        if self.is_built or self.__dict__.get("_is_building", True):
            return self.is_built
        self._take_vocabulary()
        if self.arch.vocab_size is None:
            return False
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
            warn(f"there are no parameters: {NO_VOCABULARY}")
        return super().named_parameters(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """After training in spawned or forked processes, this is how the weights come back."""
        if "token_embedding.weight" in state_dict and self._strategy() and self.trainer.ckpt_path:
            raise resume.hook_is_skipped(self, "on_load_checkpoint")  # which would have renamed the weights
        embedding = state_dict.get(f"{MODEL_PREFIX}token_embedding.weight")
        if self.arch.vocab_size is None and embedding is not None:
            self.run_state.set_vocabulary(len(embedding))
        self._build_on_use()
        return super().load_state_dict(state_dict, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> ModelOutput:
        return self.model(*args, **kwargs)

    # Setting up

    def configure_callbacks(self) -> Any:
        name_loggers(self.trainer)  # no later hook comes before the loggers open their runs
        return []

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
        if self.arch.lookup is not None:
            keep_from_ddp(self, f"{MODEL_PREFIX}lookup.weight")
        hooks_of(trainer)

    def configure_optimizers(self) -> Any:
        config = self.run_state.config
        return build_optimizer(self, config.optim, config.backend)

    # Training and validating

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        moved = super().transfer_batch_to_device(batch, device, dataloader_idx)
        if torch.is_grad_enabled() and isinstance(batch, Mapping) and torch.is_tensor(batch.get("targets")):
            self.step_state.mean.count_ahead(batch["targets"], moved["targets"])
        return moved

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        check_batch(batch)
        return self.step_state.objective(self.trainer, self.model, self.balancing, batch)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        self.step_state.clip_gradients(self.trainer, optimizer, gradient_clip_val, gradient_clip_algorithm)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.finish_step(self.global_step + 1)  # Lightning counts the step once this hook has returned

    def finish_step(self, step: int | None = None) -> None:
        """Move the selection biases, log, and set the next rates. `step` is the number of steps taken."""
        step = step or self.global_step
        self.balancing.finish_step()
        self.model.set_training_step(step)
        self.run_state.clock.finish_step()
        self.step_state.finish(self.trainer, self.run_state.config, step)

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        check_batch(batch)
        hooks_of(self.trainer).evaluation.add(batch)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resume.add_to_checkpoint(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._strategy() is not None:
            resume.restore_from_checkpoint(checkpoint, self)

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
        require(hparams_file is None, "the checkpoint holds its settings. Pass changes as keyword arguments")
        saved = rebuilding.open_checkpoint(checkpoint_path, weights_only, kwargs.get("arch"))
        module = cls(**rebuilding.stored_arguments(cls, saved, allow, kwargs))
        strict = module.strict_loading if strict is None else strict
        module._take_checkpoint(saved, strict)
        if isinstance(map_location, str | torch.device):
            module.to(map_location)
        if strict and module.arch == saved.arch and OTHER_OUTPUTS not in allow:
            cure = f"Use the code that it trained with, or allow {OTHER_OUTPUTS!r} to load it as it is now"
            saved.check_outputs(module.model, cure)
        return module

    def _take_checkpoint(self, saved: Checkpoint, strict: bool) -> None:
        run = self.run_state
        run.record = saved.record
        run.tokenizer = saved.open_tokenizer() if saved.tokenizer else None
        if not run.seed_is_given and saved.record.knows("seed_everything"):
            run.seed = saved.record.config.seed_everything
        if self.arch.vocab_size is None and saved.arch.vocab_size is not None:
            run.set_vocabulary(saved.arch.vocab_size)
        self.configure_model()
        if strict:
            saved.check_fits(self.model)
        contents = {**saved.contents, "state_dict": saved.module_state_dict()}
        self.on_load_checkpoint(contents)
        self.load_state_dict(contents["state_dict"], strict)
        self.model.set_training_step(saved.training_step)
