"""Says what each arm is, and leads to its experts' page and its curves."""

import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

from moe_lightning.report.numbers import format_setting
from moe_lightning.report.sections import Command, Entry, Section
from moe_lightning.report.wording import join_names
from moe_lightning.study.design.definition import dotted
from moe_lightning.study.results import ArmResults, StudyResults

EXPERTS_PAGE = "analysis.html"  # as `analyze` names it in a run's folder
TWINS = {
    "active": "a dense twin, which has no experts and does as much arithmetic for each token as its MoE",
    "total": "a dense model with as many parameters as the MoE has in all, and so more arithmetic",
    "lookup": "the dense twin, with a lookup table as large as the MoE's idle parameters",
    "hash": "the MoE with a fixed rule on the token in place of a learned router",
}


def meanings_of_twins(results: StudyResults) -> dict[str, str]:
    return {name: f"{TWINS[arm.twin]}." for name, arm in results.arms.items() if arm.twin in TWINS}


def arms_section(results: StudyResults, folder: Path) -> Section:
    """`folder` is where the page will lie."""
    entries = [
        Entry(name, describe_arm(results, name), list(commands_for(results, arm, folder)))
        for name, arm in results.arms.items()
    ]
    note = "The commands need the runs' folders. Give them in the folder where the study was started."
    return Section("The arms", points=list(describe_text(results)), entries=entries, note=note)


def describe_text(results: StudyResults) -> Iterator[str]:
    source = results.baseline_config.get("data", {}).get("source")
    if isinstance(source, Mapping):
        yield f"{results.baseline} trains on a mix of {join_names(source)}."
    elif source:
        yield f"{results.baseline} trains on {join_names(source) if isinstance(source, list) else source}."


def describe_arm(results: StudyResults, name: str) -> str:
    arm = results.arms[name]
    sentences = [f"{TWINS[arm.twin]} ({arm.model})." if arm.twin in TWINS else f"{arm.model}."]
    if changes := [f"{key}={format_setting(value)}" for key, value in dotted(arm.overrides)]:
        sentences.append(f"It sets {join_names(changes)}.")
    if name == results.baseline:
        sentences.append("This is the baseline.")
    return " ".join(sentences)


def commands_for(results: StudyResults, arm: ArmResults, folder: Path) -> Iterator[Command]:
    run = Path(arm.runs[arm.seeds.index(arm.shown.seed)])
    if arm.shown.moe_layers and str(arm.shown.seed) not in arm.diverged:
        page = run / EXPERTS_PAGE
        link = quote(Path(os.path.relpath(page, folder)).as_posix()) if page.exists() else ""
        yield Command(
            f"What its experts learned, with seed {arm.shown.seed}",
            f"moe-lightning analyze {word(run)}",
            link,
        )

    # Runs from elsewhere may share their folder with those of other arms.
    has_own_folder = results.trains_its_runs and all(Path(each).parent == run.parent for each in arm.runs)
    if has_own_folder:
        yield Command("Its curves", f"tensorboard --logdir {word(run.parent)}")
    else:
        yield Command(f"Its curves, with seed {arm.shown.seed}", f"tensorboard --logdir {word(run)}")


def word(path: Path) -> str:
    """A path that neither a shell nor a parser of flags takes for anything else."""
    text = str(path)
    return shlex.quote(f"./{text}" if text.startswith("-") else text)
