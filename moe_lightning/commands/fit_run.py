"""One attempt at a run: its folder, the checkpoint that it starts from, and the callbacks that keep it."""

import dataclasses
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from moe_lightning.commands.fit_memory import check_memory
from moe_lightning.commands.settings import Settings
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.tokenize.tokenizers import is_same_tokenizer
from moe_lightning.errors import UserError, require
from moe_lightning.model.accounting import skeleton
from moe_lightning.parallel.collectives import gather_from_processes
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.folder import RunFolder
from moe_lightning.signals import LAUNCHER
from moe_lightning.training.callbacks.checkpoints import SafeCheckpoints
from moe_lightning.training.callbacks.dashboard import Dashboard
from moe_lightning.training.callbacks.diagnosis import Diagnosis
from moe_lightning.training.callbacks.probe import Probe
from moe_lightning.training.callbacks.progress import StepProgress
from moe_lightning.training.lightning.strategies import is_launched_externally
from moe_lightning.training.module import LanguageModelModule
from moe_lightning.training.monitor.logs import RunLogger
from moe_lightning.training.resuming import check_changes, has_finished
from moe_lightning.training.summary import summarize, summarize_checkpoint


class Run(ExitStack):
    """An existing folder is locked before it is read. A new one is made only once the settings have passed.

    Under `fast_dev_run` there is no folder.
    """

    def __init__(self, settings: Settings, trainer: Trainer) -> None:
        super().__init__()
        self.settings, self.trainer = settings, trainer
        run_dir = os.environ.get(LAUNCHER, "").partition(":")[2] or settings.values["run_dir"]
        self.folder = RunFolder(run_dir) if run_dir is not None and not trainer.fast_dev_run else None
        self.continued: Checkpoint | None = None
        self.initial_weights: Checkpoint | None = None
        self.changes: list[str] = []  # to the settings of a continued run
        self.has_finished = self._is_locked = False

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if self.folder is not None and self.folder.path.exists():
                self._lock()
            self.continued = self._checkpoint_to_continue()
            if self.continued is None and (start := self.settings.init_from) is not None:
                self.settings.check_tokenizer_flag(start)
                self.initial_weights = start
            on_failure.pop_all()
        self.step = self.continued.step if self.continued else 0
        return self

    @property
    def tokenizer_source(self) -> Checkpoint | None:
        """A run that began from another's weights keeps that one's tokenizer."""
        return self.settings.init_from and (self.continued or self.settings.init_from)

    def _lock(self) -> None:
        if self.folder is not None and self.trainer.is_global_zero:
            self.enter_context(self.folder.locked())
        self._is_locked = True

    def _checkpoint_to_continue(self) -> Checkpoint | None:
        folder, asked = self.folder, self.settings.values["ckpt_path"]
        own = Checkpoint(folder.path) if folder is not None and folder.has_checkpoint else None
        if folder is not None and own is not None and own.training is None:
            require(
                self.settings.init_from and not asked,
                f"{folder.path} holds an imported or upcycled model. "
                f"To train it, pass --init_from {folder.path}",
            )
            return None
        began_from = own and own.config.get("ckpt_path")
        if asked is None or (began_from and absolute(began_from) == absolute(asked)):
            return own  # the same command again goes on from where it got to
        require(not self.trainer.fast_dev_run, "fast_dev_run starts at step 0, so it takes no --ckpt_path")
        chosen = Checkpoint(asked)
        require(chosen.training, f"{asked} holds weights alone. To start from them, pass --init_from {asked}")
        if folder is None or own is None:
            return chosen
        if chosen.step >= own.step and chosen.path.resolve().is_relative_to(folder.path.resolve()):
            return chosen
        if self.settings.arguments.flagged("run_dir") is not None:
            raise UserError(
                f"{folder.path} has a checkpoint of step {own.step}, which continuing from {asked} would "
                "overwrite. Choose another --run_dir, or leave it out"
            )
        self.close()  # a config named that folder, and not the user
        self.folder, self._is_locked = None, False
        return chosen

    def begin(self, module: LanguageModelModule, facts: dict[str, Any]) -> None:
        """Check the run against its checkpoint. If there are steps to take, make its folder ready."""
        trainer, data, start = self.trainer, self.settings.datamodule, self.continued or self.initial_weights
        self.config = self.settings.values_for(module.arch)
        for key in ("ckpt_path", "init_from"):
            self.config[key] = self.config[key] and absolute(self.config[key])
        self.windows_per_step = data.windows_per_step(trainer) if isinstance(data, CorpusDataModule) else None
        if self.continued is not None and self.continued.training is not None:
            earlier = {**self.continued.training, "config": self.continued.config}
            now = {
                "config": self.config,
                "data_sha256": facts["data_sha256"],
                "windows_per_step": self.windows_per_step,
            }
            self.has_finished = has_finished(earlier, self.step, self.config)
            self.changes = check_changes(earlier, now, self.has_finished)
            if isinstance(data, CorpusDataModule) and data.stream and not self.has_finished:
                data.load_state_dict(earlier["data_cursor"])  # it may refuse, so before anything is written
        if self.has_finished:
            return self._keep_finished(facts)
        check_memory(self.config, module, trainer)
        if self.continued is not None and trainer.is_global_zero:
            self.continued.verify_optimizer_state()
        if start is not None:
            start.check_fits(skeleton(module.arch))
        tokenizer = getattr(data, "text_tokenizer", None)
        if (
            self.continued is not None
            and tokenizer
            and not is_same_tokenizer(self.continued.tokenizer, tokenizer)
        ):
            raise UserError(
                "data.tokenizer now gives other tokens than this run's. Restore it, or use a new --run_dir"
            )
        if not trainer.fast_dev_run:
            self._make_folder(module)
        if trainer.world_size > 1 and not is_launched_externally(trainer.strategy):
            os.environ[LAUNCHER] = f"{os.getpid()}:{self.folder.path if self.folder else ''}"
            self.callback(os.environ.pop, LAUNCHER)

    def _keep_finished(self, facts: dict[str, Any]) -> None:
        assert self.continued is not None
        if self.folder is None or not self.folder.has_checkpoint:
            raise UserError(f"{self.continued.path} has no steps left to take. Raise --trainer.max_steps")
        if self.trainer.is_global_zero and not self.folder.summary.exists():  # it was killed just before that
            self.folder.write_summary(summarize_checkpoint(facts, self.continued))

    def _make_folder(self, module: LanguageModelModule) -> None:
        trainer = self.trainer
        if self.folder is None:
            parent = Path(self.config["trainer"]["default_root_dir"] or "runs").expanduser()
            self.folder = (
                RunFolder.create_numbered(parent, self.settings.name) if trainer.is_global_zero else None
            )
            if trainer.world_size > 1 and is_launched_externally(trainer.strategy):
                trainer.strategy.connect(module)
                trainer.strategy.setup_environment()
                self.folder = gather_from_processes(self.folder)[0]
        assert self.folder is not None
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback.dirpath = os.path.realpath(callback.dirpath or self.folder.model_checkpoints)
                require(
                    callback.dirpath != os.path.realpath(self.folder.checkpoints),
                    f"ModelCheckpoint would share {self.folder.checkpoints}. Leave out its dirpath",
                )
        self.config["run_dir"] = absolute(self.folder.path)
        if not trainer.is_global_zero:
            return
        if not self._is_locked:
            self._lock()
            require(
                not self.folder.has_checkpoint,
                f"another process has just trained in {self.folder.path}. Choose another run_dir",
            )
        self.folder.write_config(self.config)
        self.folder.summary.unlink(missing_ok=True)

    def attach_callbacks(self) -> None:
        """Checkpoints come last: what the others log at a step must be on disk before its checkpoint is."""
        trainer, monitor, path = (
            self.trainer,
            self.settings.config_init.monitor,
            self.folder.path if self.folder else None,
        )
        added: list[Callback] = [
            Dashboard(monitor.sample_tokens, monitor.pictures, self.config),
            Probe(path, monitor.probe_tokens, monitor.pictures),
        ]
        if monitor.diagnose:
            added.append(Diagnosis())
        wants_bar = self.config["trainer"]["enable_progress_bar"] is not False
        if wants_bar and trainer.is_global_zero and trainer.progress_bar_callback is None:
            added.append(StepProgress())
        if path is not None:
            when = dataclasses.asdict(self.settings.config_init.checkpoint)
            added.append(SafeCheckpoints(path, **when, config=self.config))
            if self.config["trainer"]["logger"] is not False:
                trainer.loggers = [RunLogger(path, self.step), *trainer.loggers]
        trainer.callbacks += added

    def release_checkpoint(self) -> Path | None:
        """The Trainer's `ckpt_path`. No file stays mapped, since it is about to be replaced."""
        path = self.continued.path if self.continued else None
        self.continued = self.initial_weights = self.settings.init_from = None
        return path

    def finish(self, facts: dict[str, Any]) -> dict[str, Any]:
        """Write the summary, and return it."""
        sample = next(each.sample for each in self.trainer.callbacks if isinstance(each, Dashboard))
        summary = {**summarize(facts, self.trainer), "sample": sample}
        if self.folder is not None:
            self.folder.write_summary(summary)
        return summary


def absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().absolute())
