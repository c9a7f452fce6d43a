"""The validation data of a saved run: its own, or what `--data.*` flags make of it."""

import dataclasses
from typing import Any

import yaml
from jsonargparse import Namespace

from moe_lightning.commands.config import lookup, read_arguments
from moe_lightning.commands.parsing import Parser, check_section
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.sources.listing import held_out_split
from moe_lightning.errors import UserError, warn
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.folder import RunFolder

# These say how the model is fed, whatever the source, so they carry over to other data.
CARRIED_OVER = ("separator", "batch_size", "document_mask")
ASSIGNED_FOR_OTHER_DATA: dict[str, Any] = {"val_fraction": 1.0, "val_tokens": None}
CHOOSING_A_PART = {"split", "val_split", "val_source", "val_fraction", "subset", "revision", "reading_rules"}
TOKENS_PER_BATCH = 2048


def parse_with_data_flags(parser: Parser, argv: list[str]) -> tuple[Namespace, dict[str, Any]]:
    """The verb's own arguments, and the data settings that the command line gives."""
    parser.add_class_arguments(DataSettings, "data")  # for --help
    arguments = read_arguments(argv, ["data"], files=False)
    given = arguments.combined().get("data", {})
    checked = check_section(DataSettings, "data", given)
    return parser.parse_args(arguments.rest), {name: checked[name] for name in given}


def inherited_data(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """A run that `prune` or `upcycle` wrote has taken no step, and has its origin's data in config.yaml."""
    if checkpoint.training or checkpoint.run_folder is None:
        return None
    file = RunFolder(checkpoint.run_folder).config
    data = lookup(yaml.safe_load(file.read_text("utf-8")), "data") if file.is_file() else None
    return data if isinstance(data, dict) and "source" in data else None


def open_run_data(
    checkpoint: Checkpoint,
    flags: dict[str, Any],
    stage: str = "validate",
    window: int | None = None,
    seed: int = 0,
) -> CorpusDataModule:
    """With a `source` among the flags, all of that source is scored; otherwise the run's validation set."""
    own = checkpoint.config.get("data") or inherited_data(checkpoint)
    if "tokenizer" in flags:
        raise UserError("a run is scored with its own tokenizer. Leave out --data.tokenizer")
    if "source" in flags:
        values = {key: own[key] for key in CARRIED_OVER if own and key in own} | ASSIGNED_FOR_OTHER_DATA
        source = flags["source"]
        is_open = stage == "validate" and isinstance(source, str) and not flags.keys() & CHOOSING_A_PART
        if is_open and (split := held_out_split(source)):
            values["split"] = split
            warn(f"this scores the {split} part of {source}. --data.split names another")
    elif own is None or "class_path" in own:
        raise UserError(
            f"{checkpoint.path} was not trained on a data.source that can be read again. Give --data.source"
        )
    else:
        if stage == "validate" and flags.keys() & CHOOSING_A_PART == {"split"}:
            warn("this scores only the end of that split. To score the split, name it in --data.val_split")
        values = {
            field.name: own[field.name] for field in dataclasses.fields(DataSettings) if field.name in own
        }
    context_length = window or checkpoint.arch.context_length
    values.setdefault("batch_size", max(1, TOKENS_PER_BATCH // context_length))
    data = CorpusDataModule(**{**values, **flags})
    data.bind(context_length=context_length, seed=seed, tokenizer=checkpoint.open_tokenizer())
    data.setup(stage)
    reads_own = flags.keys() <= {"batch_size", "num_workers", "val_tokens"}
    if reads_own and checkpoint.training and checkpoint.training["data_sha256"] != data.data_sha256:
        raise UserError(
            f"the text in {data.source} has changed since this run trained on it. "
            "To score it as it is now, name it with --data.source"
        )
    return data
