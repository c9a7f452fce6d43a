"""Tells a Trainer's loggers which run this is: its name, and all its settings."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from moe_lightning.runs.flat_settings import flatten, shown_settings, without_credentials
from moe_lightning.runs.folder import RunFolder
from moe_lightning.runs.record import RunRecord
from moe_lightning.training.lightning import compat
from moe_lightning.training.run_state import RunState

# Under a user's own Trainer, these decide a run's length and its global batch too. Its record lacks them.
MORE_TRAINER_SETTINGS = ("max_epochs", "limit_train_batches", "num_devices", "num_nodes")
MLFLOW_LONGEST_VALUE = 250  # Lightning cuts a parameter there


class RunLogger(TensorBoardLogger):
    """Writes into the run folder itself. Events that an earlier attempt wrote after `step` are dropped."""

    def __init__(self, folder: Path, step: int) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False, purge_step=step + 1)
        self._first_step = step

    @rank_zero_only
    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        """The run's values alone. With a list of columns too, TensorBoard would take one run's list for all.

        It then opens on the settings that differ among the runs that have them. So a dense model has 0
        experts, and the name, which each row shows anyway, is left out.
        """
        from torch.utils.tensorboard.summary import hparams

        values: dict[str, Any] = {"model.arch.moe.num_experts": 0}
        for key, value in (params if isinstance(params, Mapping) else vars(params)).items():
            if value is not None and key not in ("run_name", "run_dir"):
                values[key] = value if isinstance(value, bool | int | float) else str(value)
        _columns, own_values, _end = hparams(values, {})
        compat.event_file_of(self).add_summary(own_values, self._first_step)

    def save(self) -> None:
        self.experiment.flush()


def _run_folder(trainer: Trainer) -> RunFolder | None:
    """That of SafeCheckpoints, which every run of `fit` has."""
    folders = [getattr(callback, "folder", None) for callback in trainer.checkpoint_callbacks]
    return next((folder for folder in folders if isinstance(folder, RunFolder)), None)


def name_loggers(trainer: Trainer) -> None:
    """Call this before they open their runs. A name that the user gave in any way stays."""
    folder = _run_folder(trainer)
    if folder is None:
        return
    for logger in trainer.loggers:
        if isinstance(logger, MLFlowLogger):
            compat.name_mlflow_run(logger, folder.name)
        elif isinstance(logger, WandbLogger) and not {"WANDB_NAME", "WANDB_RUN_ID"} & os.environ.keys():
            compat.name_wandb_run(logger, folder.name)


@contextmanager
def finishing_wandb_run(trainer: Trainer) -> Iterator[None]:
    """Lightning leaves it open, so a process's next run would log into it, and a forked one never end it.

    A W&B run that was open already, as in a sweep, is the caller's to finish.
    """
    is_ours = any(isinstance(logger, WandbLogger) for logger in trainer.loggers) and _wandb_run() is None
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        if is_ours and _wandb_run() is not None:
            _wandb_run().finish(exit_code)


def _wandb_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def log_settings(trainer: Trainer, run: RunState) -> None:
    """Give every logger the run's settings, under the keys of the flags."""
    if not (trainer.loggers and trainer.enable_autolog_hparams and trainer.is_global_zero):
        return
    settings = _settings(trainer, run)
    for logger in trainer.loggers:
        if isinstance(logger, MLFlowLogger):
            _log_to_mlflow(logger, settings)
        else:
            logger.log_hyperparams(dict(settings))


def _settings(trainer: Trainer, run: RunState) -> dict[str, Any]:
    record = _record(trainer, run)
    settings = dict(flatten(shown_settings(record)))
    deciding = [change for change in record.training.changes if change.decides_result]
    for index, change in enumerate(deciding):
        settings[f"changes.{index}"] = without_credentials(f"after step {change.step}, {change}")
    folder = _run_folder(trainer)
    if folder is not None:
        settings = {"run_name": folder.name, "run_dir": str(folder.path.absolute()), **settings}
    if run.planned is None and trainer.state.fn == "fit":
        settings |= {f"trainer.{name}": getattr(trainer, name) for name in MORE_TRAINER_SETTINGS}
        ours = {"seed", *run.config.arguments()}
        own = compat.hyperparameters_to_log(trainer)
        for name, value in own.items():
            if name not in ours:
                settings.update(flatten(value, name))
    return settings


def _record(trainer: Trainer, run: RunState) -> RunRecord:
    if trainer.state.fn != "fit":
        return run.record or run.describe_model()
    if run.is_restored and run.record is not None:
        return run.record
    return run.describe(trainer)


def _log_to_mlflow(logger: MLFlowLogger, settings: Mapping[str, Any]) -> None:
    """MLflow refuses to change a parameter. In a run that it knows already, a new value becomes a tag."""
    client = logger.experiment
    run_id = logger.run_id
    assert run_id is not None
    stored = client.get_run(run_id).data
    logger.log_hyperparams({key: value for key, value in settings.items() if key not in stored.params})
    for key in settings.keys() & stored.params.keys():
        value = str(settings[key])[:MLFLOW_LONGEST_VALUE]
        if value != stored.tags.get(key, stored.params[key]):
            client.set_tag(run_id, key, value)
