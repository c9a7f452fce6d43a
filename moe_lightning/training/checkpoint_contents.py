"""What the module adds to a Trainer's checkpoint, and how it comes back from one."""

import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from moe_lightning.balancers import BUILT_IN_BALANCERS
from moe_lightning.config.optim import OptimConfig
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.tokenize.tokenizers import is_same_tokenizer
from moe_lightning.errors import SetupWarning, UserError, require
from moe_lightning.runs.checkpoint import FORMAT_VERSION, MODEL, Checkpoint, find_checkpoint, read_contents
from moe_lightning.runs.loading import check_allowed, require_allowed
from moe_lightning.training.clock import Clock
from moe_lightning.training.lightning import compat
from moe_lightning.training.lightning.strategies import Sharded
from moe_lightning.training.resuming import ANEW, describe_change, differences

if TYPE_CHECKING:
    from moe_lightning.training.module import LanguageModelModule

Module = TypeVar("Module", bound="LanguageModelModule")


def is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def add_to(checkpoint: dict[str, Any], module: "LanguageModelModule") -> None:
    """Plain data alone, so that the file loads without running anything."""
    trainer, settings = module.trainer, module.settings()
    data = trainer.datamodule  # type: ignore[attr-defined]
    config = {"seed_everything": module.seed, "model": settings}
    training: dict[str, Any] = {"config": config, "data_sha256": None, "windows_per_step": None}
    if isinstance(data, CorpusDataModule):
        config["data"] = data.settings()
        training |= {"data_sha256": data.data_sha256, "windows_per_step": data.windows_per_step(trainer)}
    training |= {
        "tokens": module.clock.tokens,
        "train_seconds": module.clock.seconds,
        "history": module.history,
        "causality_unchecked": module.is_unchecked,
        "validation": module.validation,
        "data_cursor": checkpoint.get(type(data).__qualname__, {}),
    }
    checkpoint.update(
        format_version=FORMAT_VERSION,
        arch=module.arch.to_dict(),
        tokenizer=module.tokenizer and module.tokenizer.to_dict(),
        training=training | checkpoint.get("training", {}),  # a callback may know the whole config
        optimizer=module.optimizer_description,
        balancers=module.balancing.state_dict(),
        # A LightningCLI lets these override its flags in silence, so only a subclass's own stay here.
        hyper_parameters={
            name: value
            for name, value in checkpoint.get("hyper_parameters", {}).items()
            if name not in (*settings, "seed") and not name.startswith("_") and is_plain(value)
        },
    )
    checkpoint.pop("hparams_name", None)


def restore_from(checkpoint: dict[str, Any], module: "LanguageModelModule") -> Checkpoint | None:
    """Check the checkpoint against the module, and lay it out as the Trainer is about to read it.

    Returns it if the optimiser, which does not exist yet, is to be restored from it.
    """
    trainer = module.trainer
    continues = trainer.state.fn == "fit"
    if "format_version" not in checkpoint:  # a Trainer's of release 0.1.0: Lightning restores its optimiser
        if continues:
            place_in_data(checkpoint, module, {})
        return None
    path = Path(str(trainer.ckpt_path))
    saved = Checkpoint(find_checkpoint(path) if path.is_dir() else path, dict(checkpoint))
    check_same_model(saved, module)
    if isinstance(trainer.strategy, Sharded):
        saved.load_into(module.model)
    else:
        checkpoint["state_dict"] = module_state_dict(saved)
    module.model.set_training_step(saved.training_step)
    if not continues:
        return None

    training = saved.training
    if training is None or not (saved.shapes("optimizer_state") or "lr_schedulers" in checkpoint):
        raise UserError(f"{saved.path} holds weights alone, so training cannot continue. Instead, {ANEW}")
    seed = training["config"]["seed_everything"]
    require(
        seed == module.seed or not module.seed_is_given,
        f"seed was {seed} in {saved.path}, and is now {module.seed}. Leave it out, or {ANEW}",
    )
    module.seed, module.history, module.validation = seed, list(training["history"]), training["validation"]
    module.is_unchecked = saved.is_unchecked
    module.clock = Clock(tokens_trained(saved), training["train_seconds"])
    data = trainer.datamodule  # type: ignore[attr-defined]
    if training["data_sha256"] not in (None, getattr(data, "data_sha256", None)):
        warnings.warn(f"the text is not the text that {saved.path} trained on", SetupWarning, stacklevel=1)
    place_in_data(checkpoint, module, training["data_cursor"])
    checkpoint["callbacks"] = saved.callback_states
    if training.get("precision"):  # format version 1
        checkpoint[type(trainer.precision_plugin).__qualname__] = training["precision"]
    checkpoint.setdefault("lr_schedulers", [])
    if len(checkpoint.get("optimizer_states", [])) > 1:  # manual optimisation, which is left to Lightning
        module.balancing.load_state_dict(checkpoint.get("balancers", {}))
        return None
    checkpoint["optimizer_states"] = []
    return saved


def tokens_trained(saved: Checkpoint) -> int:
    assert saved.training is not None
    if "tokens" in saved.training:
        return saved.training["tokens"]
    return saved.step * saved.training["windows_per_step"] * saved.arch.context_length  # format version 1


def module_state_dict(saved: Checkpoint) -> dict[str, Any]:
    weights = {MODEL + name: tensor for name, tensor in saved.state_dict().items()}
    return weights | saved.contents.get("module_state", {})


def check_same_model(saved: Checkpoint, module: "LanguageModelModule") -> None:
    if saved.tokenizer is not None and module.tokenizer is None:
        module.tokenizer = saved.open_tokenizer()
    elif (
        saved.tokenizer is not None
        and module.tokenizer
        and not is_same_tokenizer(saved.tokenizer, module.tokenizer)
    ):
        raise UserError(
            f"the data gives other tokens than {saved.path} was trained on. Restore data.source and "
            f"data.tokenizer, or {ANEW}, which keeps the tokenizer"
        )
    found = differences(saved.arch.to_dict(), module.arch.to_dict(), "model.arch")
    changes = "; ".join(describe_change(*change) for change in found)
    try:
        if module.strict_loading:
            saved.check_fits(module.model)
    except UserError as error:
        raise UserError(f"{changes}. Restore it: {error}" if changes else str(error)) from None
    if changes:
        warnings.warn(f"the model differs from that of {saved.path}: {changes}", SetupWarning, stacklevel=1)


def place_in_data(checkpoint: dict[str, Any], module: "LanguageModelModule", cursor: dict[str, Any]) -> None:
    """Set the Trainer's counters and the DataModule's state to the start of the step that comes next."""
    trainer, step = module.trainer, checkpoint["global_step"]
    data = trainer.datamodule  # type: ignore[attr-defined]
    name = type(data).__qualname__
    cursor = cursor or checkpoint.get(name, {})
    if not isinstance(data, CorpusDataModule) or not module.automatic_optimization:
        if cursor:
            checkpoint[name] = cursor
        elif not checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict"):
            message = "the training data keeps no state, so it starts its epoch again. Give it a state_dict"
            warnings.warn(message, SetupWarning, stacklevel=1)
        if "loops" in checkpoint:
            return
    else:
        checkpoint[name] = cursor or {"start_window": step * data.windows_per_step(trainer)}
    accumulation, epoch_length = trainer.accumulate_grad_batches, trainer.limit_train_batches
    epoch, within = 0, step * accumulation
    if isinstance(epoch_length, int) and epoch_length:
        epoch, within = divmod(
            compat.batches_done(checkpoint) if "loops" in checkpoint else within, epoch_length
        )
        within -= within % accumulation  # the micro-batches of an unfinished step are taken again
    checkpoint.pop("loops", None)
    compat.start_at(trainer, step, epoch * int(epoch_length) + within, epoch, within)


def read(source: Any, weights_only: bool | None) -> dict[str, Any]:
    """From a run folder, a path or an open file."""
    if not isinstance(source, str | os.PathLike):
        contents = torch.load(source, map_location="cpu", weights_only=weights_only is not False)
        source.seek(0)
        return contents
    path = find_checkpoint(Path(source))
    if weights_only is False and path.is_file():
        return torch.load(path, map_location="cpu", weights_only=False)
    return read_contents(path)


def rebuild(
    cls: type[Module],
    contents: dict[str, Any],
    source: Any,
    strict: bool | None,
    allow: Sequence[str],
    given: Mapping[str, Any],
) -> Module:
    path = find_checkpoint(Path(source)) if isinstance(source, str | os.PathLike) else "the checkpoint"
    saved = Checkpoint(path, contents)
    config = saved.training["config"] if saved.training else {"model": {}}
    stored = {**contents.get("hyper_parameters", {}), **config["model"], "arch": saved.arch}
    stored.pop("class_path", None)
    if "optim" in stored:
        stored["optim"] = OptimConfig.from_dict(stored["optim"])
    if "arch" not in given:
        check_allowed(saved.arch, allow)
    for name, spec in {} if "balancers" in given else (stored.get("balancers") or {}).items():
        if spec is None:
            continue
        require(
            spec["init_args"] is not None,
            f"the checkpoint does not hold the arguments of the balancer {name!r}. Pass balancers=",
        )
        if spec["class_path"] not in BUILT_IN_BALANCERS:
            require_allowed(f"balancer {name!r}", spec["class_path"], allow)

    module = cls(**{**accepted_arguments(cls, stored), **given})
    if not module.seed_is_given:
        module.seed = config.get("seed_everything", module.seed)
    module.tokenizer = saved.open_tokenizer() if saved.tokenizer else None
    strict = module.strict_loading if strict is None else strict
    module.configure_model()
    if strict:
        saved.check_fits(module.model)
    contents = {**contents, "state_dict": module_state_dict(saved)}
    module.on_load_checkpoint(contents)
    module.load_state_dict(contents["state_dict"], strict)
    module.model.set_training_step(saved.training_step)
    return module


def accepted_arguments(cls: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the constructor names, or that its **kwargs hand on to a base class that does."""
    names: set[str] = set()
    for base in cls.__mro__:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters
            names |= parameters.keys()
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return {name: value for name, value in stored.items() if name in names}
