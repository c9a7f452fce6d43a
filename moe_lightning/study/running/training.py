"""Trains the runs of a study or a ladder, and reports each as it ends."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from moe_lightning.launch.launcher import Launcher, Ready
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.report.numbers import format_duration
from moe_lightning.runs.comparing import NATS_PER_TOKEN, loss_in
from moe_lightning.signals import Interrupted
from moe_lightning.study.design.arms import Study
from moe_lightning.study.running.comparable import check_losses_compare, check_own_runs


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="moe-lightning-") as folder:
        yield Path(folder)


@contextmanager
def saying_how_to_continue(what: str) -> Iterator[None]:
    try:
        yield
    except (Interrupted, KeyboardInterrupt):
        print(f"\nThe same command continues the {what}.", file=sys.stderr)
        raise


def train_runs(
    launcher: Launcher, ready: Ready, study: Study, root: Path, what_is_left: Callable[[PlannedRun], str]
) -> None:
    """Train until nothing is `ready`. `what_is_left` gives the end of the line that reports a run."""
    check_own_runs(list(ready()), study)
    first_finished = next((run for run in ready() if run.has_finished), None)
    for run in launcher.train(ready):
        outcome = "diverged"
        if summary := run.summary:
            unit = "" if study.unit == NATS_PER_TOKEN else f" {study.unit}"
            seconds = format_duration(summary["train_seconds"])
            outcome = f"loss {loss_in(study.unit, summary):.4f}{unit} in {seconds}"
            first_finished = first_finished or run
            check_losses_compare([first_finished, run])  # now, so that no more runs are wasted
        print(f"{run.path.relative_to(root)}: {outcome}; {what_is_left(run)}", file=sys.stderr, flush=True)
    check_own_runs(list(ready()), study)
