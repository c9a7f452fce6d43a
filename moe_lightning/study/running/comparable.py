"""The two questions that a study, a ladder and `--runs` all put to their runs' records."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from moe_lightning.errors import UserError
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.runs.record import describe
from moe_lightning.study.design.arms import Study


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
    """Refuse finished runs that were not scored on the very same tokens."""
    first, *others = runs
    record = first.read_record()
    for run in others:
        if reason := record.why_losses_differ_in_kind(run.read_record()):
            raise UserError(
                f"the losses of {first.path} and {run.path} do not compare, because {reason}. Train them "
                "anew with one text, tokenizer and context length, and without trainer.limit_val_batches"
            )


def check_own_runs(runs: Sequence[PlannedRun], study: Study) -> None:
    """Ask both questions of those runs of a study or a ladder that have finished."""
    finished = [run for run in runs if run.has_finished]
    if not finished:
        return
    seeds_in: dict[Path, list[PlannedRun]] = defaultdict(list)
    for run in finished:
        # Each run reads the corpus anew when it starts.
        if run.read_record().training.data_sha256 != study.data_sha256:
            raise UserError(
                f"the text changed while the study ran, and {run.path} trained on the other text. "
                "Delete that folder, and repeat the command"
            )
        seeds_in[run.path.parent].append(run)
    for seeds in seeds_in.values():
        check_one_recipe(seeds, "Delete the run that was changed, and repeat the command")
    check_losses_compare(finished)
