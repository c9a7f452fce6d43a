"""Trains a run, for the command line, for a study and for Python alike."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from moe_lightning import signals
from moe_lightning.calling import called_from_python
from moe_lightning.errors import require
from moe_lightning.parallel.collectives import gather_from_processes, signal_to_any_process
from moe_lightning.runs.command_line import ConfigNames, python_arguments
from moe_lightning.runs.record import RunRecord
from moe_lightning.training.fitting.attempt import Attempt
from moe_lightning.training.fitting.budget import within_budget
from moe_lightning.training.fitting.failures import explained_failures
from moe_lightning.training.fitting.setup import RunSetup
from moe_lightning.training.lightning.strategies import is_launched_externally


@dataclass(frozen=True)
class Run:
    """A run that has trained. Only its first process has the summary, and a fast_dev_run has no folder."""

    folder: Path | None
    summary: dict[str, Any]
    record: RunRecord


class Reporter(Protocol):
    """Is told how an attempt goes, in the first process."""

    def starting(self, attempt: Attempt) -> None: ...

    def trained(self, attempt: Attempt, summary: dict[str, Any]) -> None: ...

    def already_finished(self, attempt: Attempt, summary: dict[str, Any]) -> None: ...

    def interrupted(self, attempt: Attempt, stop: signals.Interrupted) -> None: ...


def fit(config: ConfigNames = None, settings: Mapping[str, Any] | None = None) -> Run:
    """Train a model as `moe-lightning fit` does, or continue the run in `run_dir`.

    `config` is a shipped config's name, a file or a run folder, or a list of them. None is the quickstart.
    `settings` have the keys of the flags, as in {"data.source": "my.txt", "trainer.max_steps": 200}.
    """
    with called_from_python():
        arguments = python_arguments("fit", config, settings)
        budget = arguments.flagged("budget")
        flags = [flag for flag in arguments.flags if "budget" not in flag]
        setup = RunSetup.for_training(replace(arguments, flags=flags))
        attempt = Attempt(setup if budget is None else within_budget(setup, budget))
        trainer = attempt.trainer
        require(
            trainer.world_size == 1 or is_launched_externally(trainer.strategy),
            "for several devices Lightning would start your whole program again in each process. "
            "Use the command moe-lightning fit, or start your script with torchrun",
        )
        return run_attempt(attempt)


def run_attempt(attempt: Attempt, reporter: Reporter | None = None) -> Run:
    if not attempt.trainer.is_global_zero:
        reporter = None
    with attempt, explained_failures(attempt):
        attempt.prepare()
        summary = _read_summary(attempt, reporter) if attempt.has_finished else _train(attempt, reporter)
    folder = attempt.folder.path if attempt.folder else None
    return Run(folder, summary, attempt.module.run_state.record or attempt.record)


def _read_summary(attempt: Attempt, reporter: Reporter | None) -> dict[str, Any]:
    if attempt.folder is None or not attempt.trainer.is_global_zero:
        return {}
    summary = attempt.folder.read_summary()
    if reporter:
        reporter.already_finished(attempt, summary)
    return summary


def _train(attempt: Attempt, reporter: Reporter | None) -> dict[str, Any]:
    if reporter:
        reporter.starting(attempt)
    try:
        with signals.deferred(signals.GRACE_SECONDS):  # so that all processes stop together
            summary = attempt.train()
            if reporter and summary:
                reporter.trained(attempt, summary)
            number = signal_to_any_process()
            if number:
                raise signals.Interrupted(number, attempt.trainer.global_step)
    except signals.Interrupted as stop:
        if stop.step is not None:
            if reporter:
                with suppress(OSError):  # `| tee` has had the Ctrl-C too
                    reporter.interrupted(attempt, stop)
            gather_from_processes(None)  # a launcher kills the first process as soon as another exits
        raise
    return summary or {}
