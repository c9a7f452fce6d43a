"""Scores a run on tasks of lm-evaluation-harness, which is optional and so is imported on first use."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_lightning.errors import UserError, require
from moe_lightning.inference.alterations import Alterations
from moe_lightning.inference.sampling import was_masked
from moe_lightning.progress import Progress, no_progress
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.loading import load_model

if TYPE_CHECKING:
    from lm_eval.tasks import TaskManager

TaskResults = dict[str, dict[str, Any]]  # as the harness gives them: by task, and then by "METRIC,FILTER"


@dataclass(frozen=True)
class TaskSettings:
    """Each field is a flag of `evaluate`, whose --help explains it."""

    tasks: Sequence[str]
    include_path: str | None = None
    num_fewshot: int | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.limit is not None:
            require(self.limit >= 1, f"--limit must be at least 1, not {self.limit}")
        if self.num_fewshot is not None:
            require(self.num_fewshot >= 0, f"--num_fewshot must be 0 or more, not {self.num_fewshot}")
        if self.include_path:
            require(Path(self.include_path).is_dir(), f"there is no folder {self.include_path}")


def evaluate_run(
    run: str | Path,
    settings: TaskSettings,
    allow: Sequence[str] = (),
    device: str = "auto",
    progress: Progress = no_progress,
) -> tuple[TaskResults, Alterations]:
    require(
        find_spec("lm_eval"),
        'evaluate needs an extra. In the project\'s folder run: pip install ".[evaluate]"',
    )
    checkpoint = Checkpoint(run)
    tokenizer = checkpoint.open_tokenizer()
    model = checkpoint.with_whole_context(load_model(checkpoint, allow, device))

    from lm_eval import simple_evaluate

    from moe_lightning.inference.harness import HarnessModel

    manager = _find_tasks(settings)
    harness_model = HarnessModel(model, tokenizer, was_masked(checkpoint), progress)
    try:
        with redirect_stdout(sys.stderr):  # some tasks print
            scored: Any = simple_evaluate(
                harness_model,
                tasks=list(settings.tasks),
                num_fewshot=settings.num_fewshot,
                limit=settings.limit,
                task_manager=manager,
                log_samples=False,
            )
    except UserError:
        raise
    except (ValueError, ImportError) as error:  # a task that is malformed, runs code, or lacks a package
        reason = " ".join(str(error).split())
        raise UserError(f"the harness stopped: {reason}") from error
    return scored["results"], harness_model.alterations


def _find_tasks(settings: TaskSettings) -> "TaskManager":
    from lm_eval.tasks import TaskManager

    # The harness's thousands of tasks take seconds to list, so the user's own are tried first.
    manager = TaskManager(include_path=settings.include_path, include_defaults=False)
    if not set(settings.tasks) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=settings.include_path)
    for name in settings.tasks:
        if name not in manager.all_tasks:
            raise UserError(f"there is no task {name!r}. `lm-eval ls tasks` lists the harness's tasks")
    return manager
