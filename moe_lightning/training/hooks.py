"""What the module does around its steps.

These are hooks that a subclass often overrides without calling `super()`, so a callback holds them. The
module puts it before all others.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.optim import Optimizer

from moe_lightning.analysis.health import UNCHECKED
from moe_lightning.balancers.state import as_text
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.errors import UserError, warn
from moe_lightning.kernels.backends import choose_backend
from moe_lightning.kernels.precision import product_dtype
from moe_lightning.model.expert_check import check_expert_path
from moe_lightning.parallel.collectives import gather_from_processes, sum_over_processes
from moe_lightning.seeding import derive_seed
from moe_lightning.training import resume
from moe_lightning.training.causality import check_causality, has_own_parts
from moe_lightning.training.lightning import compat
from moe_lightning.training.lightning.strategies import Sharded, reshard
from moe_lightning.training.monitor import logs
from moe_lightning.training.monitor.evaluation import Evaluation
from moe_lightning.training.monitor.loggers import log_settings
from moe_lightning.training.optim.rows import finish_table_gradient, use_sparse_gradient
from moe_lightning.training.optim.state import describe_optimizer
from moe_lightning.training.parts import ModuleParts


def check_batch(batch: object) -> None:
    if not isinstance(batch, Mapping):
        found = type(batch).__name__
    elif "input_ids" not in batch or "targets" not in batch:
        found = f"keys {', '.join(map(str, batch))}"
    else:
        return
    raise UserError(f"a batch must be a dict with input_ids and targets, and the data gave {found}")


def check_device(trainer: Trainer, module: ModuleParts) -> None:
    """On an accelerator, fall back to another path for the experts if the chosen one computes wrongly."""
    device = trainer.strategy.root_device
    layers = module.model.moe_layers()
    if device.type == "cpu" or not layers:
        return
    experts = layers[0].experts
    with trainer.precision_plugin.forward_context():
        dtype = product_dtype(experts.w_in)
    if trainer.state.fn == "fit":
        choose_backend(experts.backend, device, dtype, experts.weights())  # for its advice
    check_expert_path(module.model, device, dtype)


def check_balancers_agree(module: ModuleParts) -> None:
    mine = {name: as_text(state) for name, state in module.balancing.state_dict().items()}
    states = gather_from_processes(mine)
    for name in module.balancing.balancers:
        if len({state.get(name) for state in states}) > 1:
            warn(
                f"the state of the balancer {name!r} differs between processes, so this run depends on "
                "their number, and continues only with as many. Change it only in `update`, from the totals"
            )


class ModuleHooks(Callback):
    evaluation: Evaluation  # the validation that is under way

    def __init__(self) -> None:
        self._until_the_end = ExitStack()

    def teardown(self, trainer: Trainer, module: ModuleParts, stage: str) -> None:
        self._until_the_end.close()

    def on_exception(self, trainer: Trainer, module: ModuleParts, exception: BaseException) -> None:
        self._until_the_end.close()

    def on_predict_start(self, trainer: Trainer, module: ModuleParts) -> None:
        check_device(trainer, module)

    def on_test_start(self, trainer: Trainer, module: ModuleParts) -> None:
        check_device(trainer, module)
        log_settings(trainer, module.run_state)

    def on_predict_batch_start(self, trainer: Trainer, module: ModuleParts, *_: Any) -> None:
        resume.check_outputs(module)

    def on_test_batch_start(self, trainer: Trainer, module: ModuleParts, *_: Any) -> None:
        resume.check_outputs(module)

    def on_validation_batch_start(self, trainer: Trainer, module: ModuleParts, *_: Any) -> None:
        resume.check_outputs(module)

    def on_fit_start(self, trainer: Trainer, module: ModuleParts) -> None:
        run = module.run_state
        run.seed = gather_from_processes(run.seed)[0]  # each process may have drawn its own
        if not run.is_restored:
            run.val_loss_before = None
        log_settings(trainer, run)
        self._until_the_end.enter_context(compat.no_hyperparameters_logged(trainer))  # they are among those
        check_device(trainer, module)
        if run.config.check_causality:
            check_causality(run.config.arch, max(0, trainer.max_steps), module.model)
        elif has_own_parts(module.model):
            run.is_unchecked = True
            warn(UNCHECKED)

    def on_train_start(self, trainer: Trainer, module: ModuleParts) -> None:
        run = module.run_state
        if trainer.ckpt_path is not None and not run.is_restored:
            raise resume.hook_is_skipped(module, "on_load_checkpoint")
        run.begin(trainer)
        module.step_state.begin(trainer, run.config)
        module.balancing.totals = {}
        use_sparse_gradient(module.model, True)
        module.model.set_training_step(trainer.global_step)
        for optimizer in trainer.optimizers:
            compat.unscale_before_clipping(optimizer)
        if len(trainer.optimizers) == 1:
            run.optimizer_description = describe_optimizer(module.named_parameters(), trainer.optimizers[0])
        resume.restore_optimizer_and_balancers(module)
        module.step_state.schedule.prepare(trainer.global_step)

    def on_train_batch_start(self, trainer: Trainer, module: ModuleParts, batch: Any, batch_idx: int) -> None:
        resume.check_outputs(module)
        tokens = 0
        if isinstance(batch, Mapping) and "input_ids" in batch:  # a subclass may take other batches
            tokens = batch["input_ids"].numel() * trainer.world_size - _padding(trainer)
        device = trainer.strategy.root_device
        module.run_state.clock.start_batch(tokens, device)
        micro_batch = batch_idx % trainer.accumulate_grad_batches
        place = "step", trainer.global_step, micro_batch, trainer.global_rank
        seed = derive_seed(module.run_state.seed, *place)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":  # torch.manual_seed visits every kind of device, in 0.2 ms
            torch.cuda.manual_seed(seed)
        elif device.type != "cpu":
            torch.manual_seed(seed)

    def on_train_batch_end(self, trainer: Trainer, module: ModuleParts, *_: Any) -> None:
        # Under manual optimisation Lightning skips the module's optimizer_step, which would have done this.
        if not module.automatic_optimization and module.model.training_step != trainer.global_step:
            module.finish_step()

    def on_before_backward(self, trainer: Trainer, module: ModuleParts, loss: Tensor) -> None:
        if not module.automatic_optimization:  # then the accumulation is the subclass's own
            module.step_state.mean.tokens.clear()
        module.step_state.mean.weigh(loss)

    def on_before_optimizer_step(self, trainer: Trainer, module: ModuleParts, optimizer: Optimizer) -> None:
        if isinstance(trainer.strategy, Sharded):
            trainer.strategy.average_expert_gradients(module.model)
        finish_table_gradient(module.model, optimizer)
        module.step_state.mean.finish(optimizer)

    def on_train_end(self, trainer: Trainer, module: ModuleParts) -> None:
        module.run_state.clock.pause()
        use_sparse_gradient(module.model, False)

    def on_validation_start(self, trainer: Trainer, module: ModuleParts) -> None:
        module.run_state.clock.pause()
        if trainer.state.fn != "fit":
            check_device(trainer, module)
            log_settings(trainer, module.run_state)
        sources = getattr(trainer.datamodule, "val_names", ["validation"])
        self.evaluation = Evaluation(module.model, sources)

    def on_validation_epoch_end(self, trainer: Trainer, module: ModuleParts) -> None:
        result = self.evaluation.result()
        reshard(trainer, module.model)
        if not result["val_tokens"]:  # a subclass may validate in its own way
            return
        if trainer.sanity_checking:
            if trainer.num_sanity_val_steps == math.inf and trainer.global_step == 0:
                module.run_state.val_loss_before = result["val_loss"]
            return
        module.run_state.validation = result
        if trainer.state.fn != "fit":  # this is what `Trainer.validate` returns
            trainer.lightning_module.log_dict(logs.validation_scalars(result), sync_dist=True)
            return
        module.run_state.add_validation(trainer.global_step, result)
        logs.log_validation(trainer, result)

    def on_validation_end(self, trainer: Trainer, module: ModuleParts) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            module.step_state.schedule.after_validation()
            check_balancers_agree(module)


def hooks_of(trainer: Trainer) -> ModuleHooks:
    """The Trainer's ModuleHooks, which it is given now if it has none."""
    for callback in trainer.callbacks:
        if isinstance(callback, ModuleHooks):
            return callback
    hooks = ModuleHooks()
    trainer.callbacks = [hooks, *trainer.callbacks]
    return hooks


def _padding(trainer: Trainer) -> int:
    """The tokens that only fill rows of packed records, in the latest batch of all processes."""
    data = trainer.datamodule
    if not isinstance(data, CorpusDataModule) or data.padding is None:
        return 0
    return int(sum_over_processes(torch.tensor(data.padding, device="cpu")))
