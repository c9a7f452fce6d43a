"""From transformers' model to ours."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from moe_lightning.convert.agreement import require_same_logits
from moe_lightning.convert.configs import family_named, read_architecture
from moe_lightning.convert.names import BIAS, links
from moe_lightning.convert.pretrained import Pretrained
from moe_lightning.convert.tokenizers import import_tokenizer
from moe_lightning.devices.memory import require_memory
from moe_lightning.errors import UserError
from moe_lightning.model.accounting import measure, skeleton
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.atomic import require_free
from moe_lightning.runs.derived import write_run
from moe_lightning.runs.record import Origin

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def from_transformers(
    theirs: "PreTrainedModel", context_length: int | None = None, *, share: bool = False
) -> CausalLM:
    """A copy of `theirs` with the same logits, in float32 and eval mode, on the CPU.

    With `share` the two models hold each weight once between them. `theirs` must then be float32 on the CPU.
    """
    arch = read_architecture(theirs.config, context_length)
    weights = theirs.state_dict(keep_vars=True)
    # Where a checkpoint holds two different matrices, transformers ties nothing, whatever the config says.
    if arch.tie_embeddings and not torch.equal(
        weights["lm_head.weight"], weights["model.embed_tokens.weight"]
    ):
        arch = replace(arch, tie_embeddings=False)
    model = skeleton(arch)
    state = model.state_dict()
    for ours, names in links(arch, family_named(theirs.config.model_type)):
        if ours.endswith(BIAS) and names[0] not in weights:
            state[ours] = torch.zeros_like(state[ours], device="cpu")
        elif ours in state:
            parts = [weights[name] for name in names]
            state[ours] = torch.cat([part.detach() for part in parts]).to("cpu", torch.float32)
            for part, rows in (
                zip(parts, state[ours].split([len(p) for p in parts]), strict=True) if share else ()
            ):
                part.data = rows
    model.load_state_dict(state, assign=True)
    return model.eval()


def check_room(files: Pretrained, run: str | Path, parameters: int) -> None:
    """Before the weights are downloaded. The run holds them in float32, as does the memory."""
    size = 4 * parameters
    require_memory(f"importing {parameters:,} parameters", size, torch.device("cpu"), "Use a larger machine")
    needs: dict[int, tuple[Path, int]] = {}  # by disk
    for place, more in ((require_free(run), size), (Path(HF_HUB_CACHE), files.bytes_to_download(parameters))):
        place = next(each for each in (place, *place.parents) if each.exists())
        needs[place.stat().st_dev] = place, more + needs.get(place.stat().st_dev, (place, 0))[1]
    for place, needed in needs.values():
        if needed > (free := shutil.disk_usage(place).free):
            raise UserError(
                f"this import needs {needed / 2**30:,.1f} GiB on the disk of {place}, which has "
                f"{free / 2**30:,.1f} GiB free. Make room, or put the run or HF_HOME on another disk"
            )


def import_run(
    source: str | Path, run: str | Path, tokenizer: str | None = None, context_length: int | None = None
) -> tuple[CausalLM, float]:
    """Write the model of a folder or a Hub name as a new run. Returns it, and its `logit_difference`."""
    require_free(run)
    files = Pretrained(source)
    family_named(files.model_type())
    config = files.config()
    arch = read_architecture(config, context_length)
    our_tokenizer = import_tokenizer(files, tokenizer, config.vocab_size)
    check_room(files, run, measure(arch).total_parameters)
    theirs = files.model(config)
    model = from_transformers(theirs, context_length, share=True)
    difference = require_same_logits(model, theirs)

    # transformers' balance loss is top_k times ours. OLMoE's coefficient is its paper's, for our loss.
    factor = 0 if arch.moe is None else 1 if config.model_type == "olmoe" else arch.moe.top_k
    load_weight = getattr(config, "router_aux_loss_coef", 0) * factor
    write_run(run, model, our_tokenizer.to_dict(), Origin("import", str(source)), load_weight)
    return model, difference
