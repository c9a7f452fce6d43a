"""The data on which a saved run is scored: its own, or what `--data.*` flags make of it."""

from dataclasses import asdict
from typing import Any

from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.sources.listing import held_out_split
from moe_lightning.errors import UserError, require, warn
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.record import RunRecord

# These say how the model is fed, whatever the source, so they carry over to other data.
CARRIED_OVER = ("separator", "batch_size", "document_mask")
# Another source was not trained on, so all of it is validation data.
SCORE_ALL_OF_IT: dict[str, Any] = {"val_fraction": 1.0, "val_tokens": None}
# Settings by which the user says which part of a source is meant.
CHOOSING_A_PART = {"split", "val_split", "val_source", "val_fraction", "subset", "revision"}
# Settings that leave the text as it is, so that its hash must still be the run's.
READING_THE_SAME_TEXT = {"batch_size", "num_workers", "val_tokens"}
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
    values = {key: own[key] for key in CARRIED_OVER if key in own} | SCORE_ALL_OF_IT
    source = flags["source"]
    names_a_part = bool(flags.keys() & CHOOSING_A_PART)
    if stage == "validate" and isinstance(source, str) and not names_a_part:
        split = held_out_split(source)
        if split:
            values["split"] = split
            warn(f"this scores the {split} part of {source}. --data.split names another")
    return values


def _for_its_own_data(checkpoint: Checkpoint, flags: dict[str, Any], stage: str) -> dict[str, Any]:
    require(
        checkpoint.record.has_readable_data,
        f"{checkpoint.path} was not trained on a data.source that can be read again. Give --data.source",
    )
    if stage == "validate" and flags.keys() & CHOOSING_A_PART == {"split"}:
        warn("this scores only the end of that split. To score the split, name it in --data.val_split")
    return _data_settings(checkpoint.record)
