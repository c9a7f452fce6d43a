"""Which runs `analyze` takes of a study's folder: one for each arm that has experts."""

from pathlib import Path
from typing import NamedTuple

from moe_lightning.errors import UserError
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.folder import RunFolder
from moe_lightning.study.results import read_results

MANIFEST = "study.json"
RESULTS = "results.json"


class ChosenRuns(NamedTuple):
    runs: dict[str, Path]  # by arm
    skipped: dict[str, str]  # the reason, by arm


def is_study(folder: Path) -> bool:
    is_model = RunFolder(folder).has_checkpoint or (folder / "config.json").exists()
    return not is_model and ((folder / MANIFEST).is_file() or (folder / RESULTS).is_file())


def choose_runs(study: Path) -> ChosenRuns:
    """Each arm's first finished run. Experts cannot be averaged over seeds."""
    chosen = ChosenRuns({}, {})
    for arm, folders in _runs_by_arm(study).items():
        runs = [RunFolder(folder) for folder in folders]
        finished = [run.path for run in runs if run.summary.exists() and run.has_checkpoint]
        if not finished:
            chosen.skipped[arm] = "it has no finished run with a checkpoint"
        elif Checkpoint(finished[0]).arch.moe is None:
            chosen.skipped[arm] = "it is dense"
        else:
            chosen.runs[arm] = finished[0]
    if not chosen.runs:
        reasons = "; ".join(f"{arm}: {reason}" for arm, reason in chosen.skipped.items())
        raise UserError(
            f"the study in {study} has no run to analyse ({reasons or 'no arm has begun to train'}). "
            "Run its compare command until an arm with experts has finished, or name a run's folder"
        )
    return chosen


def _runs_by_arm(study: Path) -> dict[str, list[Path]]:
    """A study keeps its runs in its folder. After `compare --runs`, its results say where they are."""
    if not (study / MANIFEST).is_file():
        try:
            results = read_results(study / RESULTS)
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{study / RESULTS} is not a study's. Name a run folder or a study's") from None
        return {name: [Path(run) for run in arm.runs] for name, arm in results.arms.items()}
    arms = sorted(folder for folder in study.glob("arms/*") if folder.is_dir())
    return {arm.name: sorted(arm.glob("seed-*"), key=lambda run: (len(run.name), run.name)) for arm in arms}
