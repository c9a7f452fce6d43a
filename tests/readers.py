"""What tests read back from a run folder."""

import json

from moe_lightning.runs.checkpoint import Checkpoint


def weights(run):
    return Checkpoint(run).state_dict()


def summary(run):
    return json.loads((run / "summary.json").read_text())


def curve(run, tag):
    """[(step, value)], as TensorBoard shows it."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(run)).Reload().Scalars(tag)]


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}
