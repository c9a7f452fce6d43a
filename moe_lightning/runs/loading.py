"""From a run to a model that is ready to use."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch

from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.devices.cards import usable_device
from moe_lightning.devices.memory import require_memory
from moe_lightning.errors import UserError
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.expert_check import check_expert_path
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.checkpoint import Checkpoint


def require_allowed(what: str, class_path: str, allow: Sequence[str]) -> None:
    """Importing a module runs it, so a checkpoint may name only what the user has allowed."""
    allowed = {allow} if isinstance(allow, str) else set(allow)
    if not allowed & {class_path, class_path.rpartition(".")[0]}:
        raise UserError(
            f"this run's {what} is {class_path!r}, and loading it would import that module. "
            f"If you trust it, pass --allow {class_path!r} (in Python: allow=[{class_path!r}])"
        )


def check_allowed(arch: Architecture, allow: Sequence[str]) -> None:
    if arch.moe is not None and arch.has_own_router:
        require_allowed("router", arch.moe.router.class_path, allow)


def load_model(
    checkpoint: Checkpoint,
    allow: Sequence[str] = (),
    device: str | torch.device = "cpu",
    backend: str = "auto",
) -> CausalLM:
    check_allowed(checkpoint.arch, allow)
    device = usable_device(str(device))
    model = skeleton(checkpoint.arch, backend)
    cure = "Use a machine with more" if device.type == "cpu" else "Use the CPU as the device"
    require_memory("this model", sum(weight.nbytes for weight in model.parameters()), device, cure)
    if checkpoint.arch.has_own_router:  # it may hold state that only its constructor makes
        model = CausalLM(checkpoint.arch, backend, seed=0).to(device)
    else:
        checkpoint.check_fits(model)
        model.to_empty(device=device)
    checkpoint.load_into(model)
    model.set_training_step(checkpoint.training_step)
    check_expert_path(model, device, torch.float32)
    return model.eval()


def load(
    run: str | Path, allow: Sequence[str] = (), *, device: str | torch.device = "cpu", backend: str = "auto"
) -> tuple[CausalLM, Tokenizer]:
    """The model, in float32 and eval mode, and the tokenizer of a run folder or a checkpoint.

    `allow` lists the classes of your own, or their modules, that loading may import. The tokenizer is None
    only if the model was trained on a DataModule of your own that had none.
    """
    checkpoint = Checkpoint(run)
    tokenizer = checkpoint.open_tokenizer() if checkpoint.tokenizer else None
    return load_model(checkpoint, allow, device, backend), cast(Tokenizer, tokenizer)
