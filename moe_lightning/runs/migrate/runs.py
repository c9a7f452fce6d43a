"""Brings the configs, run folders and checkpoints of earlier releases up to date. Files stay as they are."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from moe_lightning.config.trainer import TrainerConfig
from moe_lightning.errors import UserError, warn
from moe_lightning.runs.record import ModelIdentity

CHECKPOINT_VERSION = 3
RUN_FOLDER_VERSION = 2

Plain = dict[str, Any]

# In version 1 of a run folder, config.yaml began with these two comments, and there was no record.json.
_CONFIG_HEADER = "# moe_lightning run, format version"
_WRITTEN_IN = "# written in "
_SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # the compiled one is several times as fast
_EARLIER_DATA_DEFAULTS = {"holdout": "tail", "loss_on": "all", "document_mask": False}


class LaterFormat(UserError):
    """A later release has written the file."""


def require_readable(version: int, newest: int, path: Path) -> None:
    if version > newest:
        raise LaterFormat(
            f"{path} has format version {version}, and this release reads up to {newest}. "
            "Upgrade moe_lightning"
        )


# Configs and run folders


def config_file(values: Plain, text: str, path: Path) -> Plain:
    """The settings of a config file, which may be that of an old run or a copy of one."""
    if not text.startswith(_CONFIG_HEADER):
        if isinstance(values.get("data"), dict) and values["data"].get("reading_rules") == 1:
            raise UserError(
                f"{path} sets data.reading_rules, and the rules of version 1 are gone. Remove that line"
            )
        return _without_removed_settings(values)
    values = _stored_config(values)
    run_dir = values.get("run_dir")
    is_in_its_run = path.name == "config.yaml" and (path.parent / "checkpoints").is_dir()
    if is_in_its_run or not isinstance(run_dir, str) or not os.path.isabs(run_dir):
        return values
    # A copy must not continue the run that it came from, unless the user has edited its run_dir.
    if _WRITTEN_IN not in text:
        warn(f"{path} is a copy of a run's config, so its run_dir is left out. Use --run_dir")
        return {**values, "run_dir": None}
    if _WRITTEN_IN + json.dumps(run_dir) in text:
        return {**values, "run_dir": None}
    return values


def _without_removed_settings(values: Plain) -> Plain:
    if not isinstance(values.get("data"), dict):
        return values
    data = {key: value for key, value in values["data"].items() if key != "reading_rules"}
    return {**values, "data": data}


def _stored_config(values: Plain) -> Plain:
    """The settings that a run, a checkpoint or a study of release 0.1.0 or 0.2.0 holds."""
    return _with_its_split(_with_named_precision(_without_removed_settings(values)))


def _with_named_precision(values: Plain) -> Plain:
    """A null meant float32 on every device, and a run stored the spelling that the user gave."""
    if not isinstance(values.get("trainer"), dict):
        return values
    precision = TrainerConfig(precision=values["trainer"].get("precision")).precision_name
    return {**values, "trainer": {**values["trainer"], "precision": precision}}


def _with_its_split(values: Plain) -> Plain:
    data = values.get("data")
    if not isinstance(data, dict) or "val_fraction" not in data:  # it is imported, or has data of its own
        return values
    if values.get("init_from") or data.get("tokenizer") not in (None, "char", "byte", "bpe"):
        data = {"markers": "text", **data}  # its tokenizer may have a chat template
    return {**values, "data": {**_EARLIER_DATA_DEFAULTS, "holdout": _holdout(data), **data}}


def _holdout(data: Plain) -> str:
    """`tail` does as those releases did, unless it finds parts in a glob or a list, or packs records."""
    sources = json.dumps(data.get("source")) + json.dumps(data.get("val_source"))
    has_glob_or_list = re.search(r"[*?[]", sources) is not None
    scores_answers = data.get("loss_on") == "answers" or '"loss_on": "answers"' in sources
    if has_glob_or_list or scores_answers or data.get("document_mask") or data.get("val_seed") is not None:
        return "legacy"
    return "tail"


def record_of_folder(folder: Path) -> Plain | None:
    """The record of a run folder, or None if the folder is not a run."""
    file = folder / "record.json"
    if not file.is_file():
        return _record_of_folder_1(folder)
    try:
        record = json.loads(file.read_bytes())
    except ValueError:
        return None
    if not isinstance(record, dict) or not {"format_version", "config", "scoring"} <= record.keys():
        return None
    require_readable(record["format_version"], RUN_FOLDER_VERSION, file)
    return record


def _record_of_folder_1(folder: Path) -> Plain | None:
    config = _config_of_folder_1(folder)
    if config is None:
        return None
    if config.get("run_dir") is None:
        return _record_of_weights(config)
    try:
        figures = json.loads((folder / "summary.json").read_bytes())
    except (FileNotFoundError, ValueError):
        figures = {}
    windows = None
    if figures.get("steps") and figures.get("tokens"):
        windows = figures["tokens"] // figures["steps"] // config["model"]["arch"]["context_length"]
    record = _record(config, None, figures.get("data_sha256"), windows)
    record["scoring"] = {"val_sha256": figures.get("val_sha256"), "val_tokens": figures.get("val_tokens")}
    return record


def _config_of_folder_1(folder: Path) -> Plain | None:
    file = folder / "config.yaml"
    if not file.is_file() or not (folder / "checkpoints").is_dir():
        return None
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    try:
        config = yaml.load(text, _SAFE_LOADER)
    except yaml.YAMLError:
        return None
    if not isinstance(config, dict):
        return None
    has_trained = config.get("run_dir") is not None and os.path.lexists(folder / "checkpoints/last.ckpt")
    if not text.startswith(_CONFIG_HEADER) and not has_trained:
        return None
    return _stored_config(config)


def _record(config: Plain, tokenizer: Plain | None, data_sha256: str | None, windows: int | None) -> Plain:
    known = None
    if "trainer" not in config:  # a user's own Trainer stored only these
        known = ["seed_everything"] if "seed_everything" in config else []
        known += [f"model.{name}" for name in config["model"]]
        known += ["data"] if "data" in config else []
        if "data" not in config:  # whatever its text was, the end of it was held out
            config = {**config, "data": dict(_EARLIER_DATA_DEFAULTS)}
            known += [f"data.{name}" for name in _EARLIER_DATA_DEFAULTS]
    origin = None
    if config.get("init_from"):
        origin = {"verb": "init_from", "source": config["init_from"], "step": 0, "record": None}
    return {
        "command": None,
        "model": vars(ModelIdentity.of_tokenizer(tokenizer)),
        "training": {"data_sha256": data_sha256, "windows_per_step": windows, "changes": []},
        "scoring": {"val_sha256": None, "val_tokens": None},
        "config": config,
        "known": known,
        "origin": origin,
    }


def _record_of_weights(config: Plain, tokenizer: Plain | None = None) -> Plain:
    """Of what `import`, `upcycle`, `prune` or `save` wrote. Its config.yaml may hold its source's data."""
    known = ["model.arch"]
    if "source" in (config.get("data") or {}):
        known += ["model.balancers", "model.optim", "data", "monitor"]
        known += [f"trainer.{name}" for name in config.get("trainer", {})]
    return {**_record(config, tokenizer, None, None), "known": known, "origin": None}


def summary(values: Plain, path: Path) -> Plain:
    require_readable(values.get("format_version", 1), RUN_FOLDER_VERSION, path)
    return {"stopped": None, "causality_unchecked": False, "bypassed_fast_paths": {}, **values}


# Checkpoints


def checkpoint(contents: object, path: Path, folder: Path | None, arch: Plain | None = None) -> Plain:
    """`folder` is the run in which the file lies. `arch` serves a file that does not name its own."""
    if not isinstance(contents, dict):
        raise UserError(f"{path} is not a moe_lightning checkpoint")
    if "format_version" not in contents and "pytorch-lightning_version" in contents:
        contents = _from_trainer_of_first_release(contents, path, arch)
    version = contents.get("format_version")
    if not isinstance(version, int):
        raise UserError(f"{path} is not a moe_lightning checkpoint")
    require_readable(version, CHECKPOINT_VERSION, path)
    if version < 2:
        contents = _checkpoint_from_1(contents)
    if version < 3:
        contents = _checkpoint_from_2(contents, folder)
    return contents


def _from_trainer_of_first_release(contents: Plain, path: Path, arch: Plain | None) -> Plain:
    """Release 0.1.0 added nothing to a Trainer's checkpoint. Lightning itself restores its optimiser."""
    embedding = contents.get("state_dict", {}).get("model.token_embedding.weight")
    if arch is None or embedding is None:
        raise UserError(
            f"{path} is a Lightning checkpoint that does not say what model it holds. Open it with "
            "LanguageModelModule.load_from_checkpoint(path, arch=...), and write a run with save()"
        )
    arch = {**arch, "vocab_size": arch["vocab_size"] or len(embedding)}
    training = {
        "config": {"model": {"arch": arch}},
        "data_sha256": None,
        "windows_per_step": None,
        "tokens": 0,
        "train_seconds": 0.0,
        "history": [],
        "validation": {},
        "data_cursor": contents.get("CorpusDataModule", {}),
    }
    added = {"format_version": 2, "arch": arch, "tokenizer": None, "training": training, "optimizer": None}
    return {**contents, **added}


def _checkpoint_from_1(contents: Plain) -> Plain:
    """Version 1 kept Lightning's state under `training`, counted no tokens, and described no optimiser."""
    contents = {**contents, "optimizer": None}
    if contents["training"] is None:
        return contents
    training = dict(contents["training"])
    window = contents["arch"]["context_length"]
    training["tokens"] = contents["global_step"] * training["windows_per_step"] * window
    contents["callbacks"] = training.pop("callbacks", {})
    loss_scaler = training.pop("precision", None)
    if loss_scaler:
        contents["MixedPrecision"] = loss_scaler
    return {**contents, "training": training}


def _checkpoint_from_2(contents: Plain, folder: Path | None) -> Plain:
    """Version 2 had no record. A trained model's settings were under `training`, and a derived one's only
    in its folder's config.yaml."""
    contents = {"training_step": contents["global_step"], **contents}
    contents["format_version"] = 3
    if contents["tokenizer"] is not None:
        contents["tokenizer"] = tokenizer(contents["tokenizer"])
    old = contents["training"]
    if old is None:
        config = _config_of_folder_1(folder) if folder is not None else None
        config = config or {"model": {}}
        config["model"] = {**config.get("model", {}), "arch": contents["arch"]}
        return {**contents, "record": _record_of_weights(config, contents["tokenizer"])}
    config = _stored_config(old["config"])
    record = _record(config, contents["tokenizer"], old["data_sha256"], old["windows_per_step"])
    record["scoring"]["val_tokens"] = old["validation"].get("val_tokens")
    training = {
        "tokens": old["tokens"],
        "train_seconds": old["train_seconds"],
        "history": old["history"],
        "validation": old["validation"],
        "data_cursor": data_cursor(old["data_cursor"]),
        "stopped": old.get("stopped"),
        "causality_unchecked": old.get("causality_unchecked", False),
    }
    if "processes" in old["data_cursor"]:  # a stream has no hash to tell that a file now gives other text
        training["data_cursor"] = {**training["data_cursor"], "ignored_features": True}
    if old.get("reading_rules", 1) == 1 and _may_be_read_otherwise(config.get("data") or {}):
        training["data_cursor"] = {**training["data_cursor"], "heads": []}  # no files match this
    return {**contents, "record": record, "training": training}


def _may_be_read_otherwise(data: Plain) -> bool:
    """Whether release 0.1.0 may have made other text of a stream's files than we do now.

    A store's hash tells that by itself, and a stream's cursor notices another list of files. What is left
    are token files, JSON files, and plain text with a field's name, which were all read otherwise.
    """
    if not data.get("stream"):
        return False
    names = json.dumps(data["source"]).lower()
    has_field = data.get("text_field") or data.get("template")
    return bool(re.search(r"\.(bin|npy|json)\b", names) or (has_field and re.search(r"\.txt\b", names)))


def tokenizer(stored: Plain) -> Plain:
    """Version 1 is version 2 without a chat template. One with a template or named special tokens becomes a
    published tokenizer of version 3. It keeps its ids, so it gains no start token."""
    if not stored.get("chat_template") and not stored.get("special_tokens"):
        return {**stored, "version": 2}
    options = {"padding_side": "left", "split_special_tokens": not stored["chat_template"]}
    added: Plain = {"start_ids": [], "options": options, "config_ids": None, "generation": None}
    return {"eot_id": None, **stored, **added, "version": 3, "kind": "published"}


def data_cursor(cursor: Plain) -> Plain:
    """A stream of version 1 read its files in order, and kept no hash of their beginnings."""
    if cursor.get("version") != 1 or "processes" not in cursor:
        return cursor
    processes = [
        {**process, "lanes": [_lane_from_1(lane) for lane in process["lanes"]]}
        for process in cursor["processes"]
    ]
    return {**cursor, "version": 2, "shuffle_buffer": 0, "heads": None, "processes": processes}


def _lane_from_1(lane: Plain) -> Plain:
    if not lane:
        return lane
    sources = [
        {"block": 0, "offset": 0, "pass": 0, "taken": [0], "strands": [[0, *place]]}
        for place in lane["cursors"]
    ]
    return {"rows": lane["rows"], "sources": sources}
