"""Every use of Lightning's private names. tests/training/test_compat.py checks each."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.optim import Optimizer


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """What `Trainer.save_checkpoint` would write. All processes must call it."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def batches_done(checkpoint: dict[str, Any]) -> int:
    return checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["processed"]


def has_loader_state(checkpoint: dict[str, Any]) -> bool:
    """Whether Lightning has stored the `state_dict` of a training loader."""
    return bool(checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict"))


def start_at(trainer: Trainer, step: int, batches: int, epoch: int, batch_in_epoch: int) -> None:
    """Make a continued run a fresh one whose counters start here.

    Lightning's own restart skips or shortens a validation, and ties a checkpoint to one accumulation.
    """
    loop = trainer.fit_loop.epoch_loop
    for counter, value in (
        (loop.automatic_optimization.optim_progress.optimizer.step.total, step),
        (loop.batch_progress.total, batches),
        (trainer.fit_loop.epoch_progress, epoch),
    ):
        counter.reset()
        counter.increment_by(value)
    loop._batches_that_stepped = step

    def reset_once() -> None:  # an epoch starts by zeroing its own count of batches
        del loop.reset
        loop.reset()
        loop.batch_progress.current.increment_by(batch_in_epoch)

    loop.reset = reset_once  # type: ignore[method-assign]


def validation_is_due(trainer: Trainer) -> bool:
    """At the end of a training batch: whether a validation comes next."""
    loop = trainer.fit_loop
    assert loop._data_fetcher is not None
    return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)


def drop_min_epochs(trainer: Trainer) -> None:
    """`should_stop` waits for min_epochs, which Lightning sets to 1 where there is a min_steps."""
    trainer.fit_loop.min_epochs = 0


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning's handler of SIGTERM runs a collective, which can hang, and then exits with status 0. Before
    every batch it also asks the first process about that signal, which waits for the device."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def unscale_before_clipping(optimizer: Optimizer) -> None:
    """A fused optimiser offers to undo float16's loss scale inside its step. Lightning would then leave the
    gradients scaled while they are clipped and their norm is logged."""
    optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]


def shard_over_all_processes(strategy: ModelParallelStrategy) -> None:
    """The strategy is made before the Trainer has counted the devices."""
    strategy._data_parallel_size = strategy.num_nodes * strategy.num_processes


def event_file_of(logger: TensorBoardLogger) -> Any:
    """What takes a whole summary. It is opened again if an earlier `fit` has closed it."""
    return logger.experiment._get_file_writer()


def metric_prefix(logger: TensorBoardLogger) -> str:
    """What the logger puts before each scalar's tag."""
    return logger._prefix + logger.LOGGER_JOIN_CHAR if logger._prefix else ""


def name_mlflow_run(logger: MLFlowLogger, name: str) -> None:
    """Name the run that the logger is going to open, unless it has a name or an id."""
    if logger._run_name is None and logger._run_id is None and "mlflow.runName" not in (logger.tags or {}):
        logger._run_name = name


def name_wandb_run(logger: WandbLogger, name: str) -> None:
    """Name the run that the logger is going to open, unless it has a name or an id."""
    arguments = logger._wandb_init
    if arguments["name"] is None and arguments["id"] is None and logger._experiment is None:
        arguments["name"] = name


def _holders_of_hyperparameters(trainer: Trainer) -> list[Any]:
    holders = [trainer.lightning_module, trainer.datamodule]  # type: ignore[attr-defined]
    return [holder for holder in holders if holder is not None and holder._log_hyperparams]


def hyperparameters_to_log(trainer: Trainer) -> dict[str, Any]:
    """What Lightning would log: all that the module and the DataModule gave to `save_hyperparameters`."""
    return {
        name: value
        for holder in _holders_of_hyperparameters(trainer)
        for name, value in holder.hparams_initial.items()
        if not name.startswith("_")
    }


@contextmanager
def no_hyperparameters_logged(trainer: Trainer) -> Iterator[None]:
    holders = _holders_of_hyperparameters(trainer)
    for holder in holders:
        holder._log_hyperparams = False
    try:
        yield
    finally:
        for holder in holders:
            holder._log_hyperparams = True
