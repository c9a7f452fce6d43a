"""Train a model, or continue the run in --run_dir."""

import errno
import os
import sys
from contextlib import ExitStack
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from moe_lightning.commands import fit_report
from moe_lightning.commands.settings import Settings, read_settings
from moe_lightning.data.tokenizers import tokenizer_from_dict
from moe_lightning.errors import UserError
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.model.accounting import skeleton
from moe_lightning.parallel.collectives import gather_from_processes
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.folder import RunFolder
from moe_lightning.training.clock import Clock
from moe_lightning.training.dashboard import Dashboard, RunLogger
from moe_lightning.training.diagnosis import Diagnosis
from moe_lightning.training.keeper import Interrupted, Keeper
from moe_lightning.training.overhead import drop_idle_hooks
from moe_lightning.training.probe import Probe
from moe_lightning.training.progress import StepProgress
from moe_lightning.training.resuming import check_changes
from moe_lightning.training.strategies import (
    Sharded,
    exit_with_parent,
    expert_group_size,
    is_launched_externally,
)
from moe_lightning.training.summary import describe_run, summarize
from moe_lightning.training.trainer import precision_name, trainer_overrides

# Lightning starts the other processes with this same command line. This tells them "pid:run folder".
LAUNCHER = "MOE_LIGHTNING_LAUNCHER"


def main(argv: list[str]) -> None:
    parent, _, parents_folder = os.environ.get(LAUNCHER, "").partition(":")
    if parent:
        exit_with_parent(int(parent))
    keep_freed_memory()
    settings = read_settings(argv, "fit", __doc__)
    trainer = build_trainer(settings)
    try:
        with ExitStack() as cleanup:
            fit(settings, trainer, parents_folder or settings.values["run_dir"], cleanup)
    except Interrupted as stop:
        if trainer.is_global_zero:
            fit_report.print_interruption(stop.step, settings.values["run_dir"])
        # Lightning kills the first process as soon as a child fails, perhaps before it has said this.
        sys.exit(0 if parent else 128 + stop.signal_number)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"could not write to {error.filename or settings.values['run_dir']}: {error.strerror}. "
            "Any earlier checkpoint is as it was. Make room, then continue the run"
        ) from error
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise UserError(
                "the device is out of memory. Lower --data.batch_size and raise "
                "--trainer.accumulate_grad_batches, or set --model.activation_checkpointing=true"
            ) from error
        if trainer.world_size > 1 and any(sign in str(error) for sign in ("by peer", "Broken pipe")):
            raise UserError(
                "another process of this run has died. Continue it from its last checkpoint"
            ) from error
        raise


def build_trainer(settings: Settings) -> Trainer:
    values = settings.values
    try:
        trainer = settings.instantiate_trainer(**trainer_overrides(values["trainer"]))
    except (MisconfigurationException, ValueError) as error:
        raise error if isinstance(error, UserError) else UserError(f"trainer: {error}") from None
    if isinstance(trainer.strategy, Sharded):
        trainer.strategy.expert_group = expert_group_size(
            values["trainer"]["strategy"], settings.arch, trainer.world_size, values["expert_parallel_size"]
        )
    return trainer


def fit(settings: Settings, trainer: Any, run_dir: str | None, cleanup: ExitStack) -> None:
    values, module, data = settings.values, settings.model, settings.datamodule
    folder = None if run_dir is None else RunFolder(run_dir)
    # An existing folder is locked before it is read. A new one is made only once the settings have passed.
    existed = folder is not None and folder.path.exists()
    if folder is not None and existed and trainer.is_global_zero:
        cleanup.enter_context(folder.locked())
    start, resume = starting_point(folder, values["init_from"])
    prepare_data(settings, start)
    if start is not None and resume is None:
        start.check_fits(skeleton(settings.arch))
    facts = describe_run(module, data, trainer, precision_name(values["trainer"]))

    folder = folder or new_folder(settings, trainer)
    values["run_dir"] = str(folder.path.absolute())
    if not existed and trainer.is_global_zero:
        cleanup.enter_context(folder.locked())
        if folder.has_checkpoint:
            raise UserError(f"another process has just trained in {folder.path}. Choose another run_dir")
    windows = data.batch_size * trainer.accumulate_grad_batches * trainer.world_size
    record = {"config": values, "data_sha256": data.data_sha256, "windows_per_step": windows}
    earlier = (resume and resume.training) or {}
    step = resume.step if resume else 0
    changes = check_changes(earlier, record, step >= trainer.max_steps) if resume else []
    clock = Clock(windows * settings.arch.context_length, earlier.get("train_seconds", 0.0))
    if step >= trainer.max_steps:
        if trainer.is_global_zero:
            if not folder.summary.exists():  # it was killed between its last checkpoint and its summary
                folder.write_summary(summarize(facts, step, clock, earlier["validation"], earlier["history"]))
            fit_report.print_finished(folder)
        return
    if resume is not None:
        resume.check_fits(skeleton(settings.arch))
        if resume.tokenizer != data.text_tokenizer.to_dict():
            raise UserError(
                "data.tokenizer now gives other tokens than this run's. Restore it, or use a new --run_dir"
            )
        data.start_window = step * windows
        data.load_state_dict(earlier["data_cursor"])
    module.start_from = start

    keeper = Keeper(folder, settings.config_init.checkpoint, clock, record, resume)
    dashboard = attach_observers(settings, trainer, keeper, step)
    del start, resume
    cleanup.callback(keeper.restore_signals)

    if trainer.is_global_zero:
        folder.write_config(values)
        folder.summary.unlink(missing_ok=True)
        fit_report.print_plan(settings, facts, folder, clock.tokens_per_step, step, changes)
    if trainer.world_size > 1 and not is_launched_externally(trainer.strategy):
        os.environ[LAUNCHER] = f"{os.getpid()}:{folder.path}"
        cleanup.callback(os.environ.pop, LAUNCHER)
    trainer.fit(module, datamodule=data)
    if trainer.is_global_zero:
        summary = summarize(
            facts, trainer.global_step, clock, module.validation, keeper.history, trainer.optimizers[0]
        )
        folder.write_summary({**summary, "sample": dashboard.sample})
        fit_report.print_results(folder, settings.arch, data.text_tokenizer)


def attach_observers(settings: Settings, trainer: Any, keeper: Keeper, step: int) -> Dashboard:
    """Gives the trainer its loggers, and the callbacks that watch a run which starts at this step."""
    values, folder, clock = settings.values, keeper.folder, keeper.clock
    chosen = settings.config_init.trainer.logger
    logger = None if chosen is False else RunLogger(folder.path, step)
    others = chosen if isinstance(chosen, list) else [chosen]
    trainer.loggers = [each for each in (logger, *others) if isinstance(each, Logger)]
    dashboard = Dashboard(logger, settings.config_init.monitor, clock, values)
    shows_progress = trainer.is_global_zero and values["trainer"]["enable_progress_bar"] is not False
    observers = [
        dashboard,
        Probe(folder.path, dashboard),
        *([Diagnosis(dashboard)] * dashboard.monitor.diagnose),
        *([StepProgress(clock)] * shows_progress),
        keeper,  # last: what the others log at a step must precede its checkpoint
    ]
    for callback in (clock, *observers):
        drop_idle_hooks(callback)
    trainer.callbacks = [clock, *trainer.callbacks, *observers]
    return dashboard


def starting_point(
    folder: RunFolder | None, init_from: str | None
) -> tuple[Checkpoint | None, Checkpoint | None]:
    """The checkpoint that the weights come from, and the same again if it is this run's own."""
    if folder is None or not folder.has_checkpoint:
        return None if init_from is None else Checkpoint(init_from), None
    checkpoint = Checkpoint(folder.path)
    if checkpoint.training is not None:
        return checkpoint, checkpoint
    if init_from is None:
        raise UserError(
            f"{folder.path} holds an imported or upcycled model. To train it, pass --init_from {folder.path}"
        )
    return checkpoint, None


def prepare_data(settings: Settings, start: Checkpoint | None) -> None:
    inherits = start is not None and (start.training is None or settings.values["init_from"] is not None)
    tokenizer = tokenizer_from_dict(start.tokenizer) if start and inherits else None
    data = settings.datamodule
    data.bind(
        context_length=settings.arch.context_length,
        seed=settings.values["seed_everything"],
        tokenizer=tokenizer,
    )
    data.setup("fit")
    settings.set_vocabulary(data.text_tokenizer.vocab_size)


def new_folder(settings: Settings, trainer: Trainer) -> RunFolder:
    folder = RunFolder.create_numbered(settings.name) if trainer.is_global_zero else None
    if trainer.world_size > 1 and is_launched_externally(trainer.strategy):
        trainer.strategy.connect(settings.model)
        trainer.strategy.setup_environment()
        folder = gather_from_processes(folder)[0]
    assert folder is not None
    return folder
