"""Scores a saved run on validation data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.loading import load_model
from moe_lightning.runs.run_data import open_run_data, share_trained_on
from moe_lightning.training.monitor.evaluation import evaluate
from moe_lightning.training.summary import describe_model, describe_records


def validate_run(
    run: str | Path, data_flags: Mapping[str, Any], allow: Sequence[str] = (), device: str = "auto"
) -> dict[str, Any]:
    """Its figures, under the names of summary.json. `data_flags` are the data settings that the user gave."""
    checkpoint = Checkpoint(run)
    model = load_model(checkpoint, allow, device)
    data = open_run_data(checkpoint, dict(data_flags))
    figures = evaluate(model, data.val_dataloader(), data.val_names)
    figures["unknown_characters"] = data.unknown_characters
    figures["validated_on"] = data.validated_on
    figures["val_left_out"] = data.val_left_out
    figures["share_trained_on"] = share_trained_on(checkpoint, data, dict(data_flags))
    figures |= describe_records(data)
    figures["checkpoint"] = str(checkpoint.path)
    figures["steps"] = checkpoint.step
    figures |= describe_model(model, figures)
    figures["data_sha256"] = data.data_sha256
    if checkpoint.is_unchecked:
        figures["causality_unchecked"] = True
    return figures
