"""From transformers' model to ours."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from huggingface_hub.constants import HF_HUB_CACHE
from torch import Tensor

from moe_lightning.convert.agreement import Conversion, require_same_logits
from moe_lightning.convert.configs import family_named, longest_context, read_architecture
from moe_lightning.convert.names import BIAS, links
from moe_lightning.devices.memory import require_memory
from moe_lightning.errors import UserError
from moe_lightning.model.accounting import measure, skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.transformer import CausalLM
from moe_lightning.pretrained.files import ModelFiles
from moe_lightning.pretrained.tokenizers import import_tokenizer
from moe_lightning.runs.atomic import require_free
from moe_lightning.runs.derived import write_run
from moe_lightning.runs.record import Origin

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def from_transformers(
    theirs: "PreTrainedModel", context_length: int | None = None, *, share: bool = False
) -> CausalLM:
    """A copy of `theirs` with the same logits, in float32 and eval mode, on the CPU.

    With `share` the two models use the same memory for their weights. `theirs` must be float32 on the CPU.
    """
    arch = read_architecture(theirs.config, context_length)
    weights = theirs.state_dict(keep_vars=True)
    # Where a checkpoint holds two different matrices, transformers ties nothing, whatever the config says.
    if arch.tie_embeddings:
        is_tied = torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])
        arch = replace(arch, tie_embeddings=is_tied)
    model = skeleton(arch)
    state = model.state_dict()
    for ours, names in links(arch, family_named(theirs.config.model_type)):
        if ours.endswith(BIAS) and names[0] not in weights:
            state[ours] = torch.zeros_like(state[ours], device="cpu")
        elif ours in state:
            parts = [weights[name] for name in names]
            state[ours] = torch.cat([part.detach() for part in parts]).to("cpu", torch.float32)
            if share:
                _point_into(state[ours], parts)
    model.load_state_dict(state, assign=True)
    return model.eval()


def _point_into(joined: Tensor, parts: list[Tensor]) -> None:
    """Make each part a view of its rows in `joined`, which frees the part's own memory."""
    views = joined.split([len(part) for part in parts])
    for part, view in zip(parts, views, strict=True):
        part.data = view


def check_room(files: ModelFiles, run: str | Path, parameters: int) -> None:
    """Refuse, before the weights are downloaded, a model that is too large for the memory or the disk."""
    size = torch.float32.itemsize * parameters
    require_memory(f"importing {parameters:,} parameters", size, torch.device("cpu"), "Use a larger machine")
    writes = [(require_free(run), size), (Path(HF_HUB_CACHE), files.bytes_to_download(parameters))]
    needed_on_disk: Counter[int] = Counter()  # the run and the Hub's cache may share a disk
    folder_on_disk: dict[int, Path] = {}
    for path, written in writes:
        folder = next(each for each in (path, *path.parents) if each.exists())
        disk = folder.stat().st_dev
        needed_on_disk[disk] += written
        folder_on_disk[disk] = folder
    for disk, needed in needed_on_disk.items():
        folder = folder_on_disk[disk]
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise UserError(
                f"this import needs {needed / 2**30:,.1f} GiB on the disk of {folder}, which has "
                f"{free / 2**30:,.1f} GiB free. Make room, or put the run or HF_HOME on another disk"
            )


def _switch_loss_weight(config: "PreTrainedConfig", arch: Architecture) -> float:
    """The weight at which our SwitchLoss equals the balance loss that the model was trained with."""
    if arch.moe is None:
        return 0.0
    coefficient = getattr(config, "router_aux_loss_coef", 0.0)
    if config.model_type == "olmoe":  # it was trained with MegaBlocks' loss, which is ours
        return coefficient
    return coefficient * arch.moe.top_k  # transformers' loss is top_k times ours


def import_run(
    source: str | Path, run: str | Path, tokenizer: str | None = None, context_length: int | None = None
) -> Conversion:
    """Write the model of a folder or a Hub name as a new run."""
    require_free(run)
    files = ModelFiles(source)
    family_named(files.model_type())  # refuses another family before its config is read
    config = files.config()
    arch = read_architecture(config, context_length)
    stored_tokenizer = import_tokenizer(files, tokenizer, config).to_dict()
    check_room(files, run, measure(arch).total_parameters)
    theirs = files.model(config)
    model = from_transformers(theirs, context_length, share=True)
    difference = require_same_logits(model, theirs)
    load_weight = _switch_loss_weight(config, arch)
    origin = Origin("import", str(source), context_length=longest_context(config))
    write_run(run, model, stored_tokenizer, origin, load_weight)
    return Conversion(model, difference, stored_tokenizer)
