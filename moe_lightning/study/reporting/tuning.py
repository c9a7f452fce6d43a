"""The tables of a study's tuning."""

from collections.abc import Iterable, Sequence

from moe_lightning.report.numbers import format_setting
from moe_lightning.report.sections import EMPTY_CELL, Picture, Section, Table
from moe_lightning.report.wording import join_names
from moe_lightning.study.design.search import Search
from moe_lightning.study.results import ArmResults, StudyResults, TrialResult


def tuning_note(results: StudyResults) -> str:
    return (
        f"Each trial's validation loss in {results.unit}, with seeds {results.tuning_seeds}, "
        "which are not among those reported."
    )


def trial_cell(arm: ArmResults, trial: TrialResult) -> str:
    if trial.val_loss is None:
        return "diverged"
    mark = " (best)" if trial.trial == arm.best_trial else ""
    return f"{trial.val_loss:.4f}{mark}"


def learning_rates(results: StudyResults) -> Section:
    header = ["arm", *(f"{rate:g}" for rate in results.learning_rates)]
    rows = [[name, *(trial_cell(arm, trial) for trial in arm.tuning)] for name, arm in results.arms.items()]
    return Section("Learning rates", table=Table(header, rows), note=tuning_note(results))


def search_trials(results: StudyResults, search: Search, plots: Sequence[Picture]) -> Section:
    rows = []
    for index, name in enumerate(search.trials):
        trials = [arm.tuning[index] for arm in results.arms.values()]
        values = [values_cell(trials, key) for key in search.settings]
        losses = [trial_cell(arm, arm.tuning[index]) for arm in results.arms.values()]
        rows.append([name, *values, *losses])
    points = []
    for name, arm in results.arms.items():
        used = {key for trial in arm.tuning for key in trial.settings}
        lacking = [key for key in search.settings if key not in used]
        if lacking:
            points.append(f"{name} has no {join_names(lacking)}, so its trials leave that out.")
    table = Table(["trial", *short_names(search.settings).values(), *results.arms], rows)
    return Section("Search", table=table, points=points, pictures=list(plots), note=tuning_note(results))


def values_cell(trials: Iterable[TrialResult], key: str) -> str:
    """The arms differ in a setting only in the trial of their own values."""
    values = [format_setting(trial.settings[key]) for trial in trials if key in trial.settings]
    return " / ".join(dict.fromkeys(values)) or EMPTY_CELL


def short_names(keys: Iterable[str]) -> dict[str, str]:
    """The last part of each setting's name, where that tells the settings apart."""
    last_parts = {key: key.rpartition(".")[2] for key in keys}
    taken = list(last_parts.values())
    return {key: last if taken.count(last) == 1 else key for key, last in last_parts.items()}
