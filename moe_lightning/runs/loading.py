"""From a run to a model that is ready to use."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from moe_lightning.class_paths import find_class
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.devices.cards import usable_device
from moe_lightning.devices.memory import require_memory
from moe_lightning.errors import UserError, note, require, warn
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.expert_check import check_expert_path
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.checkpoint.read import OTHER_OUTPUTS, OtherModel

RESTORE = f"Use the code that it trained with, or load it as it is now with --allow {OTHER_OUTPUTS}"


def is_allowed(class_path: str, allow: Sequence[str]) -> bool:
    allowed = {allow} if isinstance(allow, str) else set(allow)
    return bool(allowed & {class_path, class_path.rpartition(".")[0]})


def require_allowed(what: str, class_path: str, allow: Sequence[str]) -> None:
    """Importing a module runs it, so a checkpoint may name only what the user has allowed."""
    if not is_allowed(class_path, allow):
        raise UserError(
            f"this run's {what} is {class_path!r}, and loading it would import that module. "
            f"If you trust it, pass --allow {class_path!r} (in Python: allow=[{class_path!r}])"
        )


def check_allowed(arch: Architecture, allow: Sequence[str]) -> None:
    missing = {path: part for path, part in arch.own_classes.items() if not is_allowed(path, allow)}
    if len(missing) > 1:
        flags = " ".join(f"--allow {class_path!r}" for class_path in missing)
        raise UserError(
            "this run has classes of your own, and loading it would import their modules. "
            f"If you trust them, pass {flags} (in Python: allow={list(missing)!r})"
        )
    for class_path, part in missing.items():
        require_allowed(part, class_path, allow)


def allowed_parts(arch: Architecture, allow: Sequence[str]) -> list[str]:
    """`allow` for a verb that builds a new model from `arch`, and so would lose what a module has changed."""
    check_allowed(arch, allow)
    return list(arch.own_classes)


def load_model(
    checkpoint: Checkpoint,
    allow: Sequence[str] = (),
    device: str | torch.device = "cpu",
    backend: str = "auto",
) -> CausalLM:
    """The model that trained, or a refusal."""
    check_allowed(checkpoint.arch, allow)
    device = usable_device(str(device))
    module_path = checkpoint.module_class_path
    can_tell = checkpoint.outputs is not None and not checkpoint.outputs.is_rounded
    if module_path is not None and not can_tell and is_allowed(module_path, allow):
        return _ready(checkpoint, _model_of_own_module(checkpoint, module_path, allow, device, backend))
    if module_path is not None and checkpoint.outputs is None:
        warn(
            f"your module {module_path} trained this run, and its checkpoint cannot show whether that "
            f"changed the model. If it did, pass --allow {module_path}"
        )
    try:
        model = _model_of_arch(checkpoint, device, backend)
        if OTHER_OUTPUTS not in allow:
            checkpoint.check_outputs(model, RESTORE)
    except OtherModel as error:
        if module_path is None:
            raise
        if not is_allowed(module_path, allow):
            raise OtherModel(
                f"{checkpoint.path} does not hold the model that model.arch describes. The likely cause is "
                f"that your module {module_path} changed it. To build it with that module, pass --allow "
                f"{module_path} (in Python: allow=[{module_path!r}]). "
                "The verbs export, upcycle and prune cannot take it"
            ) from error
        model = _model_of_own_module(checkpoint, module_path, allow, device, backend)
    return _ready(checkpoint, model)


def _ready(checkpoint: Checkpoint, model: CausalLM) -> CausalLM:
    note(f"using {checkpoint.describe()}")
    return model.eval()


def _model_of_own_module(
    checkpoint: Checkpoint, class_path: str, allow: Sequence[str], device: torch.device, backend: str
) -> CausalLM:
    module_class: Any = find_class(class_path, nn.Module, {})
    require(hasattr(module_class, "load_from_checkpoint"), f"{class_path} is not a LightningModule")
    model = module_class.load_from_checkpoint(checkpoint.path, device, allow=allow).model
    model.backend = backend
    check_expert_path(model, device, torch.float32)
    return model


def _model_of_arch(checkpoint: Checkpoint, device: torch.device, backend: str) -> CausalLM:
    model = skeleton(checkpoint.arch, backend)
    cure = "Use a machine with more" if device.type == "cpu" else "Use the CPU as the device"
    require_memory("this model", sum(weight.nbytes for weight in model.parameters()), device, cure)
    if checkpoint.arch.own_classes:  # they may hold state that only their constructors make
        model = CausalLM(checkpoint.arch, backend, seed=0).to(device)
    else:
        checkpoint.check_fits(model)
        model.to_empty(device=device)
    checkpoint.load_into(model)
    model.set_training_step(checkpoint.training_step)
    check_expert_path(model, device, torch.float32)
    return model


def load(
    run: str | Path, allow: Sequence[str] = (), *, device: str | torch.device = "cpu", backend: str = "auto"
) -> tuple[CausalLM, Tokenizer]:
    """The model, in float32 and eval mode, and the tokenizer of a run folder or a checkpoint.

    `allow` lists the classes of your own, or their modules, that loading may import. The tokenizer is None
    only if the model was trained on a DataModule of your own that had none.
    """
    checkpoint = Checkpoint(run)
    tokenizer = checkpoint.open_tokenizer() if checkpoint.tokenizer else None
    model = checkpoint.with_whole_context(load_model(checkpoint, allow, device, backend))
    return model, cast(Tokenizer, tokenizer)
