"""One attempt at a run: its folder, the checkpoint that it starts from, and the callbacks that keep it."""

import math
import os
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from moe_lightning import signals
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.errors import UserError, require
from moe_lightning.model.accounting import skeleton
from moe_lightning.parallel.collectives import gather_from_processes
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.finished import keep_finished
from moe_lightning.runs.folder import OUT_OF_TIME, RunFolder
from moe_lightning.runs.record import Change, RunRecord
from moe_lightning.training.callbacks.checkpoints import Diverged, SafeCheckpoints
from moe_lightning.training.callbacks.dashboard import Dashboard
from moe_lightning.training.callbacks.diagnosis import Diagnosis
from moe_lightning.training.callbacks.probe import Probe
from moe_lightning.training.callbacks.progress import StepProgress
from moe_lightning.training.fitting.memory import check_memory
from moe_lightning.training.fitting.setup import RunSetup, absolute
from moe_lightning.training.lightning.strategies import is_launched_externally
from moe_lightning.training.module import LanguageModelModule
from moe_lightning.training.monitor.loggers import RunLogger, finishing_wandb_run, name_loggers
from moe_lightning.training.summary import Conditions, summarize, summarize_training


class Attempt:
    """An existing folder is locked before it is read. A new one is made only once the settings have passed.

    Use it in a `with` block: call `prepare`, and then `train` unless the run `has_finished`.
    """

    module: LanguageModelModule  # these three exist once `prepare` has returned
    record: RunRecord
    conditions: Conditions

    def __init__(self, setup: RunSetup) -> None:
        self.setup = setup
        self.trainer = setup.build_trainer()
        self.folder: RunFolder | None = None  # stays None under fast_dev_run
        run_dir = signals.inherited_run_dir() or setup.config.run_dir
        if run_dir is not None and not self.trainer.fast_dev_run:
            self.folder = RunFolder(run_dir)
        self.first_step = 0
        self.changes: list[Change] = []  # to the settings of a continued run, in this attempt
        self.has_finished = False
        self.kept: Path | None = None  # the copy of the checkpoint with which the run had ended before
        self._continued: Checkpoint | None = None
        self._is_locked = False
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def prepare(self) -> None:
        """Read the data, and check the run against its checkpoint. If steps are left, make its folder."""
        if self.folder is not None and self.folder.path.exists():
            self._lock()
        self._continued = self._checkpoint_to_continue()
        setup = self.setup
        self.module = setup.build_module(setup.open_data())
        self.record = setup.describe(self.module.arch, self.trainer)
        precision = self.record.config.trainer.precision_name
        self.conditions = Conditions.before_training(self.module, setup.datamodule, self.trainer, precision)
        if self._continued is not None:
            self._continue_from(self._continued)
        if self.has_finished:
            return
        check_memory(self.record.config, self.module, self.trainer)
        self._check_weights()
        if not self.trainer.fast_dev_run:
            self._make_folder()
        self.module.run_state.planned = self.record
        self._attach_callbacks()
        if self.trainer.world_size > 1 and not is_launched_externally(self.trainer.strategy):
            path = self.folder.path if self.folder else None
            self._exit_stack.enter_context(signals.as_first_process(path))

    def train(self) -> dict[str, Any] | None:
        """Returns the summary, in the first process."""
        ckpt_path = self._continued.path if self._continued else None
        # No file stays mapped into memory, since it may be about to be replaced.
        self._continued = None
        self.setup.start = None
        data = self.setup.datamodule
        try:
            with finishing_wandb_run(self.trainer):
                self.trainer.fit(self.module, datamodule=data, ckpt_path=ckpt_path, weights_only=True)
        except Diverged as error:
            if self.folder is not None and self.trainer.is_global_zero:
                self.folder.write_divergence(error.reason)
            raise
        if not self.trainer.is_global_zero:
            return None
        summary = {**summarize_training(self.module, self.conditions), "sample": self._dashboard.sample}
        if self.folder is not None:
            self.folder.write_record(self.module.run_state.record or self.record)
            self.folder.write_summary(summary)
        return summary

    def _lock(self) -> None:
        if self.folder is not None and self.trainer.is_global_zero:
            self._exit_stack.enter_context(self.folder.locked())
        self._is_locked = True

    def _checkpoint_to_continue(self) -> Checkpoint | None:
        asked = self.setup.config.ckpt_path
        if self.folder is None or not self.folder.has_checkpoint:
            return None if asked is None else self._asked_checkpoint(asked)
        folder = self.folder.path
        own = Checkpoint(folder)
        if own.training is None:
            require(
                self.setup.start and not asked,
                f"{folder} holds an imported or upcycled model. To train it, pass --init_from {folder}",
            )
            return None
        if asked is None or own.record.config.ckpt_path == absolute(asked):
            return own  # the same command again goes on from where it got to
        chosen = self._asked_checkpoint(asked)
        if chosen.step >= own.step and chosen.path.resolve().is_relative_to(folder.resolve()):
            return chosen
        require(
            self.setup.arguments.flagged("run_dir") is None,
            f"{folder} has a checkpoint of step {own.step}, which continuing from {asked} would "
            "overwrite. Choose another --run_dir, or leave it out",
        )
        # A config named that folder, and not the user, so this run gets a new one.
        self._exit_stack.close()
        self._is_locked = False
        self.folder = None
        return chosen

    def _asked_checkpoint(self, path: str) -> Checkpoint:
        require(not self.trainer.fast_dev_run, "fast_dev_run starts at step 0, so it takes no --ckpt_path")
        checkpoint = Checkpoint(path)
        require(
            checkpoint.training, f"{path} holds weights alone. To start from them, pass --init_from {path}"
        )
        return checkpoint

    def _continue_from(self, saved: Checkpoint) -> None:
        assert saved.training is not None
        weights = saved.path if self.folder is None or self.record.config.ckpt_path else self.folder.path
        cure = f"Restore it, or go on from its weights in a new run, with --init_from {weights}"
        self.first_step = saved.step
        self.record = saved.record.continued_as(self.record, saved.step, cure)
        self.changes = list(self.record.training.changes[len(saved.record.training.changes) :])

        trainer = self.record.config.trainer
        was_stopped = saved.training.stopped not in (None, OUT_OF_TIME)
        would_stop_again = was_stopped and saved.record.config.trainer.callbacks == trainer.callbacks
        self.has_finished = would_stop_again or saved.step >= trainer.max_steps
        data = self.setup.datamodule
        if self.has_finished:
            self._leave_finished(
                saved, "Change trainer.callbacks" if was_stopped else "Raise --trainer.max_steps"
            )
        elif isinstance(data, CorpusDataModule) and data.stream:
            try:
                data.load_state_dict(saved.training.data_cursor)  # before anything is written
            except UserError as error:
                raise UserError(f"{error}. To go on from its weights, use --init_from {weights}") from None

    def _leave_finished(self, saved: Checkpoint, how_to_go_on: str) -> None:
        assert saved.training is not None
        deciding = [change for change in self.changes if change.decides_result]
        if deciding:
            raise UserError(
                f"{deciding[0]}, but no steps are left to apply that to. "
                f"{how_to_go_on}, or use a new --run_dir"
            )
        if self.folder is None or not self.folder.has_checkpoint:
            raise UserError(f"{saved.path} has no steps left to take. Raise --trainer.max_steps")
        if self.trainer.is_global_zero and not self.folder.summary.exists():  # it was killed just before that
            self.folder.write_summary(summarize(self.record, saved.step, saved.training, self.conditions))

    def _check_weights(self) -> None:
        """Before anything is written, so that a bad checkpoint leaves the folder as it is."""
        if self._continued is not None:
            if self.trainer.is_global_zero:
                self._continued.verify_optimizer_state()
            if self.record.config.module_class is None:  # a module of the user's may build another model
                self._continued.check_fits(skeleton(self.module.arch))
        elif self.setup.start is not None:
            self.setup.start.check_fits(skeleton(self.module.arch))
            self.module.start_from(self.setup.start)
            if not self.trainer.fast_dev_run:  # a sanity check of all batches gives the loss before tuning
                self.trainer.num_sanity_val_steps = math.inf

    def _make_folder(self) -> None:
        if self.folder is None:
            self.folder = self._new_folder()
        self._redirect_model_checkpoints(self.folder)
        config = replace(self.record.config, run_dir=absolute(self.folder.path))
        self.record = replace(self.record, config=config)
        if not self.trainer.is_global_zero:
            return
        if not self._is_locked:
            self._lock()
            require(
                not self.folder.has_checkpoint,
                f"another process has just trained in {self.folder.path}. Choose another run_dir",
            )
        self.kept = keep_finished(self.folder)
        self.folder.write_record(self.record)
        self.folder.write_config(config.to_dict())
        self.folder.summary.unlink(missing_ok=True)
        self.folder.diverged.unlink(missing_ok=True)

    def _new_folder(self) -> RunFolder:
        trainer = self.trainer
        folder = None
        if trainer.is_global_zero:
            parent = Path(self.record.config.trainer.default_root_dir or "runs").expanduser()
            folder = RunFolder.create_numbered(parent, self.setup.arguments.name)
        if trainer.world_size > 1 and is_launched_externally(trainer.strategy):
            trainer.strategy.connect(self.module)
            trainer.strategy.setup_environment()
            folder = gather_from_processes(folder)[0]
        assert folder is not None
        return folder

    def _redirect_model_checkpoints(self, folder: RunFolder) -> None:
        for callback in self.trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback.dirpath = os.path.realpath(callback.dirpath or folder.model_checkpoints)
                require(
                    callback.dirpath != os.path.realpath(folder.checkpoints),
                    f"ModelCheckpoint would share {folder.checkpoints}. Leave out its dirpath",
                )

    def _attach_callbacks(self) -> None:
        """Checkpoints come last: what the others log at a step must be on disk before its checkpoint is."""
        trainer = self.trainer
        config = self.record.config
        monitor = config.monitor
        path = self.folder.path if self.folder else None
        self._dashboard = Dashboard(monitor.sample_tokens, monitor.pictures)
        added: list[Callback] = [self._dashboard, Probe(path, monitor.probe_tokens, monitor.pictures)]
        if monitor.diagnose:
            added.append(Diagnosis())
        wants_bar = config.trainer.enable_progress_bar is not False
        if wants_bar and trainer.is_global_zero and trainer.progress_bar_callback is None:
            added.append(StepProgress())
        if path is not None:
            added.append(SafeCheckpoints(path, **asdict(config.checkpoint)))
            if config.trainer.logger is not False:
                trainer.loggers = [RunLogger(path, self.first_step), *trainer.loggers]
        trainer.callbacks += added
        name_loggers(trainer)
