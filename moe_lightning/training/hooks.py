"""What the module does around its steps.

These are hooks that a subclass often overrides without calling `super()`, so a callback holds them. The
module puts it before all others.
"""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.optim import Optimizer

from moe_lightning.analysis.health import UNCHECKED
from moe_lightning.balancers.state import as_text
from moe_lightning.errors import SetupWarning, UserError
from moe_lightning.kernels.backends import choose_backend
from moe_lightning.kernels.precision import product_dtype
from moe_lightning.model.expert_check import check_expert_path
from moe_lightning.parallel.collectives import gather_from_processes
from moe_lightning.seeding import derive_seed
from moe_lightning.training.causality import check_causality, has_own_parts
from moe_lightning.training.clock import Clock
from moe_lightning.training.lightning import compat
from moe_lightning.training.lightning.strategies import Sharded
from moe_lightning.training.monitor import logs
from moe_lightning.training.monitor.evaluation import Evaluation
from moe_lightning.training.optim.schedule import Schedule
from moe_lightning.training.optim.state import describe_optimizer, restore_optimizer
from moe_lightning.training.step_mean import StepMean

if TYPE_CHECKING:
    from moe_lightning.training.module import LanguageModelModule


def check_batch(batch: object) -> None:
    if not (isinstance(batch, Mapping) and "input_ids" in batch and "targets" in batch):
        found = f"keys {', '.join(map(str, batch))}" if isinstance(batch, Mapping) else type(batch).__name__
        raise UserError(f"a batch must be a dict with input_ids and targets, and the data gave {found}")


def check_device(trainer: Trainer, module: "LanguageModelModule") -> None:
    device, layers = trainer.strategy.root_device, module.model.moe_layers()
    if device.type == "cpu" or not layers:
        return
    experts = layers[0].experts
    with trainer.precision_plugin.forward_context():
        dtype = product_dtype(experts.w_in)
    if trainer.state.fn == "fit":
        choose_backend(experts.backend, device, dtype, experts.weights())  # for its advice
    module.fallback = check_expert_path(module.model, device, dtype) or module.fallback


def check_balancers_agree(module: "LanguageModelModule") -> None:
    states = gather_from_processes(
        {name: as_text(each) for name, each in module.balancing.state_dict().items()}
    )
    for name in module.balancers:
        if len({state.get(name) for state in states}) > 1:
            message = (
                f"the state of the balancer {name!r} differs between processes, and a checkpoint keeps the "
                "first's alone. Change it only in `update`, from the totals"
            )
            warnings.warn(message, SetupWarning, stacklevel=1)


class ModuleHooks(Callback):
    def on_predict_start(self, trainer: Trainer, module: "LanguageModelModule") -> None:
        check_device(trainer, module)

    def on_test_start(self, trainer: Trainer, module: "LanguageModelModule") -> None:
        check_device(trainer, module)

    def on_fit_start(self, trainer: Trainer, module: "LanguageModelModule") -> None:
        module.seed = gather_from_processes(module.seed)[0]  # each process may have drawn its own
        check_device(trainer, module)
        if module.check_causality:
            check_causality(module.arch, max(0, trainer.max_steps), module.model)
        elif module.arch.has_own_router or has_own_parts(module.model):
            module.is_unchecked = True
            warnings.warn(UNCHECKED, SetupWarning, stacklevel=1)

    def on_train_start(self, trainer: Trainer, module: "LanguageModelModule") -> None:
        module.report, module.micro_batches, module.balancing.totals = None, [], {}
        module.step_mean = StepMean(trainer.world_size)
        if trainer.global_step == 0:
            module.clock, module.validation, module.history = Clock(), {}, []
        module.model.set_training_step(trainer.global_step)
        module.schedule = Schedule(trainer, module.optim)
        if not module.automatic_optimization:
            message = "under manual optimisation, call self.finish_step() after each step of the optimiser"
            warnings.warn(message, SetupWarning, stacklevel=1)
        for optimizer in trainer.optimizers:
            compat.unscale_before_clipping(optimizer)
        if module.continued_from is not None:
            module.balancing.load_state_dict(module.continued_from.contents.get("balancers", {}))
        if len(trainer.optimizers) == 1:
            optimizer, scheduled = trainer.optimizers[0], bool(trainer.lr_scheduler_configs)
            module.optimizer_description = describe_optimizer(module, optimizer)
            if module.continued_from is not None:
                restore_optimizer(optimizer, module.optimizer_description, module.continued_from, scheduled)
        module.continued_from = None  # lets go of the mapped file, which is about to be replaced
        gather_from_processes(None)  # and not before every process has read it
        module.schedule.prepare(trainer.global_step)

    def on_train_batch_start(
        self, trainer: Trainer, module: "LanguageModelModule", batch: Any, batch_idx: int
    ) -> None:
        has_ids = isinstance(batch, Mapping) and "input_ids" in batch  # a subclass may take other batches
        module.clock.start_batch(batch["input_ids"].numel() * trainer.world_size if has_ids else 0)
        micro_batch = batch_idx % trainer.accumulate_grad_batches
        seed = derive_seed(module.seed, "step", trainer.global_step, micro_batch, trainer.global_rank)
        if module.device.type == "cpu":  # torch.manual_seed visits every kind of device, and takes 0.2 ms
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def on_before_backward(self, trainer: Trainer, module: "LanguageModelModule", loss: Tensor) -> None:
        if not module.automatic_optimization:  # then the accumulation is the subclass's own
            module.step_mean.tokens.clear()
        module.step_mean.weigh(loss)

    def on_before_optimizer_step(
        self, trainer: Trainer, module: "LanguageModelModule", optimizer: Optimizer
    ) -> None:
        if isinstance(trainer.strategy, Sharded):
            trainer.strategy.average_expert_gradients(module.model)
        module.step_mean.finish(optimizer)

    def on_train_end(self, trainer: Trainer, module: "LanguageModelModule") -> None:
        module.clock.pause()

    def on_validation_start(self, trainer: Trainer, module: "LanguageModelModule") -> None:
        module.clock.pause()
        if trainer.state.fn != "fit":
            check_device(trainer, module)
        sources = getattr(trainer.datamodule, "val_names", ["validation"])
        module.evaluation = Evaluation(module.model, sources)

    def on_validation_epoch_end(self, trainer: Trainer, module: "LanguageModelModule") -> None:
        step, result = trainer.global_step, module.evaluation.result()
        module.reshard()
        if trainer.sanity_checking or not result["val_tokens"]:  # a subclass may validate in its own way
            return
        module.validation, scalars = result, logs.validation_scalars(result)
        if trainer.state.fn != "fit":
            module.log_dict(scalars, sync_dist=True)  # what `Trainer.validate` returns
            return
        progress = {"step": step, "tokens": module.clock.tokens, "train_seconds": module.clock.seconds}
        module.history.append({**progress, "val_loss": result["val_loss"]})
        logs.log_scalars(trainer, scalars, step)
        logs.log_glance(trainer, {"val_loss": result["val_loss"]}, step)
        trainer.progress_bar_metrics["val/loss"] = result["val_loss"]

    def on_validation_end(self, trainer: Trainer, module: "LanguageModelModule") -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            module.schedule.after_validation()
            check_balancers_agree(module)
