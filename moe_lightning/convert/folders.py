"""The folders that a conversion writes: always new, and whole or absent."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from moe_lightning.balancers import BUILT_IN_BALANCERS
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import UserError, require, warn
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.checkpoint import Checkpoint, checkpoint_contents, write_file
from moe_lightning.runs.folder import RunFolder

LAPTOP_CONTEXT = 256
LOAD_WEIGHT = 0.01
INHERITED_TRAINER_KEYS = ("max_steps", "accumulate_grad_batches", "gradient_clip_val")


def require_free(folder: str | Path) -> Path:
    path = Path(os.path.realpath(Path(folder).expanduser()))
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder. Choose a new name")
    return path


@contextmanager
def new_folder(folder: str | Path) -> Iterator[Path]:
    """A hidden folder to write into, whose contents appear as `folder` if the block succeeds."""
    path = require_free(folder)
    # An empty folder that exists is kept: it may be a mount point, or a shell's working folder.
    kept = path.exists()
    staging = (path if kept else path.parent) / f".partial-{uuid.uuid4().hex[:8]}"
    staging.mkdir(parents=True)
    try:
        yield staging
        if kept:
            for entry in list(staging.iterdir()):
                entry.rename(path / entry.name)
        else:
            staging.rename(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_run(
    run: str | Path, model: CausalLM, tokenizer: dict[str, Any] | None, config: dict[str, Any]
) -> None:
    """A run that has taken no step, whose config.yaml starts a new run from it."""
    init_from = str(require_free(run))
    with new_folder(run) as staging:
        folder = RunFolder(staging)
        folder.checkpoints.mkdir()
        write_file(folder.last, checkpoint_contents(model, tokenizer))
        folder.write_config({"init_from": init_from, **config})


def save(model: CausalLM, tokenizer: Tokenizer, run: str | Path) -> None:
    """Write a model as a new run folder like that of `import`, which `load` and every verb take."""
    require(
        isinstance(model, CausalLM),
        f"save takes a CausalLM, such as module.model, not {type(model).__name__}",
    )
    require(
        tokenizer.vocab_size <= (model.arch.vocab_size or 0),
        f"the tokenizer has {tokenizer.vocab_size} tokens, and the model only {model.arch.vocab_size}",
    )
    expected = skeleton(model.arch)
    shapes, wanted = ({name: t.shape for name, t in each.state_dict().items()} for each in (model, expected))
    for name, _ in sorted(shapes.items() ^ wanted.items()):
        raise UserError(
            f"the weight {name} is not as the model's arch describes it, so the run would not load"
        )
    write_run(run, model, tokenizer.to_dict(), continuing_config(model.arch, None))


def starting_config(arch: Architecture, load_weight: float = 0.0) -> dict[str, Any]:
    """Settings for `fit` that are gentle on a pretrained model, and on a laptop.

    An MoE is balanced by a Switch loss of `load_weight`, and if its scores are sigmoids by the sign bias.
    """
    balancers: dict[str, Any] = {}
    if load_weight:
        balancers["load"] = {"class_path": "SwitchLoss", "init_args": {"weight": load_weight}}
    if arch.moe is not None and arch.moe.router.score == "sigmoid":
        balancers["bias"] = {"class_path": "SignBias"}
    return {
        "model": {
            "arch": replace(arch, context_length=min(arch.context_length, LAPTOP_CONTEXT)).to_dict(),
            "balancers": balancers,
            "optim": {"name": "adamw", "lr": 5e-5, "weight_decay": 0.0},
        },
        "data": {"batch_size": 2, "val_tokens": 4096},
        "monitor": {"sample_tokens": 32, "probe_tokens": 512},
        "trainer": {"max_steps": 200, "gradient_clip_val": 1.0},
    }


def built_in_balancers(balancers: dict[str, Any]) -> dict[str, Any]:
    """A config imports what it names, and a checkpoint must not."""
    kept = {}
    for name, balancer in balancers.items():
        if balancer and balancer["class_path"] in BUILT_IN_BALANCERS:
            kept[name] = balancer
        elif balancer:
            warn(f"the new run's config.yaml leaves out your balancer {name!r}. Add it there to keep it")
    return kept


def continuing_config(arch: Architecture, source: Checkpoint | None) -> dict[str, Any]:
    """Settings for a model made from `source`. If that was trained here, they train on in the same way."""
    config = starting_config(arch, LOAD_WEIGHT if arch.moe and arch.moe.router.score == "softmax" else 0)
    if source is None or source.training is None:
        return config
    before = source.config  # a Trainer's has fewer sections
    config |= {key: before[key] for key in ("data", "monitor") if key in before}
    if "class_path" in config["data"]:  # a config imports what it names, and a checkpoint must not
        del config["data"]
    config["model"].update(arch=arch.to_dict(), optim=before["model"].get("optim", config["model"]["optim"]))
    if source.arch.moe is not None and "balancers" in before["model"]:
        config["model"]["balancers"] = built_in_balancers(before["model"]["balancers"] or {})
    if "trainer" in before:
        config["trainer"] = {key: before["trainer"][key] for key in INHERITED_TRAINER_KEYS}
    return config
