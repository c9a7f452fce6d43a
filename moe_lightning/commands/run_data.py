"""The validation data of a saved run: its own, or what `--data.*` flags make of it."""

import dataclasses
from typing import Any

from moe_lightning.commands.parsing import Parser
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.tokenizers import tokenizer_from_dict
from moe_lightning.errors import UserError
from moe_lightning.runs.checkpoint import Checkpoint

# These describe the model's diet rather than one source, so they carry over to other data.
CARRIED_OVER = ("separator", "batch_size")
ASSIGNED_FOR_OTHER_DATA = {"val_fraction": 1.0, "val_tokens": None}
TOKENS_PER_BATCH = 2048


def add_data_flags(parser: Parser) -> None:
    parser.add_class_arguments(DataSettings, "data")


def given_data_flags(argv: list[str], args: Any) -> dict[str, Any]:
    """Those that the command line sets, as opposed to their defaults."""
    named = {
        word.partition("=")[0].removeprefix("--data.").rstrip("+")
        for word in argv
        if word.startswith("--data.")
    }
    return {name: value for name, value in args.data.as_dict().items() if name in named}


def open_run_data(checkpoint: Checkpoint, flags: dict[str, Any]) -> CorpusDataModule:
    """With a `source` among the flags, all of that source is scored; otherwise the run's validation set."""
    own = checkpoint.training["config"]["data"] if checkpoint.training else None
    if "tokenizer" in flags:
        raise UserError("a run is scored with its own tokenizer. Leave out --data.tokenizer")
    if "source" in flags:
        values = {key: own[key] for key in CARRIED_OVER if own} | ASSIGNED_FOR_OTHER_DATA
    elif own is None:
        raise UserError(
            f"{checkpoint.path} has not been trained here, so it has no data of its own. Give --data.source"
        )
    else:
        values = {
            field.name: own[field.name] for field in dataclasses.fields(DataSettings) if field.name in own
        }
    context_length = checkpoint.arch.context_length
    values.setdefault("batch_size", max(1, TOKENS_PER_BATCH // context_length))
    data = CorpusDataModule(**{**values, **flags})
    data.bind(context_length=context_length, seed=0, tokenizer=tokenizer_from_dict(checkpoint.tokenizer))
    data.setup("validate")
    reads_own = flags.keys() <= {"batch_size", "num_workers", "val_tokens"}
    if reads_own and checkpoint.training and checkpoint.training["data_sha256"] != data.data_sha256:
        raise UserError(
            f"the text in {data.source} has changed since this run trained on it. "
            "To score it as it is now, name it with --data.source"
        )
    return data
