"""What an earlier run brings to a command line: the one that `init_from` names, or the one that continues."""

from dataclasses import replace
from pathlib import Path

from moe_lightning.config.arguments import Arguments
from moe_lightning.config.layers import expand, is_set, lookup, merged
from moe_lightning.data.locations import locate
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.data.vocabulary import names_tokenizer, ready_tokenizer, tokenizer_to_keep
from moe_lightning.errors import UserError, require
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.folder import RunFolder
from moe_lightning.runs.record import RunRecord

# Settings that decide what is held out of a source.
HOLDING_OUT = ("holdout", "val_seed", "val_fraction", "val_source", "val_split")


def with_kept_settings(arguments: Arguments, record: RunRecord | None = None) -> Arguments:
    """Add the settings that a continued run keeps. By default that is the run which the arguments name."""
    record = record or continued_record(arguments)
    if record is None:
        return arguments
    return replace(arguments, kept=expand(record.kept_settings()))


def continued_record(arguments: Arguments) -> RunRecord | None:
    given = arguments.combined()
    if given.get("ckpt_path") is not None and Path(given["ckpt_path"]).expanduser().exists():
        return Checkpoint(str(given["ckpt_path"])).record
    if given.get("run_dir") is None:
        return None
    folder = RunFolder(str(given["run_dir"]))
    if not folder.has_checkpoint:
        return None
    if folder.stored_record() is None:  # SafeCheckpoints wrote it, under a user's own Trainer
        return Checkpoint(folder.path).record
    return folder.read_record()


def open_start(arguments: Arguments) -> Checkpoint | None:
    """The checkpoint of `init_from`, which brings the architecture, the tokenizer and the first weights.

    A continued run no longer needs the one that it started from, and stands in for it.
    """
    given = arguments.combined()
    if given.get("init_from") is None:
        return None
    run_dir = given.get("run_dir")
    if run_dir is not None and RunFolder(str(run_dir)).has_checkpoint:
        return Checkpoint(str(run_dir))
    return Checkpoint(str(given.get("ckpt_path") or given["init_from"]))


def with_rates_of_start(arguments: Arguments, start: Checkpoint | None) -> Arguments:
    """The default rates are for a model from scratch, and would wreck a trained one. So unless the user
    gives a rate or an optimiser, those of the start's own config apply."""
    given = arguments.combined()
    if start is None or lookup(given, "model.optim.lr") is not None or given.get("optimizer") is not None:
        return arguments
    config = start.record.config
    rates = expand({"model.optim": config.model.optim.to_dict()})
    return replace(arguments, kept=merged([rates, arguments.kept]))


def with_split_of_start(arguments: Arguments, start: Checkpoint | None) -> Arguments:
    """On the source that the weights of `init_from` were trained on, another split would score what they
    have seen. So unless the user chooses one, theirs applies."""
    if start is None or not start.record.has_readable_data:
        return arguments
    given = arguments.combined()
    own = start.record.config.to_dict()["data"]
    is_same_source = locate(lookup(given, "data.source", DataSettings.source)) == locate(own["source"])
    if not is_same_source or any(is_set(given, f"data.{key}") for key in HOLDING_OUT):
        return arguments
    return replace(arguments, kept=merged([{"data": {key: own[key] for key in HOLDING_OUT}}, arguments.kept]))


def check_source_is_named(arguments: Arguments, start: Checkpoint | None) -> None:
    """Nobody who imports a model means to tune it on the default corpus without saying so."""
    if start is None or start.record.has_readable_data:
        return
    given = arguments.combined()
    require(
        is_set(given, "data.source") or is_set(given, "data.class_path"),
        f"{given['init_from']} has no text of its own to go on with. Name yours with --data.source, "
        f"or give --data.source={DataSettings.source}",
    )


def tokenizer_of_start(
    start: Checkpoint | None, arguments: Arguments, data: DataSettings
) -> Tokenizer | None:
    """Its weights mean nothing with other tokens, so a flag that asks for others is refused."""
    if start is None:
        return _tokenizer_of_continued_run(arguments, data)
    if start.tokenizer is None:
        return None
    tokenizer = start.open_tokenizer()
    flagged = [key for key in ("tokenizer", "bpe_vocab_size") if arguments.flagged(f"data.{key}")]
    if flagged and not names_tokenizer(data, tokenizer):
        raise UserError(
            f"--data.{flagged[0]} cannot apply, since init_from brings the tokenizer that its weights "
            "were trained with. Leave it out"
        )
    return tokenizer


def _tokenizer_of_continued_run(arguments: Arguments, data: DataSettings) -> Tokenizer | None:
    if data.tokenizer in ("char", "byte", "bpe") or continued_record(arguments) is None:
        return None
    given = arguments.combined()
    has_path = given.get("ckpt_path") is not None and Path(given["ckpt_path"]).expanduser().exists()
    checkpoint = Checkpoint(str(given["ckpt_path" if has_path else "run_dir"]))
    if checkpoint.tokenizer is None:
        return None
    return tokenizer_to_keep(checkpoint.open_tokenizer(), ready_tokenizer(data))
