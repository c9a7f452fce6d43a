"""Scores finished runs anew on one text, where each was validated on another part of its held-out text."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.settings import DataSettings
from moe_lightning.errors import UserError, require
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.comparing import why_not_comparable
from moe_lightning.runs.folder import RunFolder
from moe_lightning.runs.loading import load_model
from moe_lightning.runs.record import ModelIdentity, RunRecord
from moe_lightning.runs.run_data import open_run_data
from moe_lightning.study.design.held_out import cure_for, one_text_for
from moe_lightning.study.judging.grouping import Groups
from moe_lightning.training.monitor.evaluation import evaluate
from moe_lightning.training.run_state import scoring_of

# How far a checkpoint's loss may be from its run's. The run may have validated in half precision.
RELATIVE_TOLERANCE = 0.01
TRAIN_ANEW = "Train the runs with --data.val_tokens=null, which scores all of their held-out text"


@dataclass(frozen=True, kw_only=True)
class RescoredRun(PlannedRun):
    """A run as if it had been validated on that text. Its folder stays as it is."""

    record: RunRecord
    figures: dict[str, Any]

    @property
    def summary(self) -> dict[str, Any]:
        own = RunFolder(self.path).read_summary()
        end = {"step": own["steps"], "tokens": own["tokens"], "val_loss": self.figures["val_loss"]}
        return own | self.figures | {"history": [end]}

    def read_record(self) -> RunRecord:
        return self.record


def on_one_text(groups: Groups, allow: Sequence[str]) -> Groups:
    """The groups as they are if their losses compare, and otherwise scored anew, or a refusal."""
    firsts = {name: runs[0] for name, runs in groups.items()}
    fault = first_fault(firsts, {name: run.read_record() for name, run in firsts.items()})
    if fault is None:
        return groups
    try:
        data, records = open_one_text(firsts)
    except UserError as error:
        raise UserError(f"{fault[0]}. Nor can they be scored anew: {error}") from None
    if fault := first_fault(firsts, records):
        raise UserError(f"{fault[0]}. To compare them, train them anew. {cure_for(fault[1])}")
    return {
        name: [rescored(run, data[name], records[name], allow) for run in runs]
        for name, runs in groups.items()
    }


def first_fault(runs: dict[str, PlannedRun], records: dict[str, RunRecord]) -> tuple[str, str] | None:
    """A sentence on two runs whose losses do not compare, and the reason in it."""
    first, *others = runs
    for name in others:
        if reason := why_not_comparable(records[first], records[name]):
            paths = f"{runs[first].path} and {runs[name].path}"
            return f"the losses of {paths} do not compare, because {reason}", reason
    return None


def open_one_text(runs: dict[str, PlannedRun]) -> tuple[dict[str, CorpusDataModule], dict[str, RunRecord]]:
    """Each run's data under the settings that a study would have given it, and its record with those."""
    settings = {}
    for name, run in runs.items():
        own = run.config.data
        if not isinstance(own, DataSettings) or not run.read_record().has_readable_data:
            raise UserError(f"{run.path} was not trained on a data.source that can be read again")
        # A stream keeps only what it validates on out of its training, so more text might have leaked.
        require(not own.stream, f"{run.path} was streamed. {TRAIN_ANEW}")
        settings[name] = own
    flags = one_text_for(settings)
    opened = {}
    records = {}
    for name, run in runs.items():
        data = open_run_data(Checkpoint(RunFolder(run.path).last), flags)
        record = run.read_record()
        opened[name] = data
        records[name] = replace(
            record,
            model=ModelIdentity.of_tokenizer(data.text_tokenizer.to_dict()),
            training=replace(record.training, bytes_per_token=data.bytes_per_token()),
            scoring=scoring_of(data),
        )
    return opened, records


def rescored(run: PlannedRun, data: CorpusDataModule, record: RunRecord, allow: Sequence[str]) -> RescoredRun:
    print(f"scoring {run.path} on the text that all runs share", file=sys.stderr, flush=True)
    checkpoint = Checkpoint(RunFolder(run.path).last)
    model = load_model(checkpoint, allow, "auto")
    if run.config.trainer.limit_val_batches is None:
        own = open_run_data(checkpoint, {})
        loss = evaluate(model, own.val_dataloader(), own.val_names)["val_loss"]
        require(
            run.loss is not None and math.isclose(loss, run.loss, rel_tol=RELATIVE_TOLERANCE),
            f"the last checkpoint of {run.path} scores {loss:.4f}, and the run reported {run.loss:.4f}, "
            f"so it cannot be scored anew. {TRAIN_ANEW}",
        )
    figures = evaluate(model, data.val_dataloader(), data.val_names)
    return RescoredRun(**vars(run), record=replace(record, config=run.config), figures=figures)
