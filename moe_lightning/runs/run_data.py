"""The data on which a saved run is scored: its own, or what `--data.*` flags make of it."""

import warnings
from dataclasses import asdict
from typing import Any

from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.sources.listing import held_out_split
from moe_lightning.errors import SetupWarning, UserError, require
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.record import RunRecord

# These say how the model is fed, whatever the source, so they carry over to other data.
CARRIED_OVER = ("separator", "batch_size", "document_mask")
# Another source was not trained on, so all of it is validation data.
SCORE_ALL_OF_IT: dict[str, Any] = {"val_fraction": 1.0, "val_tokens": None}
# Settings by which the user says which part of a source is meant.
CHOOSING_A_PART = {"split", "val_split", "val_source", "val_fraction", "subset", "revision"}
# Settings that leave the text as it is, so that its hash must still be the run's.
READING_THE_SAME_TEXT = {"batch_size", "num_workers", "val_tokens", "val_bytes", "val_without"}
TOKENS_PER_BATCH = 2048


def open_run_data(
    checkpoint: Checkpoint,
    flags: dict[str, Any],
    stage: str = "validate",
    window: int | None = None,
    seed: int = 0,
) -> CorpusDataModule:
    """With a `source` among the flags, all of that source is scored. Otherwise the run's validation set."""
    require("tokenizer" not in flags, "a run is scored with its own tokenizer. Leave out --data.tokenizer")
    if "source" in flags:
        values = _for_other_data(checkpoint.record, flags, stage)
    else:
        values = _for_its_own_data(checkpoint, flags, stage)
    context_length = window or checkpoint.arch.context_length
    values.setdefault("batch_size", max(1, TOKENS_PER_BATCH // context_length))
    data = CorpusDataModule(**{**values, **flags})
    data.bind(context_length=context_length, seed=seed, tokenizer=checkpoint.open_tokenizer())
    data.setup(stage)
    trained_on = checkpoint.record.training.data_sha256
    if flags.keys() <= READING_THE_SAME_TEXT and trained_on not in (None, data.data_sha256):
        raise UserError(
            f"the text in {data.source} has changed since this run trained on it, or is now read otherwise. "
            "To score it as it is now, name it with --data.source"
        )
    return data


def _data_settings(record: RunRecord) -> dict[str, Any]:
    if record.has_readable_data:
        return asdict(record.config.data)
    return record.config.to_dict()["data"] if record.knows("data") else {}


def _for_other_data(record: RunRecord, flags: dict[str, Any], stage: str) -> dict[str, Any]:
    own = _data_settings(record)
    values = {key: own[key] for key in CARRIED_OVER if own.get(key) not in (None, False)} | SCORE_ALL_OF_IT
    if "val_fraction" in flags and not flags.keys() & {"holdout", "val_seed"}:  # held out as the run did it
        values |= {key: own[key] for key in ("holdout", "val_seed") if key in own}
    source = flags["source"]
    names_a_part = bool(flags.keys() & CHOOSING_A_PART)
    if stage == "validate" and not isinstance(source, dict) and not names_a_part:
        values["split"] = held_out_split([source] if isinstance(source, str) else source)
    return values


def _for_its_own_data(checkpoint: Checkpoint, flags: dict[str, Any], stage: str) -> dict[str, Any]:
    require(
        checkpoint.record.has_readable_data,
        f"{checkpoint.path} was not trained on a data.source that can be read again. Give --data.source",
    )
    values = _data_settings(checkpoint.record)
    if stage == "validate" and flags.keys() & CHOOSING_A_PART == {"split"}:
        return values | {"val_source": None, "val_split": None, "val_seed": None, "val_fraction": 1.0}
    return values


def share_trained_on(checkpoint: Checkpoint, data: CorpusDataModule, flags: dict[str, Any]) -> float | None:
    """How much of the text that `data` scores is in the run's training text. None if that cannot be told."""
    # The start of a stream that is held out is as long as `val_tokens`.
    has_its_own_split = flags.keys() <= READING_THE_SAME_TEXT and not (data.stream and "val_tokens" in flags)
    if has_its_own_split:
        return data.val_overlap
    try:
        with warnings.catch_warnings(action="ignore", category=SetupWarning):
            return data.share_trained_on(open_run_data(checkpoint, {}))
    except UserError:  # the model was imported, or its text is gone or has changed
        return None
