"""Runs that were trained elsewhere, as the arms of a study: `compare --runs`."""

from collections.abc import Sequence
from pathlib import Path

from moe_lightning.errors import require
from moe_lightning.launch.planned import PlannedRun, summaries_of
from moe_lightning.study.design.arms import Arm, ArmText, Study, leak_in, measured_size
from moe_lightning.study.design.definition import ArmDefinition
from moe_lightning.study.design.protocol import StudyProtocol
from moe_lightning.study.judging.grouping import Groups, open_groups
from moe_lightning.study.judging.rescoring import RescoredRun, on_one_text
from moe_lightning.study.results import read_results
from moe_lightning.study.running.folder import RUNS, StudyFolder
from moe_lightning.study.running.manifest import name_suffix
from moe_lightning.study.running.runs import StudyRuns


class ExistingRuns(StudyRuns):
    trains_its_runs = False

    def __init__(self, study: Study, root: Path, groups: Groups) -> None:
        super().__init__(study, root)
        self.groups = groups

    def known(self) -> list[PlannedRun]:
        return [run for runs in self.groups.values() for run in runs]

    def reported_runs(self, arm: Arm) -> list[PlannedRun]:
        return self.groups[arm.name]


def open_existing(
    words: Sequence[str], run_dir: str | None, baseline_name: str | None = None, allow: Sequence[str] = ()
) -> ExistingRuns:
    """`words` are those after `--runs`. The report will go into `run_dir`."""
    chosen = [baseline_name] if baseline_name else []
    folder = StudyFolder(run_dir or RUNS / f"judged-{name_suffix([*words, *chosen])}")
    require(
        not folder.is_taken or holds_judged_runs(folder.path),
        f"{folder.path} holds other results. Choose another --run_dir",
    )
    groups = on_one_text(open_groups(words, baseline_name), allow)
    baseline, *others = [arm_of(runs) for runs in groups.values()]
    records = {name: runs[0].read_record() for name, runs in groups.items()}
    study = Study(
        title=f"{', '.join(arm.name for arm in others)} against {baseline.name}",
        arms=[baseline, *others],
        baseline=baseline,
        protocol=StudyProtocol([run.seed for run in groups[baseline.name]], equal_time=False),
        data_sha256=records[baseline.name].training.data_sha256,
        corpus_tokens=baseline.text.corpus_tokens,
        leak=leak_in(records),
        records=records,
        scored_anew=isinstance(groups[baseline.name][0], RescoredRun),
    )
    return ExistingRuns(study, folder.path, groups)


def arm_of(runs: Sequence[PlannedRun]) -> Arm:
    first = runs[0]
    summary = summaries_of(runs)[0]
    size = measured_size(runs)
    assert size is not None  # every run has finished
    text = ArmText(summary.get("corpus_tokens"), first.read_record().training.bytes_per_token)
    definition = ArmDefinition(first.arm, equal_time=False)
    return Arm(definition, first.config, size, summary["tokens"] // first.steps, text=text)


def holds_judged_runs(folder: Path) -> bool:
    """Whether its results came from an earlier `--runs`, and so cost nothing to make again."""
    try:
        return not read_results(folder / "results.json").trains_its_runs
    except (OSError, ValueError, KeyError, TypeError):
        return False
