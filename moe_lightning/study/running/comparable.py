"""The two questions that a study, a ladder and `--runs` all put to their runs' records."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from moe_lightning.errors import UserError, require
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.runs.comparing import why_not_comparable
from moe_lightning.runs.record import RunRecord, describe
from moe_lightning.study.design.arms import Study
from moe_lightning.study.design.held_out import cure_for


def check_one_recipe(runs: Sequence[PlannedRun], cure: str) -> None:
    """Refuse finished runs that differ in more than their seeds, since their losses would be averaged."""
    first, *others = runs
    record = first.read_record()
    for run in others:
        differences = record.recipe_differences(run.read_record())
        if differences:
            raise UserError(
                f"the runs of {first.arm} must differ only in their seeds, but between {first.path} and "
                f"{run.path} {describe(differences[0])}. {cure}"
            )


def check_losses_compare(runs: Sequence[PlannedRun]) -> None:
    """Refuse finished runs that were not scored on the same text."""
    first, *others = runs
    record = first.read_record()
    for run in others:
        if reason := why_not_comparable(record, run.read_record()):
            raise UserError(
                f"the losses of {first.path} and {run.path} do not compare, because {reason}. "
                f"{cure_for(reason)}"
            )


def check_read_as_planned(run: PlannedRun, planned: RunRecord) -> None:
    """Each run reads its corpus and its tokenizer anew when it starts."""
    record = run.read_record()
    changes = {
        "text": record.training.data_sha256 != planned.training.data_sha256,
        "tokenizer": record.model.tokenizer_sha256 not in (None, planned.model.tokenizer_sha256),
    }
    for what, has_changed in changes.items():
        require(
            not has_changed,
            f"the {what} changed while the study ran, and {run.path} trained on the other {what}. "
            "Delete that folder, and repeat the command",
        )


def check_own_runs(runs: Sequence[PlannedRun], study: Study) -> None:
    """Ask both questions of those runs of a study or a ladder that have finished."""
    finished = [run for run in runs if run.has_finished]
    if not finished:
        return
    seeds_in: dict[Path, list[PlannedRun]] = defaultdict(list)
    for run in finished:
        check_read_as_planned(run, study.records[run.arm])
        seeds_in[run.path.parent].append(run)
    for seeds in seeds_in.values():
        check_one_recipe(seeds, "Delete the run that was changed, and repeat the command")
    check_losses_compare(finished)
